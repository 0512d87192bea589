"""Broadcasts model weights from a learner to actor processes.

The learner makes a `Publisher` and each actor a `Subscriber`, under one name.
"""

import importlib as _importlib
import typing as _typing

from ._channel.remote import Fetcher
from ._channel.snapshot import Snapshot
from ._channel.subscriber import Subscriber, Transport
from ._channel.versions import Status, Version, VersionNumber
from ._errors import (
    ClosedError,
    DeviceError,
    Error,
    ExistsError,
    InvalidError,
    InvalidTypeError,
    LimitError,
    MismatchError,
    MissingKeyError,
    NotFoundError,
    OutOfMemoryError,
    PeerLostError,
    PublisherLostError,
    RefusedError,
    RejectedError,
    TimeoutError,
    UnavailableError,
)
from ._imports import importing as _importing
from ._native import View, gc, host_isa, ls, release, set_threads, threads
from ._weights.flatten import Weights
from ._weights.trees import TensorInfo

if _typing.TYPE_CHECKING:
    from ._buffers.batcher import Batch, Batcher, Label
    from ._buffers.pool import BufferSet, Pool
    from ._channel.checkpoint import save
    from ._channel.publisher import Publisher
    from ._inspect import (
        BatcherStats,
        ChannelStats,
        HolderStats,
        HostStats,
        LabelStats,
        PoolStats,
        ReaderStats,
        ReducerStats,
        Stats,
        WorkerStats,
        stat,
    )
    from ._installed import cmake_prefix_path, get_include
    from ._ranks.relay import Relay
    from ._ranks.search import VersionSearch
    from ._reducer.param_server import ParamServer
    from ._reducer.running_mean_std import RunningMeanStd
    from ._reducer.running_state import RunningState

__version__ = release

__all__ = [
    "Batch",
    "Batcher",
    "BatcherStats",
    "BufferSet",
    "ChannelStats",
    "ClosedError",
    "DeviceError",
    "Error",
    "ExistsError",
    "Fetcher",
    "HolderStats",
    "HostStats",
    "InvalidError",
    "InvalidTypeError",
    "Label",
    "LabelStats",
    "LimitError",
    "MismatchError",
    "MissingKeyError",
    "NotFoundError",
    "OutOfMemoryError",
    "ParamServer",
    "PeerLostError",
    "Pool",
    "PoolStats",
    "Publisher",
    "PublisherLostError",
    "ReaderStats",
    "ReducerStats",
    "RefusedError",
    "RejectedError",
    "Relay",
    "RunningMeanStd",
    "RunningState",
    "Snapshot",
    "Stats",
    "Status",
    "Subscriber",
    "TensorInfo",
    "TimeoutError",
    "Transport",
    "UnavailableError",
    "Version",
    "VersionNumber",
    "VersionSearch",
    "View",
    "Weights",
    "WorkerStats",
    "cmake_prefix_path",
    "gc",
    "get_include",
    "host_isa",
    "ls",
    "save",
    "set_threads",
    "stat",
    "threads",
]

# These are imported when they are first asked for. What an actor needs is imported above, since
# most of a job's processes are actors, and forked ones then share it.
_LAZY = {
    "._buffers.batcher": "Batch Batcher Label",
    "._buffers.pool": "BufferSet Pool",
    "._channel.checkpoint": "save",
    "._channel.publisher": "Publisher",
    "._inspect": "BatcherStats ChannelStats HolderStats HostStats LabelStats PoolStats ReaderStats "
    "ReducerStats Stats WorkerStats stat",
    "._installed": "cmake_prefix_path get_include",
    "._ranks.relay": "Relay",
    "._ranks.search": "VersionSearch",
    "._reducer.param_server": "ParamServer",
    "._reducer.running_mean_std": "RunningMeanStd",
    "._reducer.running_state": "RunningState",
}


def _export(values: dict[str, object]) -> None:
    """Tracebacks and pickles then name a class as users do, and not by its private module."""
    for value in values.values():
        if isinstance(value, type):
            value.__module__ = __name__
    globals().update(values)


def _load(name: str) -> object:
    for path, names in _LAZY.items():
        if name in names.split():
            with _importing:
                module = _importlib.import_module(path, __name__)
                _export({each: getattr(module, each) for each in names.split()})
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_export({name: globals()[name] for name in __all__ if name in globals()})
if not _typing.TYPE_CHECKING:  # or a type checker would accept any name at all
    __getattr__ = _load
