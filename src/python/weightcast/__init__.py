"""Broadcasts model weights from a learner to actor processes.

The learner makes a `Publisher` and each actor a `Subscriber`, under one name.
"""

from ._buffers.batcher import Batch, Batcher, Label
from ._buffers.pool import BufferSet, Pool
from ._channel.publisher import Publisher
from ._channel.snapshot import Snapshot
from ._channel.subscriber import Status, Subscriber, Transport, Version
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
from ._ranks.relay import Relay
from ._ranks.search import VersionSearch
from ._reducer.param_server import ParamServer
from ._reducer.running_mean_std import RunningMeanStd
from ._reducer.running_state import RunningState
from ._weights.flatten import Weights
from ._weights.trees import TensorInfo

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
    "VersionSearch",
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
