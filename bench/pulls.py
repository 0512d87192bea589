"""What a version costs an actor with and without a copy: the pull, and its first forward pass."""

import contextlib
import copy
import gc
import statistics
import time

import torch

import peers
from networks import MODELS

KINDS = {"copy": peers.WeightcastModule, "window": peers.WeightcastZeroCopy}
FOOTPRINT = 7  # in models: the learner's, two actors' and two slots each
WARM_ROUNDS = 2  # one for each slot
MIN_ROUNDS = 7

# Single inputs, whose passes are short enough for page faults to show.
INPUTS = {
    "policy": lambda: torch.ones(1, 64),
    "resnet50": lambda: torch.ones(1, 3, 224, 224),
    "gpt2": lambda: torch.arange(8)[None],
}


def turn(peer, inputs):
    """The seconds of a pull of a new version, and of that plus a forward pass."""
    peer.send()
    started = time.perf_counter()
    peer.receive()
    pulled = time.perf_counter()
    if inputs is not None:
        peer.actor.module(inputs)
    return pulled - started, time.perf_counter() - started


def count_wrong(peer):
    peer.send()
    peer.receive()
    pairs = zip(peer.source.values(), peer.actor.module.state_dict().values(), strict=True)
    return sum(int((sent != got).sum()) for sent, got in pairs)


def sample(ways, inputs, seconds):
    """The two take turns, and each goes first in every other round."""
    for peer in list(ways.values()) * WARM_ROUNDS:
        turn(peer, inputs)
    samples, order = {label: [] for label in ways}, list(ways)
    deadline = time.perf_counter() + seconds
    while len(samples["copy"]) < MIN_ROUNDS or time.perf_counter() < deadline:
        order.reverse()
        for label in order:
            samples[label].append(turn(ways[label], inputs))
    return samples


def summary(samples, column):
    copied, shown = ([times[column] for times in samples[label]] for label in KINDS)
    return {
        "copy_us": statistics.median(copied) * 1e6,
        "window_us": statistics.median(shown) * 1e6,
        "ratio": statistics.median(b / a for a, b in zip(copied, shown, strict=True)),
    }


def measure(model, seconds):
    """One row. Both ends are in this process, and the publishes are not timed."""
    learner, ways = MODELS[model]().eval(), {}
    inputs = INPUTS[model]() if model in INPUTS else None
    with contextlib.ExitStack() as stack, torch.no_grad():
        for label, kind in KINDS.items():
            ways[label] = stack.enter_context(contextlib.closing(kind(peers.End(learner), None)))
            ways[label].attach(peers.End(copy.deepcopy(learner)))
        gc.collect()
        gc.freeze()  # or a collection would charge one of them for everybody's objects
        stack.callback(gc.unfreeze)
        samples = sample(ways, inputs, seconds)
        for tensor in learner.state_dict().values():
            tensor.add_(1)
        return {
            "model": model,
            "samples": len(samples["copy"]),
            "pull": summary(samples, 0),
            "with_forward": None if inputs is None else summary(samples, 1),
            "wrong": sum(map(count_wrong, ways.values())),
        }
