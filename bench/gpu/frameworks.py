"""Checks JAX or CuPy as a learner's source and as a reader in another process.

Both queue their kernels and return, so each check has slow work in the queue when weightcast is
called. It prints rows for check.py.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import weightcast

SHAPE = (513, 1027)
PATIENCE = 60  # seconds
SKIPPED = 77


class Framework:
    """The little that JAX and CuPy spell differently. Both follow NumPy in the rest."""

    def __init__(self, name: str, on_gpu: bool) -> None:
        self.xp = importlib.import_module("jax.numpy" if name == "jax" else name)
        self.to_host = self.xp.asnumpy if name == "cupy" else np.asarray
        self.ballast = self.xp.zeros((8192, 8192) if on_gpu else (64, 64), dtype="float32")
        self.to_host(self.weights(0)["w"])  # compiles the kernels, or the queue would run dry

    def late(self, array: Any) -> Any:
        """A copy, which is made only after much other work."""
        zeros = self.ballast
        for _ in range(20):
            zeros = zeros @ self.ballast
        return array + zeros[0, 0]

    def weights(self, version: int) -> dict[str, Any]:
        return {"w": self.late(self.xp.asarray(values(version)))}

    def count_wrong(self, array: Any, version: int) -> int:
        return int((self.to_host(array) != values(version)).sum())


def values(version: int) -> np.ndarray:
    """Whole numbers that float32 holds, and that no other version has in the same place."""
    return (np.arange(np.prod(SHAPE)) % 65521 + version).astype("float32").reshape(SHAPE)


def put_row(what: str, wrong: int) -> None:
    print(json.dumps({"table": "arrivals", "what": what, "wrong": wrong}), flush=True)


def act(options: argparse.Namespace, channel: str, learner: Connection) -> None:
    framework = Framework(options.framework, options.device != "cpu")
    xp = framework.xp
    with weightcast.Subscriber(channel, device=options.device) as actor:
        actor.wait(timeout=PATIENCE)
        with actor.snapshot() as snapshot:
            wrong = framework.count_wrong(xp.from_dlpack(snapshot["w"]), 1)
        put_row("Published while still being computed, and read from a view", wrong)

        if options.framework != "jax":  # whose arrays cannot be written
            own = xp.zeros(SHAPE, dtype="float32")
            actor.pull({"w": own})
            put_row("Pulled into an array", framework.count_wrong(own, 1))

        with actor.snapshot() as snapshot:
            copy = framework.late(xp.from_dlpack(snapshot["w"]))
        del snapshot
        learner.send("the slot may be wanted back")
        wrong = framework.count_wrong(copy, 1)
        put_row("An array from a view, dropped while its kernels are queued", wrong)

        learner.recv()
        with actor.snapshot() as snapshot:
            wrong = framework.count_wrong(xp.from_dlpack(snapshot["w"]), 3)
        put_row("The next version in that slot", wrong)


def learn(options: argparse.Namespace) -> int:
    context = multiprocessing.get_context("spawn")
    channel = f"{options.framework}-{os.getpid()}"
    actor, theirs = context.Pipe()
    process = context.Process(target=act, args=(options, channel, theirs), daemon=True)
    process.start()
    theirs.close()
    framework = Framework(options.framework, options.device != "cpu")
    later = [framework.weights(2), framework.weights(3)]
    with weightcast.Publisher(channel, later[0], slots=2) as learner:
        learner.publish(framework.weights(1))
        actor.recv()
        for weights in later:  # ready made, so that they get ahead of the actor's kernels
            learner.publish(weights, timeout=PATIENCE)
        learner.flush()
        actor.send("published")
        process.join()
    return 1 if process.exitcode else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["jax", "cupy", "numpy"])
    parser.add_argument("--device", default="cuda:0", help="cpu tries the logic without a GPU")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or one process takes most of the GPU
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        if options.framework == "cupy":
            print("skipped: CuPy needs a GPU")
            return SKIPPED
    elif options.framework == "jax" and importlib.import_module("jax").default_backend() == "cpu":
        print("skipped: this JAX cannot use the GPU")
        return SKIPPED
    return learn(options)


if __name__ == "__main__":
    sys.exit(main())
