"""Times the way of a model's weights from a learner to an actor, with weightcast and its peers.

Every contender runs on one thread, in turn, round after round. A figure is the median of its
rounds, and a ratio the median of the rounds' ratios, so a busy machine slows all alike.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import os
import platform
import statistics
import time

import numpy as np
import torch

import peers
import weightcast
from networks import MODELS, Block, layout_of

SAMPLE_SECONDS = 0.01
LIMITS = {"flat copy": 1, "flat copy, two slots": 2}
PEERS = {
    "weightcast": peers.Weightcast,
    "weightcast, modules": peers.WeightcastModule,
    "weightcast, copy=False": peers.WeightcastZeroCopy,
    "compat.unilab": peers.DropIn,
    "UniLab": peers.UniLab,
    "_foreach_copy_": peers.Foreach,
}


def both_ways(peer):
    send, receive = peer.send, peer.receive
    return lambda: (send(), receive())


def flat_copy(model, slots):
    """Two calls of memcpy, through each slot in turn. With one, a reader can get a torn version."""
    source, destination, *between = (Block(layout_of(model)).bytes for _ in range(2 + slots))
    for block in source, destination, *between:
        block.fill(1)
    turns = itertools.cycle(between)
    return lambda: (np.copyto(slot := next(turns), source), np.copyto(destination, slot))


def one_tensor(peer):
    """Looks at every tensor and copies one, so that the cost of looking is not lost in noise."""
    only = [min(peer.source, key=lambda name: peer.source[name].nbytes)]
    return lambda: (peer.send(only=only), peer.receive())


def verify(label, peer, learner, actor):
    """Changes the learner's weights, and fails unless the peer then delivers them."""
    for tensor in learner.state_dict().values():
        tensor.add_(1)
    both_ways(peer)()
    pairs = zip(learner.state_dict().values(), actor.state_dict().values(), strict=True)
    if not all(itertools.starmap(torch.equal, pairs)):
        raise SystemExit(f"{label} delivered wrong weights")


def time_calls(action, count, clock):
    start = clock()
    for _ in range(count):
        action()
    return (clock() - start) / count


def measure(actions, rounds, clock):
    """Each action's seconds per call, in each round."""
    counts = {
        label: max(1, round(SAMPLE_SECONDS / min(time_calls(action, n, clock) for n in (1, 2))))
        for label, action in actions.items()
    }
    samples = {label: [] for label in actions}
    gc.collect()
    gc.freeze()  # or a collection would charge one contender for everybody's objects
    for _ in range(rounds):
        for label, action in actions.items():
            action()  # brings back to the cache what the others pushed out
            samples[label].append(time_calls(action, counts[label], clock))
    gc.unfreeze()
    return samples


def median_of(function, *columns):
    return statistics.median(map(function, *columns))


def ratio(numerators, denominators):
    return median_of(lambda a, b: a / b, numerators, denominators)


def report(samples):
    print(f"  {'':24}{'send + receive':>17}{'UniLab / this':>16}{'this / weightcast':>20}")
    for label in [*PEERS, *LIMITS]:
        times = samples[label]
        print(
            f"  {label:24}{statistics.median(times) * 1e6:14,.1f} us"
            f"{ratio(samples['UniLab'], times):16.2f}{ratio(times, samples['weightcast']):20.2f}"
        )
    extra = median_of(
        lambda modules, dicts, state_dict: (modules - dicts) / state_dict,
        *(samples[label] for label in ("one of modules", "one of dicts", "state_dict")),
    )
    print(f"  binding modules adds {extra:.2f} of one state_dict() call to send + receive")
    print(
        f"  a pull with nothing new takes {statistics.median(samples['idle']) * 1e9:.0f} ns, "
        f"{ratio(samples['idle'], samples['UniLab read']):.3%} of UniLab's read"
    )


def run(name, rounds, clock):
    learner = MODELS[name]()
    actor = copy.deepcopy(learner)
    state = learner.state_dict()
    print(f"\n{name}: {len(state):,} tensors, {sum(t.nbytes for t in state.values()) / 1e6:.1f} MB")
    with contextlib.ExitStack() as stack:
        ways, staging = {}, Block(layout_of(learner))
        for label, kind in PEERS.items():
            # One that points its actor's parameters elsewhere must not do so under the others.
            own_actor = copy.deepcopy(actor) if kind.replaces_tensors else actor
            ways[label] = stack.enter_context(contextlib.closing(kind(peers.End(learner), staging)))
            ways[label].attach(peers.End(own_actor))
            for _ in range(2):
                verify(label, ways[label], learner, own_actor)
        actions = {label: both_ways(peer) for label, peer in ways.items()}
        actions |= {label: flat_copy(learner, slots) for label, slots in LIMITS.items()}
        actions["idle"] = ways["weightcast, modules"].receive
        actions["UniLab read"] = ways["UniLab"].receive
        samples = measure(actions, rounds, clock)
        actions = {
            "one of dicts": one_tensor(ways["weightcast"]),
            "one of modules": one_tensor(ways["weightcast, modules"]),
            "state_dict": learner.state_dict,
        }
        for action in list(actions.values()) * 20:  # until no slot has to catch up
            action()
        report(samples | measure(actions, rounds, clock))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", action="append", choices=MODELS, help="by default all but the largest"
    )
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, not wall time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    weightcast.set_threads(1)
    print(
        f"weightcast {weightcast.__version__} ({weightcast.host_isa()}), "
        f"PyTorch {torch.__version__}, Python {platform.python_version()}, "
        f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f}"
    )
    for name in options.model or [name for name in MODELS if name != "resnet50x10"]:
        run(name, options.rounds, time.process_time if options.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
