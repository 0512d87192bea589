"""Times a streamed publish against a dict's, and measures its memory beside the slots.

The two take turns, and the ratio is the median of the rounds' ratios.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import weightcast
from networks import MODELS, Block, layout_of, skeleton
from tables import table


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_growth_bytes(call: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def measure(model: str, rounds: int) -> list[object]:
    layout = layout_of(skeleton(model))
    source = Block(layout)
    source.fill(1)
    tensors = source.tensors
    spec = {key: weightcast.TensorInfo(shape, dtype) for key, (dtype, shape) in layout.items()}
    with weightcast.Publisher(f"streamed-{os.getpid()}", spec, slots=2) as pub:
        calls = [lambda: pub.publish(tensors), lambda: pub.publish(iter(tensors.items()))]
        times = [list(map(seconds_of, calls)) for _ in range(2 + rounds)][2:]
        grown = peak_growth_bytes(calls[1])
        converting = peak_growth_bytes(lambda: pub.publish((k, t + 0) for k, t in tensors.items()))
        source.fill(2)
        calls[1]()
        source.fill(0)
        with weightcast.Subscriber(pub.name, tensors) as sub:
            sub.pull()
    largest = max(tensor.nbytes for tensor in tensors.values())
    return [
        model,
        *(f"{1e3 * statistics.median(column):.2f}" for column in zip(*times, strict=True)),
        f"{statistics.median(at_once / streamed for at_once, streamed in times):.2f}",
        *(f"{size / 1e6:.1f}" for size in (grown, converting, largest)),
        source.count_wrong(2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["gpt2"])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    head = ["Model", "Dict, ms", "Streamed, ms", "Speed over a dict's", "Extra MB"]
    head += ["With each tensor made anew", "Largest tensor, MB", "Wrong"]
    print(table(head, [measure(model, options.rounds) for model in options.model]))


if __name__ == "__main__":
    main()
