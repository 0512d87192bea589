"""A publish that needs one more slot than the channel has, because a reader holds the others."""

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Iterator

import torch

import networks
import weightcast
from cases import Row

PAUSE_SECONDS = 0.5
# Each round takes two pauses, and leaves one more slot.
MOST_ROUNDS = {"policy": 11, "resnet50": 11, "gpt2": 5}
LABELS = {"policy": "the policy", "resnet50": "ResNet-50", "gpt2": "GPT-2"}


def time_after_pause(publisher: weightcast.Publisher) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    publisher.publish()
    return time.perf_counter() - start


def time_allocation(stack: contextlib.ExitStack, size_bytes: int) -> float:
    """Makes and maps a file in shared memory, which stays as a slot would."""
    file = stack.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))  # noqa: SIM115
    start = time.perf_counter()
    os.posix_fallocate(file.fileno(), 0, size_bytes)
    stack.enter_context(mmap.mmap(file.fileno(), size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return time.perf_counter() - start


def model_rows(model: str, rounds: int) -> Iterator[Row]:
    block = networks.Block(networks.layout_of(networks.skeleton(model)))
    block.fill(1)
    name, weights = f"bench-slots-{os.getpid()}", block.tensors
    times, ordinary_times, bare_times = [], [], []
    with contextlib.ExitStack() as stack:
        growing = stack.enter_context(weightcast.Publisher(name, weights))
        ordinary = stack.enter_context(weightcast.Publisher(f"{name}-ordinary", weights))
        reader = stack.enter_context(weightcast.Subscriber(name))
        for publisher in (growing, ordinary) * 2:
            publisher.publish()
        for _ in range(rounds):
            stack.enter_context(reader.snapshot())
            growing.publish()
            times.append(time_after_pause(growing))
            ordinary.publish()
            ordinary_times.append(time_after_pause(ordinary))
            if model == "gpt2":
                bare_times.append(time_allocation(stack, block.bytes.nbytes))
        with reader.snapshot() as newest:
            if not all(torch.equal(torch.from_dlpack(newest[k]), t) for k, t in weights.items()):
                raise AssertionError("the newest version is wrong")
        channel = weightcast.stat(name).channel
        if channel is None or channel.slots != 2 + rounds:
            raise AssertionError("not every round added a slot")
    case = f"A publish of {LABELS[model]} that needs another slot, after a pause of 0.5 s"
    yield Row(case, times, "An ordinary publish after that pause", ordinary_times, 1.5)
    if bare_times:
        yield Row("The same publish", times, "A bare `fallocate` and `mmap`", bare_times)


def rows(rounds: int) -> Iterator[Row]:
    for model, most in MOST_ROUNDS.items():
        yield from model_rows(model, min(rounds, most))
