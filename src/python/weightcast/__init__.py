"""Broadcasts model weights from a learner to actor processes.

The learner makes a `Publisher` and each actor a `Subscriber`, under one name.
"""

from ._errors import (
    ClosedError,
    DeviceError,
    Error,
    ExistsError,
    InvalidError,
    InvalidTypeError,
    LimitError,
    MismatchError,
    NotFoundError,
    OutOfMemoryError,
    PeerLostError,
    PublisherLostError,
    RefusedError,
    TimeoutError,
    UnavailableError,
)
from ._native import View, host_isa, release, set_threads, threads
from ._publisher import Publisher
from ._snapshot import Snapshot
from ._subscriber import Subscriber, Transport
from ._weights import TensorInfo, Weights

__version__ = release

__all__ = [
    "ClosedError",
    "DeviceError",
    "Error",
    "ExistsError",
    "InvalidError",
    "InvalidTypeError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "OutOfMemoryError",
    "PeerLostError",
    "Publisher",
    "PublisherLostError",
    "RefusedError",
    "Snapshot",
    "Subscriber",
    "TensorInfo",
    "TimeoutError",
    "Transport",
    "UnavailableError",
    "View",
    "Weights",
    "host_isa",
    "set_threads",
    "threads",
]

# Tracebacks and pickles then name a class as users do, and not by its private module.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
