"""Broadcasts model weights from a learner to actor processes.

The learner makes a `Publisher` and each actor a `Subscriber`, under one name.
"""

from ._batcher import Batch, Batcher, Label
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
from ._inspect import ChannelStats, ReaderStats, Stats, stat
from ._installed import cmake_prefix_path, get_include
from ._native import View, gc, host_isa, ls, release, set_threads, threads
from ._param_server import ParamServer
from ._pool import BufferSet, Pool
from ._publisher import Publisher
from ._relay import Relay
from ._running_state import RunningState
from ._snapshot import Snapshot
from ._subscriber import Subscriber, Transport, Version
from ._trees import TensorInfo
from ._weights import Weights

__version__ = release

__all__ = [
    "Batch",
    "Batcher",
    "BufferSet",
    "ChannelStats",
    "ClosedError",
    "DeviceError",
    "Error",
    "ExistsError",
    "InvalidError",
    "InvalidTypeError",
    "Label",
    "LimitError",
    "MismatchError",
    "MissingKeyError",
    "NotFoundError",
    "OutOfMemoryError",
    "ParamServer",
    "PeerLostError",
    "Pool",
    "Publisher",
    "PublisherLostError",
    "ReaderStats",
    "RefusedError",
    "RejectedError",
    "Relay",
    "RunningState",
    "Snapshot",
    "Stats",
    "Subscriber",
    "TensorInfo",
    "TimeoutError",
    "Transport",
    "UnavailableError",
    "Version",
    "View",
    "Weights",
    "cmake_prefix_path",
    "gc",
    "get_include",
    "host_isa",
    "ls",
    "set_threads",
    "stat",
    "threads",
]

# Tracebacks and pickles then name a class as users do, and not by its private module.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
