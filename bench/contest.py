"""Who runs in compare.py, with how many actors, and the rows that come of it."""

import contextlib
import gc
import math
import os
import platform
import shutil
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

import peers
import pulls
import socket_peers
import weightcast
from fleet import Fleet
from networks import layout_of, size_of, skeleton

# The name on the command line, the label, and the class. Each of ours precedes its peers.
CONTENDERS = {
    "weightcast": ("weightcast", peers.Weightcast),
    "unilab": ("UniLab", peers.UniLab),
    "foreach": ("_foreach_copy_", peers.Foreach),
    "tensordict": ("TensorDict", peers.TensorDictUpdate),
    "torchrl": ("TorchRL", peers.TorchRL),
    "ray": ("Ray", socket_peers.Ray),
    "gloo": ("Gloo", socket_peers.Gloo),
    "flat": ("flat copy", peers.FlatCopy),
    "weightcast-views": ("weightcast, no copy", peers.WeightcastZeroCopy),
    "torchrl-views": ("TorchRL, no copy", peers.TorchRLInPlace),
    "ray-views": ("Ray, no copy", socket_peers.RayViews),
}
CONTENDED = {
    "weightcast": peers.Weightcast,
    "UniLab": peers.UniLab,
    "_foreach_copy_": peers.Foreach,
}
CONTENDED_MODELS = ("policy", "resnet50")
REST_SECONDS = 10  # for idle slots to be given back
PACKAGES = ("torch", "tensordict", "torchrl", "ray", "unilab-rl")

# What processes take besides weights, and what is left to the rest of the machine.
ACTOR_BYTES, RAY_ACTOR_BYTES, RAY_BYTES, SPARE_BYTES = 60e6, 220e6, 600e6, 1e9


def free_bytes():
    """The least that the machine, this cgroup and /dev/shm have to give."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) * 1024, shutil.disk_usage("/dev/shm").free]
    with contextlib.suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup")
        limit, used = (int((group / f"memory.{name}").read_text()) for name in ("max", "current"))
        limits.append(limit - used)
    return min(limits)


def uses_ray(kinds):
    return any(issubclass(kind, socket_peers.Ray) for kind in kinds.values())


def bytes_needed(size, kinds, actors):
    """Contenders take turns, so all their buffers exist at once."""
    models = 2 + actors + sum(kind.footprint for kind in kinds.values())
    needed = models * size + actors * ACTOR_BYTES + SPARE_BYTES
    if uses_ray(kinds):
        needed += socket_peers.RAY_STORE_MODELS * size + RAY_BYTES + actors * RAY_ACTOR_BYTES
    return needed


def percentile(values, share):
    """By nearest rank: of 99 values or fewer, p99 is the largest."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def spread(name, seconds):
    return {f"{name}_p{p}_us": percentile(seconds, p / 100) * 1e6 for p in (50, 99)}


def row_of(model, count, label, peer, samples):
    return {
        "model": model,
        "actors": count,
        "contender": label,
        "copies": peer.copies,
        "can_tear": peer.can_tear,
        "samples": len(samples.stalls),
        **spread("stall", samples.stalls),
        "checks": samples.checks,
        "wrong": samples.wrong,
    }


def delivery_rows(fleet, model, count, seconds):
    samples = fleet.measure_delivery(count, seconds)
    for label, peer in fleet.peers.items():
        latencies, ratio = samples[label].latencies, None
        if ours := samples.get("weightcast" if peer.copies else "weightcast, no copy"):
            ratio = statistics.median(a / b for a, b in zip(latencies, ours.latencies, strict=True))
        yield {
            **row_of(model, count, label, peer, samples[label]),
            **spread("latency", latencies),
            "latency_over_ours": ratio,
            "memory_bytes": peer.buffer_bytes() + peer.copies * count * size_of(fleet.layout),
        }


def rest(name):
    """The channel's state once it is down to two slots, or has had the time to be."""
    deadline = time.monotonic() + REST_SECONDS
    while (state := weightcast.stat(name)).channel.slots > 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    return state


def contention_rows(fleet, model, count, seconds):
    for label, samples in fleet.measure_contention(count, seconds).items():
        peer = fleet.peers[label]
        row = row_of(model, count, label, peer, samples)
        if isinstance(peer, peers.Weightcast):
            idle = rest(peer.name)
            row.update(slots=samples.slots, slot_wait_ns=idle.channel.slot_wait_ns)
            row.update(slots_at_rest=idle.channel.slots, bytes_at_rest=idle.host_bytes)
        yield row


def machine():
    versions = {"weightcast": f"{weightcast.__version__} ({weightcast.host_isa()})"}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cores": len(os.sched_getaffinity(0)),
        "architecture": platform.machine(),
        "load": os.getloadavg()[0],
        "free_bytes": free_bytes(),
        "versions": versions | {"Python": platform.python_version()},
    }


class Contest:
    """Runs what fits in the memory that is free now, and gathers the results."""

    def __init__(self, models, names, seconds):
        torch.set_num_threads(1)
        weightcast.set_threads(1)
        self.kinds = dict(entry for name, entry in CONTENDERS.items() if name in names)
        self.seconds = seconds
        layouts = {model: layout_of(skeleton(model)) for model in models}
        self.sizes = {model: size_of(layout) for model, layout in layouts.items()}
        self.results = {
            "machine": machine(),
            "models": {m: {"tensors": len(layouts[m]), "bytes": self.sizes[m]} for m in models},
            "settings": {label: kind.__doc__ for label, kind in self.kinds.items()},
            "delivery": [],
            "pulls": [],
            "contention": [],
            "left_out": [],
        }

    def fits(self, what, needed):
        free = self.results["machine"]["free_bytes"]
        if needed > free:
            reason = f"needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB were free"
            self.results["left_out"].append(f"{what}: {reason}")
        return needed <= free

    def run(self, part, rows, model, kinds, counts, seconds):
        with Fleet() as fleet:
            fleet.start(model, kinds, max(counts))
            for count in counts:
                print(f"{time.strftime('%X')} {part}: {model} to {count}", file=sys.stderr)
                self.results[part] += rows(fleet, model, count, seconds)
        gc.collect()

    def delivery(self, counts):
        plan = {}
        for model, size in self.sizes.items():
            for count in counts:
                if self.fits(f"{model} with {count} actors", bytes_needed(size, self.kinds, count)):
                    plan.setdefault(model, []).append(count)
        with contextlib.ExitStack() as stack:
            if plan and uses_ray(self.kinds):
                stack.enter_context(socket_peers.private_ray(max(map(self.sizes.get, plan))))
            for model, fitting in plan.items():
                self.run("delivery", delivery_rows, model, self.kinds, fitting, self.seconds)

    def pulls(self):
        for model, size in self.sizes.items():
            if self.fits(f"The pulls of {model}", pulls.FOOTPRINT * size + SPARE_BYTES):
                print(f"{time.strftime('%X')} pulls: {model}", file=sys.stderr)
                self.results["pulls"].append(pulls.measure(model, self.seconds))
                gc.collect()

    def contention(self, count):
        kinds = {label: kind for label, kind in CONTENDED.items() if label in self.kinds}
        for model, size in self.sizes.items():
            what = f"{model} with {count} pulling actors"
            needed = bytes_needed(size, kinds, count) + count * size
            if kinds and model in CONTENDED_MODELS and self.fits(what, needed):
                self.run("contention", contention_rows, model, kinds, [count], 3 * self.seconds)
