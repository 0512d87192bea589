"""Times the way of a model's weights from a learner to an actor, with weightcast and its peers.

Every contender runs on one thread, in turn, round after round. A figure is the median of its
rounds, and a ratio the median of the rounds' ratios, so a busy machine slows all alike.

With --against, the contenders are this build and another, both loaded into one process.
With --regions, they are pulls of the whole model and of one tensor-parallel rank's quarter.
With --only, they are updates of the whole model and of a hundredth of its bytes.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import os
import platform
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import peers
import weightcast
from builds import import_build
from networks import MODELS, Block, layout_of, one_percent
from turns import measure, median_of, ratio, time_calls

IDLE_SHARE = 0.25  # the target for a pull with nothing new, in state_dict() calls
QUARTER_SHARE = 0.35  # the target for a pull of a quarter by rows, in pulls of the whole
ONLY_SHARE = 0.02  # the target for an update of a hundredth, in updates of the whole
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
    idle, state_dict = samples["idle"], samples["state_dict"]
    share = ratio(idle, state_dict)
    print(
        f"  a pull with nothing new takes {statistics.median(idle) * 1e6:,.1f} us and one "
        f"state_dict() call {statistics.median(state_dict) * 1e6:,.1f} us: {share:.2f} of it "
        f"(at most {IDLE_SHARE}: {'MET' if share <= IDLE_SHARE else 'MISSED'})"
    )


def make_ends(name):
    learner = MODELS[name]()
    state = learner.state_dict()
    print(f"\n{name}: {len(state):,} tensors, {sum(t.nbytes for t in state.values()) / 1e6:.1f} MB")
    return learner, copy.deepcopy(learner)


def connect(stack, label, kind, learner, actor, staging):
    # One that points its actor's parameters elsewhere must not do so under the others.
    own_actor = copy.deepcopy(actor) if kind.replaces_tensors else actor
    way = stack.enter_context(contextlib.closing(kind(peers.End(learner), staging)))
    way.attach(peers.End(own_actor))
    for _ in range(2):
        verify(label, way, learner, own_actor)
    return way


def run(name, rounds, clock):
    learner, actor = make_ends(name)
    with contextlib.ExitStack() as stack:
        staging = Block(layout_of(learner))
        ways = {
            label: connect(stack, label, kind, learner, actor, staging)
            for label, kind in PEERS.items()
        }
        actions = {label: both_ways(peer) for label, peer in ways.items()}
        actions |= {label: flat_copy(learner, slots) for label, slots in LIMITS.items()}
        samples = measure(actions, rounds, clock)
        actions = {
            "one of dicts": one_tensor(ways["weightcast"]),
            "one of modules": one_tensor(ways["weightcast, modules"]),
            "idle": ways["weightcast, modules"].receive,
            "state_dict": learner.state_dict,
        }
        for action in list(actions.values()) * 20:  # until no slot has to catch up
            action()
        report(samples | measure(actions, rounds, clock))


def run_against(name, package, rounds, clock):
    learner, actor = make_ends(name)
    print(f"  {'send + receive':24}{'this build':>17}{'the other':>17}{'this / other':>15}")
    for label, kind in PEERS.items():
        if not issubclass(kind, peers.Weightcast):
            continue
        kinds = {"this": kind, "other": type(kind.__name__, (kind,), {"package": package})}
        samples = {build: [] for build in kinds}
        for order in list(kinds), list(reversed(kinds)):  # neither always gets the better pages
            with contextlib.ExitStack() as stack:
                ways = {b: connect(stack, label, kinds[b], learner, actor, None) for b in order}
                actions = {build: both_ways(way) for build, way in ways.items()}
                for build, times in measure(actions, (rounds + 1) // 2, clock).items():
                    samples[build] += times
        medians = "".join(f"{statistics.median(t) * 1e6:14,.1f} us" for t in samples.values())
        print(f"  {label:24}{medians}{ratio(*samples.values()):15.3f}")


def quarters(wholes, mesh, axis):
    """Blank DTensors that are cut along that axis, or along their last one if they lack it."""
    from torch.distributed.tensor import DTensor, Shard

    cut, parts = {}, {}
    for key, whole in wholes.items():
        dimension = min(axis, whole.ndim - 1)
        pieces = whole.chunk(mesh.size(), dimension)
        parts[key] = pieces[1] if len(pieces) > 1 else whole.narrow(dimension, 0, 0)
        local = torch.zeros(parts[key].shape, dtype=whole.dtype)
        cut[key] = DTensor.from_local(
            local, mesh, [Shard(dimension)], shape=whole.shape, stride=whole.stride()
        )
    return cut, parts


def run_regions(name, mesh, rounds, clock):
    learner, actor = make_ends(name)
    wholes = {key: tensor for key, tensor in learner.state_dict().items() if tensor.ndim}
    ends = {
        "the whole": ({key: t for key, t in actor.state_dict().items() if key in wholes}, wholes),
        "a quarter by rows": quarters(wholes, mesh, 0),
        "a quarter by columns": quarters(wholes, mesh, 1),
    }
    channel, samples = f"bench-regions-{os.getpid()}", {label: [] for label in ends}
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(weightcast.Publisher(channel, wholes))
        pulls = {
            label: stack.enter_context(weightcast.Subscriber(channel, weights)).pull
            for label, (weights, _) in ends.items()
        }
        for _ in range(2 + rounds):  # each slot's pages are touched in one of the first two
            for label, pull in pulls.items():
                publisher.publish()  # so that none finds in the cache what another has read
                samples[label].append(time_calls(pull, 1, clock))
    print(f"  {'pull':24}{'time':>17}{'of the whole':>15}")
    for label, (weights, expected) in ends.items():
        local = (t if label == "the whole" else t.to_local() for t in weights.values())
        if not all(map(torch.equal, local, expected.values())):
            raise SystemExit(f"{label} delivered wrong weights")
        times = samples[label][2:]
        share = ratio(times, samples["the whole"][2:])
        verdict = f" (at most {QUARTER_SHARE}: {'MET' if share <= QUARTER_SHARE else 'MISSED'})"
        print(
            f"  {label:24}{statistics.median(times) * 1e6:14,.1f} us{share:15.3f}"
            + (verdict if label == "a quarter by rows" else "")
        )


def run_only(name, rounds, clock):
    learner, actor = make_ends(name)
    state = learner.state_dict()
    only = one_percent(state)
    if not only:
        print("  no weight matrix fits in a hundredth of it")
        return
    share = sum(state[key].nbytes for key in only) / sum(t.nbytes for t in state.values())
    print(f"  {'send + receive':24}{'the whole':>17}{f'{share:.2%} of it':>17}{'ratio':>9}")
    for label in "weightcast", "weightcast, modules":
        with contextlib.ExitStack() as stack:
            way = connect(stack, label, PEERS[label], learner, actor, None)
            part = functools.partial(way.send, only=only)
            actions = {"whole": both_ways(way), "part": lambda p=part, w=way: (p(), w.receive())}
            samples = measure(actions, rounds, clock)
        medians = "".join(f"{statistics.median(t) * 1e6:14,.1f} us" for t in samples.values())
        share = ratio(samples["part"], samples["whole"])
        verdict = "MET" if share < ONLY_SHARE else "MISSED"
        print(f"  {label:24}{medians}{share:9.2%} (under {ONLY_SHARE:.0%}: {verdict})")


def second_of_four_ranks():
    """A mesh whose other ranks do not exist, which is enough since a pull never asks them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    return init_device_mesh("cpu", (4,))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", action="append", choices=MODELS, help="by default all but the largest"
    )
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, not wall time")
    parser.add_argument(
        "--against", type=Path, metavar="FOLDER", help="another build, such as its build/*/python"
    )
    parser.add_argument("--regions", action="store_true", help="time pulls of a quarter instead")
    parser.add_argument("--only", action="store_true", help="time updates of a hundredth instead")
    options = parser.parse_args()
    mesh = options.regions and second_of_four_ranks()
    other = options.against and import_build(options.against)
    torch.set_num_threads(1)
    for package in filter(None, (weightcast, other)):
        package.set_threads(1)
    print(
        f"weightcast {weightcast.__version__} ({weightcast.host_isa()}), "
        f"PyTorch {torch.__version__}, Python {platform.python_version()}, "
        f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f}"
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name in options.model or [name for name in MODELS if name != "resnet50x10"]:
        if options.regions:
            run_regions(name, mesh, options.rounds, clock)
        elif options.only:
            run_only(name, options.rounds, clock)
        elif other:
            run_against(name, other, options.rounds, clock)
        else:
            run(name, options.rounds, clock)


if __name__ == "__main__":
    main()
