"""A value that several workers update at once, such as BatchNorm's running mean."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Mapping
from numbers import Number
from typing import Any

from .. import _native
from .._errors import MismatchError
from .._types import Device
from .._weights.blanks import NUMPY
from .._weights.dlpack import is_numpy_scalar
from .._weights.filling import fill
from .._weights.flatten import tensors_of
from .._weights.names import Names
from .._weights.spec import listed
from .._weights.trees import TensorInfo
from .reducer import Timeout, Worker, log_resumed, positive

_SINGLE = "__value__"  # the name that a bare tensor is stored under


def _is_number(value: object) -> bool:
    return isinstance(value, Number) or is_numpy_scalar(value)


def _as_weights(value: Any) -> Any:
    return {_SINGLE: value} if hasattr(type(value), "__dlpack__") or _is_number(value) else value


def _as_tensor(number: Any, dtype: str) -> Any:
    """A number as a tensor without dimensions. Only a floating-point dtype may round it."""
    tensor = NUMPY.make(TensorInfo((), dtype))
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        tensor[()] = number.item() if is_numpy_scalar(number) else number
        if "float" in dtype or "complex" in dtype or tensor.item() == number:
            return tensor
    raise MismatchError(f"the value {number!r} does not fit the state, which is stored as {dtype}")


def _with_tensors(value: Any, stored: Mapping[str, TensorInfo]) -> Any:
    """The value as weights. A number, alone or in a dict, gets the dtype that is stored for it."""
    weights = _as_weights(value)
    if not isinstance(weights, dict):
        return weights
    one_of_each_type = {type(item): item for item in weights.values()}
    if not any(map(_is_number, one_of_each_type.values())):
        return weights
    return {
        name: _as_tensor(item, stored[name].dtype if name in stored else _dtype_for(item))
        if _is_number(item)
        else item
        for name, item in weights.items()
    }


def _dtype_for(number: Any) -> str:
    """A mean of integers would be their largest, so Python's own are stored as floats."""
    if is_numpy_scalar(number):
        return str(number.dtype)
    return "complex128" if isinstance(number, complex) else "float64"


class RunningState(Worker):
    """Creates the state `name` with the value `initial`, and owns it.

    Each worker has at most one update pending, and a fold replaces the value with the mean of
    those. Every thread that uses the object is a worker of its own. Any `Subscriber` can follow
    the value under the same name.

    Args:
        name: What workers and subscribers find it by.
        initial: A tensor or a number, a mapping from names to those, or a `torch.nn.Module`.
        rank: Updates are summed in order of their workers' ranks, and else of arrival.
        memory: Where updates and values are kept: "host", "cuda", "cuda:1", or where `initial` is.
        workers: How many live workers there may be. By default 8, and up to 256 for small values.
        finite_only: Drop a fold that holds an infinity or a NaN, and keep the value.
        resume: Keep the value and the pending updates that workers hold from an earlier owner.
        timeout: Seconds that any call may wait for another worker's fold; by default 60.

    Raises:
        ExistsError: A live process owns the name.
    """

    def __init__(
        self,
        name: str,
        initial: Any,
        *,
        rank: int | None = None,
        memory: Device = "auto",
        workers: int | None = None,
        finite_only: bool = False,
        resume: bool = True,
        timeout: Timeout = ...,
    ) -> None:
        tensors = tensors_of(_with_tensors(initial, {}), Names())
        super().__init__(name, rank, timeout, tensors, memory, workers, finite_only, resume)
        self._start()
        if self.resumed:
            log_resumed(self)

    @classmethod
    def attach(cls, name: str, rank: int | None = None, *, timeout: Timeout = ...) -> RunningState:
        """Opens a further worker, waiting for the state to exist."""
        self = cls.__new__(cls)
        Worker.__init__(self, name, rank, timeout)
        self._start()
        return self

    def _start(self) -> None:
        self._names = Names(self._layout)
        self._others: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()
        self._thread = threading.local()  # lets go of a thread's worker when the thread ends
        self._thread.worker = weakref.proxy(self)  # a cycle would keep a dropped object open

    def _worker(self) -> Worker:
        """This thread's worker. A thread that has never updated has none, and uses this object."""
        return getattr(self._thread, "worker", self)

    def _add_thread_worker(self) -> Worker:
        self._require_open()
        worker = Worker(self._name, self._rank, self._timeout)
        worker._blanks = self._blanks
        self._thread.worker = self._others[id(worker)] = worker
        if self.closed:  # meanwhile, by another thread
            worker.close()
        return worker

    def _tensors_of(self, value: Any) -> _native.Tensors:
        return tensors_of(_with_tensors(value, self._layout), self._names)

    def update(self, value: Any, weight: float = 1) -> None:
        """Makes a copy of `value` this worker's pending update, after a fold if it has one.

        Raises:
            MismatchError: A name, shape or dtype is not the state's. Nothing has changed.
        """
        tensors, weight = self._tensors_of(value), positive(weight, "weight")
        worker = getattr(self._thread, "worker", None) or self._add_thread_worker()
        blanks = worker._blanks
        worker._contribute(tensors, weight, replace=False)
        if _is_number(value):  # which says nothing about the caller's framework
            worker._blanks = blanks

    def value(self, out: Any = None) -> Any:
        """The last fold, which may be one update old.

        Args:
            out: Tensors to fill and return. By default they are new, of the framework and on the
                device of this worker's last update or else of `initial`; failing both, NumPy's.
        """
        worker = self._worker()
        if out is None:
            blanks = {name: worker._blanks.make(info) for name, info in self._layout.items()}
            worker._handle.read(listed(blanks, writable=True), self._timeout)
            return blanks.get(_SINGLE, blanks)
        fill(_as_weights(out), self._names, lambda into: worker._handle.read(into, self._timeout))
        return out

    def value_sync(self, out: Any = None) -> Any:
        """As `value`, after a fold if this worker has an update pending."""
        if hasattr(self._thread, "worker"):
            self._worker()._fold(if_pending=True)
        return self.value(out)

    def sync(self) -> bool:
        """Folds if any worker has an update pending, and says whether that made a new value."""
        return self._worker()._fold()[0] != 0

    def load(self, value: Any) -> None:
        """Sets the value, as from a checkpoint, and drops every pending update."""
        self._worker()._handle.load(self._tensors_of(value), self._timeout)

    def flush(self) -> None:
        """Returns once this worker's last update is pending. With CPU tensors it already is."""
        self._worker()._handle.flush(self._timeout)

    def _other_workers(self) -> list[Worker]:
        workers = (reference() for reference in self._others.valuerefs())
        return [worker for worker in workers if worker is not None]

    def _abandon(self, error: BaseException) -> None:
        super()._abandon(error)
        for worker in self._other_workers():
            worker._abandon(error)

    def close(self) -> None:
        """Safe twice and from any thread. Pending updates stay for the next fold."""
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            for worker in self._other_workers():
                stack.callback(worker.close)
