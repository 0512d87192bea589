"""Keeps a subscriber's own weights at a version, whatever else writes or replaces them."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from .. import _native
from .._torch.tensors import is_torch_tensor
from .._weights.flatten import WritableBinding, fill
from .._weights.names import Names
from .zero_copy import ZeroCopy

# A version's number, step and channel id, and the library's digest of the tensors that it filled.
NOTHING = (0, 0, 0, 0)


class _Record:
    """What PyTorch had recorded of some tensors at the end of a pull.

    `half().float()` leaves the counters alone and may well get the old addresses back. But it
    frees the old storages, which weak references report without keeping the memory.
    """

    def __init__(self, own: tuple[Any, ...]) -> None:
        tensors = tuple(filter(is_torch_tensor, own))
        self.own = own
        self.ledger = _native.Ledger(tensors)
        self.freed: list[object] = []
        self.is_settled = False  # the ledger knows what a pull adds to each counter
        self._storages, report = [], self.freed.append
        for tensor in tensors:
            try:
                if not _native.is_pinned(tensor.data_ptr()):  # no allocator hands out a slot
                    self._storages.append(weakref.ref(tensor.untyped_storage(), report))
            except RuntimeError:  # it has none
                continue

    def advance(self) -> None:
        self.ledger.advance()
        self.is_settled = True


class Destination:
    """Copies what the channel changed; or everything, if the weights themselves have changed.

    One write condemns them all, since it may stand for others that PyTorch does not record: a
    BatchNorm that trains counts its batches on record, and updates its statistics off it.

    A pull that brings every tensor anyway does not read the counters, which would double its cost
    for small ones. They only rise, so the next pull that does read them still finds the write.
    """

    def __init__(self, bound: WritableBinding, names: Names, zero_copy: ZeroCopy | None) -> None:
        self._bound, self._names, self._zero_copy = bound, names, zero_copy
        self._held = NOTHING
        self._native_held: tuple[int, int, int, str | None] = (0, 0, 0, None)  # its `handle.held`
        self._failed_pulls = 0  # the handle's count before the last pull
        self._record: _Record | None = None
        self._filled: _native.Tensors | None = None  # by the last pull, if that copied directly
        self._lock = threading.RLock()

    def _valid_record(self) -> _Record | None:
        """The record, unless a storage has gone or the binding has seen a tensor replaced."""
        record = self._record
        return (
            record if record and self._bound.last_own is record.own and not record.freed else None
        )

    def _is_intact(self) -> bool:
        self._bound.own()
        return (record := self._valid_record()) is not None and record.ledger.holds()

    def pull(self, handle: _native.Subscriber, version: int | None) -> int:
        held = self._held
        if version is None and handle.is_current(held) and self._is_intact():
            return held[0]
        with self._lock:
            failed_pulls = handle.failed_pulls
            number = self._update(handle, version)
            self._failed_pulls = failed_pulls
            if self._held[:3] == self._native_held[:3]:
                handle.held = self._native_held  # other weights may have got another version since
            else:
                self._native_held = handle.held
            return number

    def _update(self, handle: _native.Subscriber, version: int | None) -> int:
        if version is None and self._filled is None and self._is_still_newest(handle):
            return self._held[0]
        bound, tensors = self._bound, self._bound.current()
        if bound.is_direct and self._zero_copy is None:
            return self._copy(handle, tensors, version)
        if self._switch(handle, tensors, version):
            return self._held[0]
        self._record = self._filled = None
        zero_copy = self._zero_copy if bound.is_direct else None
        if zero_copy and (pinned := zero_copy.pull(handle, tensors, version)):
            held = (*pinned, 0)
        else:
            self.give_back()
            held = fill(bound.weights, self._names, lambda t: handle.pull(t, NOTHING, version))
        self._held, self._record = held, _Record(bound.own())
        return held[0]

    def is_up_to_date(self, handle: _native.Subscriber) -> bool:
        """Whether a pull would have nothing to do."""
        with self._lock:
            return handle.held[:3] == self.held and self._is_still_newest(handle)

    @property
    def held(self) -> tuple[int, int, int]:
        return self._held[:3]

    def _is_still_newest(self, handle: _native.Subscriber) -> bool:
        """The version may have gone with its learner's GPU memory, so that no pull could get it."""
        if self._record is None or handle.newest() not in (self._held[:3], NOTHING[:3]):
            return False
        if handle.failed_pulls != self._failed_pulls:
            return False
        if not self._is_intact():
            self._record = None  # a switch would keep it, and with it the trace of that write
            return False
        record, self._record = self._record, None
        handle.flush()  # raises if the copy that brought it has failed since
        self._record = record
        return True

    def _copy(
        self, handle: _native.Subscriber, tensors: _native.Tensors, version: int | None
    ) -> int:
        record, since = self._valid_record() if tensors is self._filled else None, NOTHING
        if record and not (
            record.is_settled and version is None and handle.all_changed(self._held)
        ):
            is_unwritten = record.ledger.holds_counters()
            record, since = (record, self._held) if is_unwritten else (None, NOTHING)
        held = handle.pull(tensors, since, version)
        if record and held[3] == self._held[3]:  # the tensors lie where they did
            record.advance()
        else:
            self._record, self._filled = _Record(self._bound.own()), tensors
        self._held = held
        return held[0]

    def _switch(
        self, handle: _native.Subscriber, tensors: _native.Tensors, version: int | None
    ) -> bool:
        """Puts another slot behind the window, if the parameters still point there."""
        record = self._valid_record()
        if not (self._zero_copy and record and (record.is_settled or record.ledger.holds())):
            return False
        self._record = None
        if shown := self._zero_copy.switch(handle, tensors, record.ledger, version):
            record.advance()
            self._held, self._record = (*shown, 0), record
        return shown is not None

    def give_back(self) -> None:
        """Gives parameters that point into a slot private storage with the values they have."""
        if self._zero_copy is not None:
            with self._lock:
                self._record = None
                self._zero_copy.give_back()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._zero_copy is not None:
            self._record = None  # so that the next pull takes a pin of the child's own
