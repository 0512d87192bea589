"""An object's figures, read from outside it. The fields are those of inspect.h."""

from typing import Any, NamedTuple

from . import _meta, _native


class ReaderStats(NamedTuple):
    """A live subscriber, or another process that keeps a slot pinned."""

    pid: int
    route: str
    version: int
    lag: int
    pins: int
    oldest_pinned: int
    role: str


class ChannelStats(NamedTuple):
    """A channel's figures. `publish_ns` and `slot_wait_ns` are totals over `publishes`."""

    version: int
    step: int
    tensors: int
    slots: int
    slot_bytes: int
    gpu: str | None
    publishes: int
    publish_ns: int
    slot_wait_ns: int
    publish_rate: float
    age_ns: int
    readers: list[ReaderStats]
    kept: list[int]
    meta: Any
    run: int
    learner: str


class Stats(NamedTuple):
    """What every object has. `participants` is 0 for what a killed job left."""

    kind: str
    participants: int
    owner_alive: bool
    owner_pid: int
    host_bytes: int
    device_bytes: int
    channel: ChannelStats | None


def stat(name: str) -> Stats:
    """Reads an object's figures, without joining it or changing anything."""
    stats = Stats(*_native.stat(name))
    if stats.channel is None:
        return stats
    channel = ChannelStats(*stats.channel)
    readers = [ReaderStats(*reader) for reader in channel.readers]
    meta = _meta.decode(channel.meta)
    return stats._replace(channel=channel._replace(readers=readers, meta=meta))
