"""A value that several workers update at once, such as BatchNorm's running mean."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from .. import _native
from .._weights.flatten import fill, tensors_of
from .._weights.names import Names
from .reducer import Reducing, Timeout, Worker, positive

_SINGLE = "__value__"  # the name that a bare tensor is stored under


def _as_weights(value: Any) -> Any:
    return {_SINGLE: value} if hasattr(type(value), "__dlpack__") else value


class RunningState(Reducing):
    """Creates the state `name` with the value `initial`, and owns it.

    Each worker has at most one update pending, and a fold replaces the value with the mean of
    those. Every thread that uses the object is a worker of its own. Any `Subscriber` can follow
    the value under the same name.

    Args:
        name: What workers and subscribers find it by.
        initial: A tensor, a mapping from names to tensors, or a `torch.nn.Module`.
        rank: Updates are summed in order of their workers' ranks, and else of arrival.
        memory: Where updates and values are kept: "host", "cuda", "cuda:1", or where `initial` is.
        workers: How many live workers there may be. By default 8, and up to 256 for small values.
        finite_only: Drop a fold that holds an infinity or a NaN, and keep the value.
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
        memory: object = "auto",
        workers: int | None = None,
        finite_only: bool = False,
        timeout: Timeout = ...,
    ) -> None:
        tensors = tensors_of(_as_weights(initial), Names())
        self._start(
            Worker.create(
                name,
                tensors,
                is_sum=False,
                memory=memory,
                rank=rank,
                workers=workers,
                finite_only=finite_only,
                timeout=timeout,
            )
        )

    @classmethod
    def attach(cls, name: str, rank: int | None = None, *, timeout: Timeout = ...) -> RunningState:
        """Opens a further worker, waiting for the state to exist."""
        self = cls.__new__(cls)
        self._start(Worker.attach(name, is_sum=False, rank=rank, timeout=timeout))
        return self

    def _start(self, worker: Worker) -> None:
        self._name, self._worker = worker.name, worker
        self._names = Names(worker.tensors)
        self._others: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()
        self._thread = threading.local()  # lets go of a thread's worker when the thread ends
        self._thread.worker = worker

    def _own(self) -> Worker | None:
        """This thread's worker, if it has one."""
        return getattr(self._thread, "worker", None)

    def _any(self) -> Worker:
        return self._own() or self._worker

    def _hire(self) -> Worker:
        first = self._worker
        first.require_open()
        worker = Worker.attach(self._name, is_sum=False, rank=first.rank, timeout=first.timeout)
        worker.blanks = first.blanks
        self._thread.worker = self._others[id(worker)] = worker
        if first.closed:  # meanwhile, by another thread
            worker.close()
        return worker

    def _tensors(self, value: Any) -> _native.Tensors:
        return tensors_of(_as_weights(value), self._names)

    def update(self, value: Any, weight: float = 1) -> None:
        """Makes a copy of `value` this worker's pending update, after a fold if it has one.

        Raises:
            MismatchError: A name, shape or dtype is not the state's. Nothing has changed.
        """
        tensors, weight = self._tensors(value), positive(weight, "weight")
        (self._own() or self._hire()).contribute(tensors, weight=weight)

    def value(self, out: Any = None) -> Any:
        """The last fold, which may be one update old.

        Args:
            out: Tensors to fill and return. By default they are new, of the framework and on the
                device of this worker's last update or else of `initial`; failing both, NumPy's.
        """
        worker = self._any()
        if out is None:
            blanks = {name: worker.blanks.make(info) for name, info in worker.tensors.items()}
            out = blanks.get(_SINGLE, blanks)
        fill(_as_weights(out), self._names, worker.read)
        return out

    def value_sync(self, out: Any = None) -> Any:
        """As `value`, after a fold if this worker has an update pending."""
        if (worker := self._own()) is not None:
            worker.fold(if_pending=True)
        return self.value(out)

    def sync(self) -> bool:
        """Folds if any worker has an update pending, and says whether that made a new value."""
        return self._any().fold()[0] != 0

    def load(self, value: Any) -> None:
        """Sets the value, as from a checkpoint, and drops every pending update."""
        self._any().load(self._tensors(value))

    def flush(self) -> None:
        """Returns once this worker's last update is pending. With CPU tensors it already is."""
        self._any().flush()

    def _workers(self) -> list[Worker]:
        others = (reference() for reference in self._others.valuerefs())
        return [self._worker, *(worker for worker in others if worker is not None)]

    def _abandon(self) -> None:
        for worker in self._workers():
            worker._abandon()

    def close(self) -> None:
        """Safe twice and from any thread. Pending updates stay for the next fold."""
        with contextlib.ExitStack() as stack:
            for worker in self._workers():
                stack.callback(worker.close)
