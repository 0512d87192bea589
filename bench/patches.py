"""Runs bench_patch on the versions before and after a real training step, at several rates."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from safetensors.torch import save_file

import learners

# In SmolLM2-135M these change about 0.2%, 1.5% and 10% of the bfloat16 elements.
LEARNING_RATES = (8e-7, learners.LEARNING_RATE, 9e-5)


def measure(title, learner, program):
    with tempfile.TemporaryDirectory() as folder:
        base, result = Path(folder, "base.safetensors"), Path(folder, "result.safetensors")
        save_file(learner.published(), base)
        learner.learn()
        save_file(learner.published(), result)
        print(f"\n{title}", flush=True)
        subprocess.run([program, base, result], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench_patch, from a build with the tests and zstd")
    parser.add_argument("--model", default=learners.LANGUAGE_MODEL, help="a language model")
    options = parser.parse_args()
    for rate in LEARNING_RATES:
        title = f"{options.model} as bfloat16, at a learning rate of {rate:g}"
        measure(title, learners.LanguageModel(options.model, rate), options.program)
    measure("A policy in float32", learners.Policy(), options.program)


if __name__ == "__main__":
    main()
