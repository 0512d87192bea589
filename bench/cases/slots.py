"""A publish that needs one more slot than the channel has, because a reader holds the others."""

import contextlib
import os
import time
from collections.abc import Iterator

import torch

import networks
import weightcast
from cases import Row

PAUSE_SECONDS = 0.5
MOST_ROUNDS = 11  # each takes two pauses, and leaves one more slot


def time_after_pause(publisher: weightcast.Publisher) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    publisher.publish()
    return time.perf_counter() - start


def row(label: str, module: torch.nn.Module, rounds: int) -> Row:
    name, weights = f"bench-slots-{os.getpid()}", module.state_dict()
    times, ordinary_times = [], []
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
        with reader.snapshot() as newest:
            got = {key: torch.from_dlpack(view).clone() for key, view in newest.items()}
        torch.testing.assert_close(got, dict(weights), rtol=0, atol=0)
        channel = weightcast.stat(name).channel
        if channel is None or channel.slots != 2 + rounds:
            raise AssertionError("not every round added a slot")
    case = f"A publish of {label} that needs another slot, half a second after the one before"
    return Row(case, times, "An ordinary publish after the same pause", ordinary_times, 1.5)


def rows(rounds: int) -> Iterator[Row]:
    for label, model in ("the policy", networks.policy), ("ResNet-50", networks.resnet50):
        yield row(label, model(), min(rounds, MOST_ROUNDS))
