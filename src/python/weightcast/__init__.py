"""Broadcasts model weights from a learner to actor processes.

The learner makes a `Publisher` and each actor a `Subscriber`, under one name.
"""

from ._buffers.batcher import Batch, Batcher, Label
from ._buffers.pool import BufferSet, Pool
from ._channel.checkpoint import save
from ._channel.publisher import Publisher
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

# Tracebacks and pickles then name a class as users do, and not by its private module.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
