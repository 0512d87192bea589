"""Times a nested ResNet-50 against a flat one, and `read` into JAX against a copy from NumPy.

The method is that of turns.py.
"""

import argparse
import contextlib
import os
import statistics
import time

import jax
import numpy as np
import torch

import weightcast
from networks import MODELS
from turns import measure, ratio
from weight_sync import make_ends

NESTED_LIMIT, READ_LIMIT = 1.05, 1.2


def nest(flat):
    tree = {}
    for name, tensor in flat.items():
        *parents, last = name.split(".")
        node = tree
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = tensor
    return tree


def show(label, times, baseline, limit):
    share = ratio(times, baseline)
    print(
        f"  {label:28}{statistics.median(times) * 1e6:11,.1f} us against "
        f"{statistics.median(baseline) * 1e6:11,.1f} us: {share:.3f} "
        f"(at most {limit}: {'MET' if share <= limit else 'MISSED'})"
    )


def time_nested(publisher, learner, actor, rounds, clock):
    """All forms go through one channel and the same tensors, so none gets better pages."""
    flat = learner.state_dict(), actor.state_dict()
    forms = {
        "flat dicts": flat,
        "nested dicts": tuple(map(nest, flat)),
        "one module": (learner, actor),
        "a dict of modules": tuple(dict(end.named_children()) for end in (learner, actor)),
    }
    with contextlib.ExitStack() as stack:
        actions = {}
        for label, (source, destination) in forms.items():
            sender = stack.enter_context(weightcast.Publisher.attach(publisher.name, source))
            receiver = stack.enter_context(weightcast.Subscriber(publisher.name, destination))
            actions[label] = lambda a=sender, b=receiver: (a.publish(), b.pull())
            for tensor in flat[0].values():
                tensor.add_(1)
            actions[label]()
            if not all(map(torch.equal, flat[0].values(), flat[1].values())):
                raise SystemExit(f"{label} delivered wrong weights")
        samples = measure(actions, rounds, clock)
    for nested, plain in ("nested dicts", "flat dicts"), ("a dict of modules", "one module"):
        show(f"{nested}, send + receive", samples[nested], samples[plain], NESTED_LIMIT)


def time_read(subscriber, learner, rounds, clock):
    arrays = nest({name: tensor.numpy() for name, tensor in learner.state_dict().items()})
    like = jax.tree.map(jax.numpy.array, arrays)
    if not jax.tree.all(jax.tree.map(np.array_equal, subscriber.read(like), arrays)):
        raise SystemExit("read delivered wrong weights")
    actions = {
        "read": lambda: jax.block_until_ready(subscriber.read(like)),
        "copy": lambda: jax.block_until_ready(jax.tree.map(jax.numpy.array, arrays)),
    }
    samples = measure(actions, rounds, clock)
    show("read, to jax.numpy.array", samples["read"], samples["copy"], READ_LIMIT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, not wall time")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)  # for BatchNorm's int64 counters
    torch.set_num_threads(1)
    weightcast.set_threads(1)
    learner, actor = make_ends(options.model)
    with weightcast.Publisher(f"bench-trees-{os.getpid()}", learner) as publisher:
        time_nested(publisher, learner, actor, options.rounds, clock)
        with weightcast.Subscriber(publisher.name) as subscriber:
            time_read(subscriber, learner, options.rounds, clock)


if __name__ == "__main__":
    main()
