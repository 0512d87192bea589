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


class HostStats(NamedTuple):
    """Another host, by its last report to the channel's remote."""

    name: str
    version: int
    readers: int
    lag: int
    alive: bool
    silent_ns: int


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
    is_pushed: bool
    pushed_version: int
    hosts: list[HostStats]


class WorkerStats(NamedTuple):
    """A live handle on a reducer. It is `pending` if it has contributed since the last fold."""

    pid: int
    pending: bool


class ReducerStats(NamedTuple):
    """A reducer's figures. `pending` includes the contributions of workers that have gone."""

    reduction: str
    max_workers: int
    pending: int
    folds: int
    workers: list[WorkerStats]


class HolderStats(NamedTuple):
    """A live handle on a pool, and how many sets it holds."""

    pid: int
    sets: int


class PoolStats(NamedTuple):
    """A pool's figures. Each set is `free`, `held`, `sent` as a ticket, or `queued`."""

    sets: int
    free: int
    held: int
    sent: int
    queued: int
    shut_down: bool
    holders: list[HolderStats]


class LabelStats(NamedTuple):
    """One of a batcher's labels. `waiting` and `serving` count requests."""

    name: str
    batch_size: int
    buffers: int
    spare_buffers: int
    clients: int
    waiting: int
    serving: int
    longest_wait_ns: int


class BatcherStats(NamedTuple):
    """A batcher's figures. `server_pid` is 0 if nobody serves it."""

    server_pid: int
    clients: int
    labels: list[LabelStats]


class Stats(NamedTuple):
    """What every object has, and then its kind's own figures. A reducer has `channel` too.

    `participants` is 0 for what a killed job left.
    """

    kind: str
    participants: int
    owner_alive: bool
    owner_pid: int
    host_bytes: int
    device_bytes: int
    channel: ChannelStats | None
    reducer: ReducerStats | None
    pool: PoolStats | None
    batcher: BatcherStats | None


def _channel(fields: tuple[Any, ...]) -> ChannelStats:
    channel = ChannelStats(*fields)
    readers = [ReaderStats(*reader) for reader in channel.readers]
    hosts = [HostStats(*host) for host in channel.hosts]
    return channel._replace(readers=readers, hosts=hosts, meta=_meta.decode(channel.meta))


def _with_list(kind: Any, item_kind: Any, fields: tuple[Any, ...]) -> Any:
    """Names the fields of a tuple whose last field is a list of tuples."""
    return kind(*fields[:-1], [item_kind(*item) for item in fields[-1]])


def stat(name: str) -> Stats:
    """Reads an object's figures, without joining it or changing anything."""
    stats = Stats(*_native.stat(name))
    return stats._replace(
        channel=stats.channel and _channel(stats.channel),
        reducer=stats.reducer and _with_list(ReducerStats, WorkerStats, stats.reducer),
        pool=stats.pool and _with_list(PoolStats, HolderStats, stats.pool),
        batcher=stats.batcher and _with_list(BatcherStats, LabelStats, stats.batcher),
    )
