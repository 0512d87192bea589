"""Buffer sets that processes share and pass on, through a queue or by ticket."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _native
from .._errors import ClosedError, MissingKeyError, TimeoutError, nearest
from .._lifetime import Attached, Closable
from .._types import Device
from .._waiting import EXISTENCE_TIMEOUT
from .._weights.arguments import device_number
from .._weights.flatten import describe
from .._weights.spec import Spec, listed, without_data
from .._weights.trees import TensorInfo
from .numbers import NUMBERS, as_array

PATIENCE = 30.0  # seconds that a wait without a timeout lasts before it warns


class BufferSet(Closable, Mapping[str, _native.View]):
    """Maps names to writable views, for `torch.from_dlpack` and its like.

    The set is held until this is released or dropped, and every view, tensor and slice is gone.

    Attributes:
        index: Which of the pool's sets it is.
    """

    __slots__ = ("_hold", "_views", "index")

    _instead_of_pickling = "put() it, or pass the ticket that send() gives"

    def __init__(self, hold: _native.Hold) -> None:
        self._hold: _native.Hold | None = hold
        self._views = hold.views()
        self.index = hold.index

    def _held(self) -> _native.Hold:
        if (hold := self._hold) is None:
            raise ClosedError(f"set {self.index} has been released or put")
        return hold

    def __getitem__(self, name: str) -> _native.View:
        try:
            return self._views[name]
        except KeyError:
            self._held()
            hint = nearest(name, self._views)
            raise MissingKeyError(f"the set has no buffer {name!r}{hint}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        """Copies a tensor, a number or lists of the buffer's shape into it; floats are cast."""
        view = self[name]
        if isinstance(value, NUMBERS):
            value = as_array(name, value, view.dtype)
        self._held().write(listed({name: value}, writable=False))

    def __iter__(self) -> Iterator[str]:
        self._held()
        return iter(self._views)

    def __len__(self) -> int:
        self._held()
        return len(self._views)

    def put(self) -> None:
        """Passes the set to one `Pool.get` in any process, even if this one ends, and releases it.

        Raises:
            PeerLostError: The pool has been shut down.
        """
        self._held().put()
        self.release()

    def send(self) -> int:
        """A ticket for one `Pool.redeem` in any process, good even after this one has ended."""
        return self._held().send()

    def upload(self, tensors: Mapping[str, Any]) -> None:
        """Copies some or all buffers into the tensors of the same names; floats are cast.

        A copy to a GPU is queued on the current stream, and the set is not reused before it ends.
        """
        self._held().upload(listed(tensors, writable=True))

    def release(self) -> None:
        """Safe twice. Views already taken stay valid, and go on holding the set."""
        self._hold, self._views = None, {}

    close = release

    # A `with` block runs for every set, and Closable's would make five calls for these two.
    def __enter__(self) -> BufferSet:
        if self._hold is None:
            self._held()
        return self

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        self._hold, self._views = None, {}

    @property
    def closed(self) -> bool:
        """Whether it has been released."""
        return self._hold is None

    def _detail(self) -> str:
        return str(self.index)


def _wait_without_timeout(take: Callable[[float | None], _native.Hold]) -> _native.Hold:
    try:
        return take(PATIENCE)
    except TimeoutError as error:
        warnings.warn(f"{error}; still waiting", RuntimeWarning, stacklevel=3)
    return take(None)


class Pool(Attached[_native.Pool]):
    """Creates the pool `name`: equal sets of buffers in host memory that processes share.

    Args:
        name: What other processes attach to.
        spec: Maps each buffer's name to `(shape, dtype)`, or to a tensor like it.
        sets: How many sets there are.
        expiry: Seconds after which an exhausted pool voids an unredeemed ticket; None for never.

    Raises:
        ExistsError: A live pool owns the name.
    """

    def __init__(self, name: str, spec: Spec, *, sets: int = 4, expiry: float | None = 600) -> None:
        super().__init__(name, _native.Pool.create(name, without_data(spec), sets, expiry))

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = EXISTENCE_TIMEOUT) -> Pool:
        """Opens a pool, waiting for it to exist."""
        self = cls.__new__(cls)
        Attached.__init__(self, name, _native.Pool.attach(name, timeout))
        return self

    def acquire(self, timeout: float | None = 60) -> BufferSet:
        """Waits for a free set, which holds whatever was left in it.

        Raises:
            TimeoutError: Names who holds the sets. With no timeout, a warning does after 30 s.
            PeerLostError: The pool has been shut down; or it is full, and its owner and consumers
                have finished.
        """
        if timeout is None:
            return BufferSet(_wait_without_timeout(self._handle.acquire))
        return BufferSet(self._handle.acquire(timeout))

    def get(self, timeout: float | None = 60) -> BufferSet:
        """Waits for a set that was put, and takes the oldest.

        Raises:
            TimeoutError: Names who holds the sets. With no timeout, a warning does after 30 s.
            PeerLostError: The queue is empty, and the pool has been shut down or its owner and
                producers have finished.
        """
        if timeout is None:
            return BufferSet(_wait_without_timeout(self._handle.get))
        return BufferSet(self._handle.get(timeout))

    def redeem(self, ticket: int) -> BufferSet:
        """The set that `BufferSet.send` gave the ticket for.

        Raises:
            InvalidError: The ticket was redeemed before, has expired or is another pool's.
        """
        return BufferSet(self._handle.redeem(ticket))

    def pin(self, device: Device = "cuda") -> None:
        """Pins this process's mapping for every GPU, as the first upload would."""
        self._handle.pin(device_number(device))

    def shutdown(self) -> None:
        """Makes `acquire` and `put` raise in every process, and `get` once the queue is empty."""
        self._handle.shutdown()

    @property
    def sets(self) -> int:
        """How many sets there are."""
        return self._handle.describe()[1]

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """The buffers of each set."""
        return describe(self._handle.describe()[2])
