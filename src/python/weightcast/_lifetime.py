"""The life of weightcast's objects: closing, `with` blocks, pickling, and use after a fork."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from . import _native
from ._errors import ClosedError, InvalidTypeError
from ._waiting import EXISTENCE_TIMEOUT

H = TypeVar("H", bound=_native.Handle)
Self = TypeVar("Self", bound="Closable")


class Closable:
    """An object that holds something until it is closed, or until its `with` block ends.

    A subclass defines `closed`, `close` and `_detail`.
    """

    __slots__ = ()

    _instead_of_pickling = "it belongs to this process"

    @property
    def closed(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _detail(self) -> str:
        """What tells it from others of its class. Messages put it after the name of the class."""
        raise NotImplementedError

    def _abandon(self, error: BaseException) -> None:
        """Runs before `close` when an exception ends the `with` block."""

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"{type(self).__name__} {self._detail()} is closed")

    def __enter__(self: Self) -> Self:
        self._require_open()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                self._abandon(error)
        finally:
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self).__name__
        raise InvalidTypeError(f"a {kind} cannot be pickled: {self._instead_of_pickling}")

    def __repr__(self) -> str:
        state = "closed " if self.closed else ""
        return f"<{state}weightcast.{type(self).__name__} {self._detail()}>"


class _AttachOnFirstUse:
    """Stands behind each object's own `_handle`, so it is reached only after a fork removed that.

    Unlike a property, it costs no call in all the other lookups.
    """

    def __get__(self, instance: Attached[Any] | None, _type: object) -> Any:
        if instance is None:
            return self
        inherited = instance._opened
        handle = inherited if inherited.closed else instance._attach()
        if instance._opened is inherited:  # unless another thread has attached meanwhile
            instance._handle = instance._opened = inherited if inherited.closed else handle
        return instance._opened


class Attached(Closable, Generic[H]):
    """An object that other processes find by name, and that reaches the library through `_handle`.

    A handle serves one process. A forked or unpickled copy of the object therefore opens its own,
    and is never the owner. By default it does so by the `attach` of the handle's type and of the
    object's class; a subclass whose `attach` needs more overrides `_attach` and `_unpickler`.
    """

    _handle: H = cast(Any, _AttachOnFirstUse())

    def __init__(self, name: str, handle: H) -> None:
        self._name = name
        self._handle = self._opened = handle  # `_opened` is for what must not attach after a fork
        _instances.add(self)

    @property
    def name(self) -> str:
        """The name that other processes find it by."""
        return self._name

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._opened.closed

    def close(self) -> None:
        """Safe twice and from any thread. Calls that wait, and later ones, raise `ClosedError`."""
        self._opened.close()

    def _detail(self) -> str:
        return repr(self._name)

    def _abandon(self, error: BaseException) -> None:
        """Makes the other processes take this one for lost, unless it exits with a status of 0."""
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self._opened.abandon()

    def _require_open(self) -> None:
        self._opened.require_open()

    def _after_fork(self) -> None:
        """Runs in the child, on its only thread."""
        vars(self).pop("_handle", None)

    def _attach(self) -> H:
        """Opens the handle of a forked child."""
        handle: H = cast(Any, self._opened).attach(self._name, EXISTENCE_TIMEOUT)
        return handle

    def _unpickler(self) -> Callable[..., object]:
        """A function that can be pickled, and that opens a copy of this object from its name."""
        attach: Callable[..., object] = cast(Any, type(self)).attach
        return attach

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        return self._unpickler(), (self._name,)


_instances: weakref.WeakSet[Attached[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    for instance in list(_instances):
        instance._after_fork()


os.register_at_fork(after_in_child=_after_fork)
