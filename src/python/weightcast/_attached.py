"""The life of an object that holds a library handle: closing, and attaching anew after a fork."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any, Generic, TypeVar

from . import _native

H = TypeVar("H", bound=_native.Handle)
Self = TypeVar("Self", bound="Attached[Any]")

_everyone: weakref.WeakSet[Attached[Any]] = weakref.WeakSet()


class Attached(Generic[H]):
    """A subclass reaches the library through `_handle`, and defines `_attach` and `__reduce__`."""

    def __init__(self, name: str, handle: H) -> None:
        self._name = name
        self._opened = handle
        self._is_inherited = False
        _everyone.add(self)

    def _attach(self) -> H:
        """Opens a new handle on the object, never as its owner."""
        raise NotImplementedError

    def _after_fork(self) -> None:
        """Runs in the child, whose only thread this is."""
        self._is_inherited = not self._opened.closed

    @property
    def _handle(self) -> H:
        if self._is_inherited:
            handle = self._attach()
            if self._is_inherited:  # unless another thread has attached or closed meanwhile
                self._is_inherited, self._opened = False, handle
        return self._opened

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
        self._is_inherited = False
        self._opened.close()

    def _abandon(self) -> None:
        """Goes before `close` when an exception ends the job, so that readers take it for lost."""
        self._opened.abandon()

    def _require_open(self) -> None:
        self._opened.require_open()

    def __enter__(self: Self) -> Self:
        self._require_open()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self):
            if error is not None:
                self._abandon()

    def __repr__(self) -> str:
        return (
            f"<{'closed ' if self.closed else ''}weightcast.{type(self).__name__} {self._name!r}>"
        )


def _after_fork() -> None:
    for attached in list(_everyone):
        attached._after_fork()


os.register_at_fork(before=_native.expect_fork, after_in_child=_after_fork)
