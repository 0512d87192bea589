"""What `RunningState` and `ParamServer` share: a reducer's handle, and its arguments."""

from __future__ import annotations

import contextlib
from numbers import Integral, Real
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

from .. import _native
from .._attached import Attached
from .._errors import InvalidError, InvalidTypeError, RefusedError
from .._frameworks import device_number
from .._waiting import EXISTENCE_TIMEOUT
from .._weights.blanks import NUMPY, Blanks
from .._weights.flatten import describe

Self = TypeVar("Self", bound="Reducing")

Timeout: TypeAlias = float | EllipsisType | None
"""Seconds for every wait. `...` means ten minutes for the object to exist, and one for a call."""

_NO_RANK = -1


def to_exist(timeout: Timeout) -> float | None:
    return EXISTENCE_TIMEOUT if timeout is ... else timeout


def positive(value: object, what: str) -> float:
    if not isinstance(value, Real):
        raise InvalidTypeError(f"{what} must be a number, not {value!r}")
    if not float(value) > 0:
        raise InvalidError(f"{what} must be above 0, not {value!r}")
    return float(value)


def _at_least(least: int, value: object, what: str, absent: int) -> int:
    if value is None:
        return absent
    if not (isinstance(value, Integral) and int(value) >= least):
        raise InvalidError(f"{what} must be an integer of at least {least}, or None, not {value!r}")
    return int(value)


class Worker(Attached[_native.Reducer]):
    """One handle on a reducer. `blanks` follows the tensors that its user last gave it."""

    def __init__(
        self, name: str, handle: _native.Reducer, rank: int | None, timeout: Timeout
    ) -> None:
        super().__init__(name, handle)
        self.rank = rank
        self.given_timeout: Timeout = timeout
        self.timeout = 60 if timeout is ... else timeout
        self.blanks = NUMPY
        self.is_sum, layout = handle.describe()
        self.tensors = describe(layout)

    @classmethod
    def create(
        cls,
        name: str,
        tensors: _native.Tensors,
        *,
        is_sum: bool,
        memory: object,
        rank: int | None,
        workers: int | None,
        finite_only: bool,
        timeout: Timeout,
    ) -> Worker:
        handle = _native.Reducer.create(
            name,
            tensors,
            is_sum,
            device_number(memory, near=tensors.device()),
            _at_least(0, rank, "rank", _NO_RANK),
            _at_least(1, workers, "workers", 0),
            finite_only,
        )
        self = cls(name, handle, rank, timeout)
        self.blanks = Blanks.like(tensors.values[0])
        return self

    @classmethod
    def attach(cls, name: str, *, is_sum: bool, rank: int | None, timeout: Timeout) -> Worker:
        self = cls(name, _open(name, rank, timeout), rank, timeout)
        if self.is_sum != is_sum:
            self.close()
            raise RefusedError(f"{name!r} is a reducer of {'sums' if self.is_sum else 'means'}")
        return self

    def contribute(
        self, tensors: _native.Tensors, *, weight: float = 1, replace: bool = False
    ) -> None:
        self._handle.contribute(tensors, weight, replace, self.timeout)
        self.blanks = Blanks.like(tensors.values[0])

    def fold(
        self,
        into: _native.Tensors | None = None,
        *,
        if_pending: bool = False,
        peek: bool = False,
        max_norm: float = 0,
    ) -> tuple[int, float, bytes]:
        """The version that it made or 0, its norm, and which tensors were contributed."""
        into = _native.Tensors((), (), None, True) if into is None else into
        return self._handle.fold(into, if_pending, peek, max_norm, self.timeout)

    def load(self, tensors: _native.Tensors) -> None:
        self._handle.load(tensors, self.timeout)

    def read(self, tensors: _native.Tensors) -> None:
        self._handle.read(tensors, self.timeout)

    def pending(self) -> bytes:
        return self._handle.pending(self.timeout)

    def flush(self) -> None:
        self._handle.flush(self.timeout)

    def require_open(self) -> None:
        self._require_open()

    def _attach(self) -> _native.Reducer:
        return _open(self._name, self.rank, self.given_timeout)


def _open(name: str, rank: int | None, timeout: Timeout) -> _native.Reducer:
    return _native.Reducer.attach(name, _at_least(0, rank, "rank", _NO_RANK), to_exist(timeout))


class Reducing:
    """An object built on a `Worker`. A subclass has an `attach(name, rank, *, timeout)`."""

    _name: str
    _worker: Worker

    @property
    def name(self) -> str:
        """The name that other processes find it by."""
        return self._name

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._worker.closed

    def close(self) -> None:
        """Safe twice and from any thread. What it has pending stays for the next fold."""
        self._worker.close()

    def __enter__(self: Self) -> Self:
        self._worker.require_open()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self):
            if error is not None:
                self._abandon()

    def _abandon(self) -> None:
        self._worker._abandon()

    def __repr__(self) -> str:
        return (
            f"<{'closed ' if self.closed else ''}weightcast.{type(self).__name__} {self._name!r}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        worker = self._worker
        worker.require_open()
        return _revive, (type(self), self._name, worker.rank, worker.given_timeout, worker.blanks)


def _revive(kind: Any, name: str, rank: int | None, timeout: Timeout, blanks: Blanks) -> Any:
    self = kind.attach(name, rank, timeout=timeout)
    self._worker.blanks = blanks
    return self
