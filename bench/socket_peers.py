"""The peers that open sockets, Gloo and Ray, both kept to this machine."""

import contextlib
import os
import site
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from networks import Block, layout_of
from peers import Peer, remove_openmp_file

LARGE_BYTES = 1 << 20
RAY_STORE_MODELS = 3.25  # a version in use, the next one, and one that is not yet freed


class Parcels:
    """Tensors as few messages: the large ones as they are, the rest in a bundle for each dtype."""

    def __init__(self, tensors):
        self.large = [tensor for tensor in tensors if tensor.nbytes >= LARGE_BYTES]
        self.groups = {}
        for tensor in tensors:
            if tensor.nbytes < LARGE_BYTES:
                self.groups.setdefault(tensor.dtype, []).append(tensor)
        self.small = [tensor for group in self.groups.values() for tensor in group]
        self.bundles = [
            torch.empty(sum(map(torch.numel, group)), dtype=dtype)
            for dtype, group in self.groups.items()
        ]
        self.messages = self.large + self.bundles
        self.bundled = self.views_of(self.messages)[len(self.large) :]

    def views_of(self, messages):
        """The tensors in such messages: the large ones, then the small."""
        bundles = zip(messages[len(self.large) :], self.groups.values(), strict=True)
        return messages[: len(self.large)] + [
            view for pair in bundles for view in torch._utils._unflatten_dense_tensors(*pair)
        ]

    def pack(self):
        torch._foreach_copy_(self.bundled, self.small)

    def unpack(self):
        torch._foreach_copy_(self.small, self.bundled)


class Gloo(Peer):
    """Queued broadcasts over loopback: tensors from 1 MiB up in place, the rest as one bundle."""

    rank = 0

    def __init__(self, learner, staging, actors=1):
        super().__init__(learner, staging)
        self.parcels = Parcels(self.source.values())

    def attach(self, actor):
        self.parcels, self.rank = Parcels(actor.block.tensors.values()), actor.rank + 1

    def select(self, count):
        super().select(count)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(self.learner.folder / f"gloo-{count}"), count + 1)
        self.group = dist.ProcessGroupGloo(store, self.rank, count + 1, timedelta(minutes=2))

    def broadcast(self):
        for work in [self.group.broadcast(message, 0) for message in self.parcels.messages]:
            work.wait()

    def publish(self):
        self.parcels.pack()
        self.broadcast()

    def take(self):
        self.broadcast()
        self.parcels.unpack()
        return time.perf_counter()

    def buffer_bytes(self):
        return (self.count + 1) * sum(bundle.nbytes for bundle in self.parcels.bundles)

    def close(self):
        self.group = None
        super().close()


class RayActor:
    """Stands in for one forked actor in a process of Ray's, and writes to that actor's block."""

    block = None

    def attach(self, layout, path):
        if self.block:
            return  # both of Ray's ways use the same actors
        torch.set_num_threads(1)
        self.block = Block(layout, path)
        self.parcels = Parcels(self.block.tensors.values())
        self.own = self.parcels.large + self.parcels.small
        self.parameters = [tensor.data for tensor in self.own]
        remove_openmp_file()

    def views_of(self, arrays):
        return self.parcels.views_of([torch.from_numpy(array) for array in arrays])

    def copy(self, arrays):
        torch._foreach_copy_(self.own, self.views_of(arrays))
        return time.perf_counter()

    def point(self, arrays):
        for parameter, view in zip(self.parameters, self.views_of(arrays), strict=True):
            parameter.data = view
        return time.perf_counter()

    def settle(self):
        torch._foreach_copy_(self.own, self.parameters)

    def detach(self):
        vars(self).clear()


class Ray(Peer):
    """One `ray.put` of NumPy arrays, bundled as for Gloo, and a call to each Ray actor to copy."""

    has_own_actors = True
    warm_up = 2
    pool = ()  # the Ray actors, which outlive a model because they are slow to start

    def __init__(self, learner, staging, actors=1):
        import ray

        super().__init__(learner, staging)
        self.ray = ray
        self.parcels = Parcels(self.source.values())
        self.arrays = [message.numpy() for message in self.parcels.messages]
        kind = ray.remote(num_cpus=0)(RayActor)
        Ray.pool = [*Ray.pool[:actors], *(kind.remote() for _ in range(len(Ray.pool), actors))]
        layout = layout_of(learner.module)
        ray.get([a.attach.remote(layout, learner.path_of(i)) for i, a in enumerate(Ray.pool)])

    def select(self, count):
        self.methods = [actor.copy if self.copies else actor.point for actor in Ray.pool[:count]]

    def publish(self):
        self.parcels.pack()
        weights = self.ray.put(self.arrays)
        self.calls = [method.remote(weights) for method in self.methods]

    def arrivals(self):
        calls, self.calls = self.calls, None
        return self.ray.get(calls)

    def settle_actors(self, ranks):
        if not self.copies:
            self.ray.get([Ray.pool[rank].settle.remote() for rank in ranks])

    def buffer_bytes(self):
        versions = 1 if self.copies else 2
        stored = versions * sum(array.nbytes for array in self.arrays)
        return stored + sum(bundle.nbytes for bundle in self.parcels.bundles)

    def close(self):
        self.ray.get([actor.detach.remote() for actor in Ray.pool])
        super().close()


class RayViews(Ray):
    """The same `put`, and each Ray actor points its tensors at the object store."""

    copies = False


@contextlib.contextmanager
def private_ray(largest_bytes):
    """A Ray of one node on loopback, which has no dashboard and reports to nobody."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home, patch.dict(os.environ):
        # Without this file Ray asks cloud metadata servers where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home,
            PYTHONWARNINGS="ignore:The given NumPy array is not writable",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this means 127.0.0.1
            RAY_raylet_start_wait_time_s="300",  # on a busy machine its imports are slow
            RAY_agent_register_timeout_ms="300000",
            RAY_worker_register_timeout_seconds="300",
            RAY_memory_monitor_refresh_ms="0",
            RAY_task_events_report_interval_ms="0",
            RAY_enable_metrics_collection="0",
        )
        import ray  # which reads them at import

        ray.init(
            "local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=max(128 << 20, int(RAY_STORE_MODELS * largest_bytes)),
            logging_level="ERROR",
            log_to_driver=False,
            _temp_dir=home,
        )
        try:
            yield
        finally:
            ray.shutdown()
            Ray.pool = ()
