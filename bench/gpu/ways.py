"""Times the ways in which PyTorch weights can go from a learner to an actor in another process.

The ways take turns within each round, and all are timed alike: from the learner's call until the
waiting actor's copies have finished. It prints rows for check.py.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.multiprocessing

from contenders import BASELINE, HANDLE_WAYS, WAYS, Shapes, Way

FEWEST_ROUNDS = 3
SETTLING_SECONDS = 0.001  # for the actor to fall asleep

# PyTorch makes an interprocess event for each of the first 1,000 handles of tensors that live on,
# and then waits for the stream instead. A long job is past that, and so are the timed rounds.
HANDLES_WITH_EVENTS = 1000


class Sample(NamedTuple):
    thread: float  # the seconds until the learner may train on
    usable: float  # and until the actor has the weights


def read_shapes(program: str, model: str) -> Shapes:
    """The model's (dtype, shape) pairs, as the C benchmark has them."""
    lines = subprocess.check_output([program, "shapes", model], text=True).splitlines()
    return [(dtype, [int(size) for size in shape]) for _, dtype, *shape in map(str.split, lines)]


class Actor:
    """Lives in the other process. Its methods are called through a pipe."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    def open(self, shapes: Shapes, device: str, links: dict[str, Any]) -> None:
        self.ways = {label: WAYS[label](shapes, device, self.pipe, links[label]) for label in links}

    def receive(self, label: str) -> float:
        """When the weights were usable, on a clock that all processes share."""
        way = self.ways[label]
        way.synchronize()
        self.pipe.send("waiting")
        way.receive()
        way.synchronize()
        usable = time.monotonic()
        way.release()
        return usable

    def count_wrong(self, label: str, generation: int) -> int:
        return self.ways[label].count_wrong(generation)

    def close(self) -> None:
        """PyTorch frees a shared block only after its importers have let go."""
        while self.ways:
            self.ways.popitem()[1].close()


def serve(pipe: Connection) -> None:
    torch.set_num_threads(1)
    actor = Actor(pipe)
    for method, *arguments in iter(pipe.recv, None):
        pipe.send(getattr(actor, method)(*arguments))


@contextlib.contextmanager
def start_actor() -> Iterator[Connection]:
    """Yields the pipe to the actor. If that dies, reading from it raises."""
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    yield pipe
    pipe.send(None)
    process.join()


def ask(pipe: Connection, *request: object) -> Any:
    pipe.send(request)
    return pipe.recv()


def update(label: str, way: Way) -> Sample:
    """Both processes' streams are idle at the start. The learner's thread stays busy until then,
    as one that trains would be."""
    way.synchronize()
    ask(way.pipe, "receive", label)
    settled = time.monotonic() + SETTLING_SECONDS
    while (start := time.monotonic()) < settled:
        pass
    way.send()
    returned = time.monotonic()
    return Sample(returned - start, way.pipe.recv() - start)


def measure(ways: dict[str, Way], rounds: int, seconds: float) -> dict[str, list[Sample]]:
    for label, way in ways.items():
        has_events = label in HANDLE_WAYS and way.device.type == "cuda"
        for _ in range(FEWEST_ROUNDS + has_events * HANDLES_WITH_EVENTS // len(way.tensors)):
            update(label, way)
    samples: dict[str, list[Sample]] = {label: [] for label in ways}
    deadline = time.monotonic() + seconds
    for number in range(rounds):
        if number >= FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for label, way in ways.items():
            samples[label].append(update(label, way))
    return samples


def summarize(samples: dict[str, list[Sample]], label: str) -> dict[str, float]:
    def usable(way: str) -> float:
        return statistics.median(sample.usable for sample in samples[way])

    def speed_beside(other: str) -> float:
        pairs = zip(samples[other], samples[label], strict=True)
        return statistics.median(theirs.usable / own.usable for theirs, own in pairs)

    return {
        "rounds": len(samples[label]),
        "thread_us": statistics.median(sample.thread for sample in samples[label]) * 1e6,
        "usable_us": usable(label) * 1e6,
        "speed": speed_beside(BASELINE),
        "speed_over_handles": speed_beside(min(HANDLE_WAYS, key=usable)),
    }


def compare(model: str, options: argparse.Namespace, pipe: Connection) -> None:
    shapes = read_shapes(options.program, model)
    ways = {label: kind(shapes, options.device, pipe) for label, kind in WAYS.items()}
    ask(pipe, "open", shapes, options.device, {label: way.link for label, way in ways.items()})
    samples = measure(ways, options.rounds, options.seconds)
    for generation, (label, way) in enumerate(ways.items(), start=1):
        way.fill(generation)
        update(label, way)
        wrong = ask(pipe, "count_wrong", label, generation)
        row = {"table": "ways", "model": model, "way": label, "wrong": wrong}
        print(json.dumps(row | summarize(samples, label)), flush=True)
    ask(pipe, "close")
    for way in ways.values():
        way.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="gpu_bench, which lists each model's tensors")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cuda:0", help="cpu tries the logic without a GPU")
    parser.add_argument("--rounds", type=int, default=301)
    parser.add_argument("--seconds", type=float, default=6, help="ends a model's rounds early")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with start_actor() as pipe:
        for model in options.models:
            compare(model, options, pipe)
            torch.cuda.empty_cache()  # so that each model is laid out as in a new process


if __name__ == "__main__":
    main()
