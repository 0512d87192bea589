"""A checkpoint engine for verl, which finds it by an entry point under the name "weightcast".

The trainer's first rank publishes each update as one version, and the worker beside each rollout
GPU subscribes. They form no group, so verl may add, remove or replace workers between updates.

The two sides start an update at the same time, so the workers cannot be told its version's number.
Nor does verl's step identify it, since a restarted trainer repeats steps. So the driver draws a
random id for each update, which the version carries in its meta.
"""

import asyncio
import collections
import contextlib
import functools
import math
import os
import secrets
import subprocess
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import weightcast

__all__ = ["WeightcastCheckpointEngine"]

_UPDATE_KEY = "verl_update"
_POLL_SECONDS = 0.005
_Pair = tuple[str, torch.Tensor]
_Arguments = dict[str, list[Any]]


def _same_name(name: str) -> str:
    """As `rename`, this keeps the wrappers' prefixes that a channel would otherwise drop."""
    return name


def _info(tensor: torch.Tensor) -> weightcast.TensorInfo:
    return weightcast.TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _buckets(
    tensors: Mapping[str, weightcast.TensorInfo], size_bytes: int, device: torch.device
) -> Iterator[dict[str, torch.Tensor]]:
    """New tensors like these, in order, in groups of that size or of one larger tensor."""
    bucket: dict[str, torch.Tensor] = {}
    room = size_bytes
    for name, info in tensors.items():
        dtype = getattr(torch, info.dtype)
        needed = math.prod(info.shape) * dtype.itemsize
        if bucket and needed > room:
            yield bucket
            bucket, room = {}, size_bytes
        bucket[name] = torch.empty(info.shape, dtype=dtype, device=device)
        room -= needed
    yield bucket


@functools.cache
def _collect_after_exit() -> None:
    """Has `weightcast gc` run a second after this process has ended, however it ends.

    verl closes no engine, and Ray may kill even a successful job's workers, so the model's slots
    would stay in shared memory until the next job. A shell waits for the end of a pipe that only
    the kernel closes. The shell is no child of this process, since Ray kills those too.
    """
    read_end, _write_end = os.pipe()
    command = Path(weightcast.cmake_prefix_path, "bin", "weightcast")
    subprocess.run(
        ["/bin/sh", "-c", 'exec 3<&0; (read line <&3; sleep 1; exec "$0" gc) &', command],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(read_end)


class _Receiver:
    """A rollout worker's end of the channel. It lasts from one update to the next."""

    def __init__(self, channel: str, remote: str | None) -> None:
        self.channel = channel
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._fetcher = None if remote is None else weightcast.Fetcher(channel, remote)
        self._subscriber: weightcast.Subscriber | None = None

    def find(self, update: str) -> weightcast.Snapshot | None:
        """Pins that update's version if it is here. It does not wait."""
        not_yet = weightcast.NotFoundError, weightcast.PublisherLostError, weightcast.TimeoutError
        if self._fetcher is not None:
            with contextlib.suppress(*not_yet):
                self._fetcher.wait(0)  # for its warnings and errors
        try:
            snapshot = self._open().snapshot(used=False)
        except not_yet:
            return None
        except weightcast.MismatchError:  # an earlier job's channel has been taken over
            self._unsubscribe()
            return None
        if isinstance(snapshot.meta, dict) and snapshot.meta.get(_UPDATE_KEY) == update:
            return snapshot
        snapshot.close()
        return None

    def read(self, snapshot: weightcast.Snapshot, bucket_bytes: int) -> Iterator[_Pair]:
        """Copies, because verl's adapters keep tensors and hand them to other processes."""
        subscriber = self._open()
        for bucket in _buckets(subscriber.tensors, bucket_bytes, self._device):
            subscriber.pull(bucket, version=snapshot.version)
            if subscriber.held.run != snapshot.run:
                raise weightcast.PublisherLostError(
                    f"another trainer took over channel {self.channel!r} during an update"
                )
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            while bucket:
                name = next(iter(bucket))
                yield name, bucket.pop(name)

    def close(self) -> None:
        self._unsubscribe()
        if self._fetcher is not None:
            self._fetcher.close()

    def _open(self) -> weightcast.Subscriber:
        if self._subscriber is None:
            self._subscriber = weightcast.Subscriber(
                self.channel, rename=_same_name, subset=True, device=self._device, timeout=0
            )
        return self._subscriber

    def _unsubscribe(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = None


class WeightcastCheckpointEngine(CheckpointEngine):
    """verl makes one in each trainer rank and each rollout worker.

    The arguments after `is_master` come from `checkpoint_engine.engine_kwargs.weightcast`.

    Args:
        bucket_size: How many bytes a rollout worker copies to its device at once.
        is_master: Whether this is the trainer rank that publishes.
        channel: The channel's name. By default each trainer draws a new one.
        remote: The storage through which rollout workers on other hosts get the weights.
        timeout: Seconds that a rollout worker waits for an update to arrive.
        dtype, memory, slots, history: As for a `weightcast.Publisher`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        channel: str | None = None,
        remote: str | None = None,
        timeout: float | None = 3600,
        dtype: str | Mapping[str, str | None] | None = None,
        memory: str = "host",
        slots: int | None = None,
        history: Literal["all"] | None = None,
    ) -> None:
        self._bucket_bytes, self._is_master, self._remote = bucket_size, is_master, remote
        self._channel = channel or f"verl-{secrets.token_hex(4)}"
        self._is_local = channel is None and remote is None  # no relay could know its name
        self._timeout = math.inf if timeout is None else float(timeout)
        self._options: dict[str, Any] = {"dtype": dtype, "memory": memory, "slots": slots}
        self._options |= {"history": history, "remote": remote, "rename": _same_name}
        self._update: str | None = None
        self._publisher: weightcast.Publisher | None = None
        self._receiver: _Receiver | None = None

    def prepare(self) -> dict[str, Any]:
        """What the driver needs to know of this worker."""
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        return {"channel": self._channel, "machine": machine, "is_local": self._is_local}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[_Arguments, _Arguments]:
        """Gives every worker the first trainer rank's channel, and a new id for this update."""
        master, rollouts = metadata[0], metadata[actor_wg_world_size:]
        if master["is_local"] and any(each["machine"] != master["machine"] for each in rollouts):
            raise weightcast.InvalidError(
                "a rollout worker is on another host than the trainer's first rank: set "
                "checkpoint_engine.engine_kwargs.weightcast.remote to storage that both can reach"
            )
        shared = {"channel": master["channel"], "update": secrets.token_hex(8)}
        return (
            {key: [value] * actor_wg_world_size for key, value in shared.items()},
            {key: [value] * rollout_world_size for key, value in shared.items()},
        )

    def init_process_group(self, channel: str, update: str) -> None:
        """Begins an update. A wait that is left over from a failed one ends."""
        self._channel, self._update = channel, update

    def finalize(self) -> None:
        """Ends an update. The channel stays open, with its memory, for the next."""
        self._update = None

    async def send_weights(self, weights: Iterable[_Pair], global_steps: int | None = None) -> None:
        """Publishes the weights on the first rank, without waiting for any rollout worker."""
        pairs = iter(weights)
        try:
            if self._is_master:
                self._publish(pairs, global_steps or 0)
        finally:
            # Each tensor is gathered by all ranks together, so none may stop before the others.
            collections.deque(pairs, maxlen=0)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[_Pair]:
        """Yields this update's tensors in the trainer's order, on this worker's device."""
        update = self._join_update()
        if self._receiver is not None and self._receiver.channel != self._channel:
            self._receiver.close()
            self._receiver = None
        receiver = self._receiver = self._receiver or _Receiver(self._channel, self._remote)
        deadline = time.monotonic() + self._timeout
        while (snapshot := receiver.find(update)) is None:
            if time.monotonic() > deadline:
                raise weightcast.TimeoutError(
                    f"the weights of step {global_steps} did not reach channel {self._channel!r} "
                    f"on this host within {self._timeout:g} s; a host that does not share memory "
                    "with the trainer's first rank needs a remote"
                )
            await asyncio.sleep(_POLL_SECONDS)
            if self._update != update:
                raise weightcast.PublisherLostError("verl began another update before this came")
        with snapshot:
            for pair in receiver.read(snapshot, self._bucket_bytes):
                yield pair

    def close(self) -> None:
        """Lets go of the channel, for a caller whose process goes on. verl does not call it."""
        if self._receiver is not None:
            self._receiver.close()
        if self._publisher is not None:
            self._publisher.close()

    def _join_update(self) -> str:
        """The current update's id, for a process that is about to use the channel."""
        if self._update is None:
            raise weightcast.InvalidError("no update has begun: call init_process_group first")
        _collect_after_exit()
        return self._update

    def _publish(self, pairs: Iterator[_Pair], step: int) -> None:
        meta = {_UPDATE_KEY: self._join_update()}
        if self._publisher is None:
            # A channel needs every name and shape first, and verl tells them only by yielding the
            # tensors, whose memory it may then reuse.
            copies = collections.deque(
                (name, tensor.detach().to("cpu", copy=True)) for name, tensor in pairs
            )
            tensors = {name: _info(tensor) for name, tensor in copies}
            self._publisher = weightcast.Publisher(self._channel, tensors, **self._options)
            pairs = (copies.popleft() for _ in range(len(copies)))
        self._publisher.publish(pairs, step=step, meta=meta)


CheckpointEngineRegistry.register("weightcast")(WeightcastCheckpointEngine)
