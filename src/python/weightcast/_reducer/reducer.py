"""Being one worker of a reducer, and what else its classes share."""

import functools
from collections.abc import Callable
from numbers import Real
from types import EllipsisType
from typing import Any, TypeAlias

from .. import _native
from .._errors import InvalidError, InvalidTypeError, RefusedError
from .._lifetime import Attached
from .._types import Device
from .._waiting import EXISTENCE_TIMEOUT, warn
from .._weights.arguments import at_least, device_number
from .._weights.blanks import NUMPY, Blanks
from .._weights.flatten import describe

Timeout: TypeAlias = float | EllipsisType | None
"""Seconds for every wait. `...` means ten minutes for the object to exist, and one for a call."""

_NO_RANK = -1


def existence_timeout(timeout: Timeout) -> float | None:
    return EXISTENCE_TIMEOUT if timeout is ... else timeout


def call_timeout(timeout: Timeout) -> float | None:
    return 60 if timeout is ... else timeout


def log_resumed(owner: Attached[Any]) -> None:
    warn(
        f"{type(owner).__name__} {owner.name!r} continues with the state that other processes have "
        "kept from its last owner; pass resume=False to start afresh"
    )


def positive(value: object, what: str) -> float:
    if not isinstance(value, Real):
        raise InvalidTypeError(f"{what} must be a number, not {value!r}")
    if not float(value) > 0:
        raise InvalidError(f"{what} must be above 0, not {value!r}")
    return float(value)


class Worker(Attached[_native.Reducer]):
    """One handle on a reducer. It attaches to one that exists, or with `tensors` creates it."""

    _is_sum = False  # or else it takes means
    _suffix = ""  # what the reducer's name has beyond the object's

    resumed = False
    """Whether this object, as the owner, kept the state that its predecessor left."""

    def __init__(
        self,
        name: str,
        rank: int | None,
        timeout: Timeout,
        tensors: _native.Tensors | None = None,
        memory: Device = "auto",
        workers: int | None = None,
        finite_only: bool = False,
        resume: bool = True,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a name must be a str, not {type(name)!r}")
        self._name, self._rank, self._given_timeout = name, rank, timeout
        self._timeout = call_timeout(timeout)
        if tensors is None:
            handle = self._attach()
        else:
            handle, self.resumed = _native.Reducer.create(
                name + self._suffix,
                tensors,
                self._is_sum,
                device_number(memory, near=tensors.device()),
                at_least(0, rank, "rank", _NO_RANK),
                at_least(1, workers, "workers", 0),
                finite_only,
                resume,
            )
        super().__init__(name, handle)
        is_sum, layout = handle.describe()
        if is_sum != self._is_sum:
            handle.close()
            kind = "sums" if is_sum else "means"
            raise RefusedError(f"{name + self._suffix!r} is a reducer of {kind}")
        self._layout = describe(layout)
        # Results are tensors of the framework, and on the device, that the caller last gave.
        self._blanks = NUMPY if tensors is None else Blanks.like(tensors.values[0])

    def _contribute(self, tensors: _native.Tensors, weight: float, replace: bool) -> None:
        self._handle.contribute(tensors, weight, replace, self._timeout)
        self._blanks = Blanks.like(tensors.values[0])

    def _fold(
        self,
        into: _native.Tensors | None = None,
        *,
        if_pending: bool = False,
        peek: bool = False,
        strict: bool = False,
        max_norm: float = 0,
    ) -> tuple[int, float, bytes]:
        """The version that it made or 0, its norm, and which tensors were contributed."""
        into = _native.Tensors((), (), None, True) if into is None else into
        return self._handle.fold(into, if_pending, peek, strict, max_norm, self._timeout)

    def _attach(self) -> _native.Reducer:
        rank = at_least(0, self._rank, "rank", _NO_RANK)
        timeout = existence_timeout(self._given_timeout)
        return _native.Reducer.attach(self._name + self._suffix, rank, timeout)

    def _unpickler(self) -> Callable[..., object]:
        return functools.partial(super()._unpickler(), rank=self._rank, timeout=self._given_timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_blanks": self._blanks}
