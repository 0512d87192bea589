"""One version of a channel, read where it lies."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _meta, _native
from .._errors import ClosedError, MissingKeyError, nearest
from .._lifetime import Closable


class Snapshot(Closable, Mapping[str, _native.View]):
    """Maps names to read-only views, for `torch.from_dlpack` and its like.

    Its slot is kept from the publisher until it is closed and every tensor made from it is gone.
    A write through such a tensor crashes the process on the host, and goes undetected on a GPU.

    Attributes:
        version: The version's number.
        step: The tag that it was published with.
        run: The id of the run that it belongs to, as in `Status`.
    """

    _instead_of_pickling = "send its subscriber instead"

    _pin: _native.Pin | None

    def __init__(self, handle: _native.Subscriber, version: int | None) -> None:
        self._pin, (self.version, self.step, self.run, self._meta) = handle.pin(version)
        self._handle: _native.Subscriber | None = handle  # only until it is marked as used

    def mark_used(self) -> None:
        """Makes the learner count this reader, for a snapshot that was taken with `used=False`."""
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.mark_used(self.version, self.run)

    @functools.cached_property
    def meta(self) -> Any:
        """What it was published with, or None."""
        return _meta.decode(self._meta)

    def _open_pin(self) -> _native.Pin:
        if (pin := self._pin) is None:
            raise ClosedError(f"the snapshot of version {self.version} is closed")
        return pin

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._open_pin().names()

    def __getitem__(self, name: str) -> _native.View:
        if (view := self._open_pin().view(name)) is None:
            raise MissingKeyError(f"the snapshot has no tensor {name!r}{nearest(name, self)}")
        return view

    def __contains__(self, name: object) -> bool:
        """Unlike the inherited one, and like `get`, it spends no time on an error's message."""
        return self._open_pin().view(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        """The view of that name, or the default."""
        return self._open_pin().view(name) or default

    def __iter__(self) -> Iterator[str]:
        self._open_pin()
        return iter(self._names)

    def __len__(self) -> int:
        self._open_pin()
        return len(self._names)

    def close(self) -> None:
        """Safe twice. Views already taken stay valid."""
        self._pin = None

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._pin is None

    def _detail(self) -> str:
        return f"of version {self.version}"
