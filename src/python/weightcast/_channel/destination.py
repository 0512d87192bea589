"""Every write of a subscriber passes through its Destination, which owns the held version.

The version is stored once, in the handle. The handle says that nothing is held from the start of a
write until its `commit`, so an exception at any point leaves a true state.

Binding the subscriber's own weights chooses how a version gets into them:

    copy  The library writes the tensors in place, and only those that changed.
    map   With copy=False, the parameters point at the channel's memory.
    load  The tensors are written and then the module's own load code runs. The next pull uses the
          same list and temporary tensors, unless the module or that code has disturbed them.

A pull that copies, or that has nothing to do, is one call into C.
"""

import contextlib
import threading
from collections.abc import Iterator

from .. import _native
from .._errors import InvalidError, InvalidTypeError, MismatchError
from .._torch.modules import LOAD_HOOKS
from .._types import is_a
from .._weights import filling
from .._weights.arguments import AUTO, HOST
from .._weights.binding import Guarded
from .._weights.flatten import Flat, Weights
from .._weights.names import Names
from .._weights.trees import Leaves
from .zero_copy import ZeroCopy, as_sources


@contextlib.contextmanager
def _pointing_to_conversion(weights: Weights, names: Names) -> Iterator[None]:
    """Adds advice to a mismatch, if the weights are a model of transformers under its own names."""
    try:
        yield
    except MismatchError as error:
        if names.rename is None and is_a(weights, "transformers.modeling_utils", "PreTrainedModel"):
            error.args = (
                f"{error}. transformers renames, fuses or ignores some tensors of a checkpoint, so "
                "if the channel has one, use weightcast.compat.transformers.Subscriber",
            )
        raise


class Destination:
    """It is made before the channel is opened, and `open` must follow.

    Attributes:
        has_weights: Whether the subscriber was opened with weights of its own.
        device: Where the subscriber's own weights were then, or AUTO if it has none.
    """

    def __init__(self, name: str, weights: Weights | None, names: Names, *, copies: bool) -> None:
        self.names, self._name, self._copies = names, name, copies
        self._lock = threading.RLock()
        self._is_writing = False  # only a signal handler finds this set, since it shares the lock
        self._own = None if weights is None else Guarded(weights)
        self._zero_copy: ZeroCopy | None = None
        self._tracked: Flat | None = None  # the tensors that the guard marks
        self._flat: Flat | None = None  # what to write; None if each version needs a new listing
        self._steady: _native.Tensors | None = None  # the same, if to copy them is all it takes
        self._loaded: Flat | None = None  # what the last pull loaded, if the next may use it again
        self.has_weights, self.device = weights is not None, AUTO
        if (own := self._own) is not None:
            # To set up the guard is slow, and `open` does so anyway. But binding is also what
            # refuses a function that gives new copies, which should not wait for the channel.
            flat = self._list(own.leaves()) if own.is_watched else self._bind(own)
            self.device = self._to_check(flat).device()

    def open(self, handle: _native.Subscriber, names: Names) -> None:
        """Takes the channel's names, and checks the weights against the channel."""
        self.names = names
        if self._own is not None:
            if not self._copies:
                self._zero_copy = ZeroCopy(names.stored, handle.transport()[1])
            self._own.guard.note_replaced()
            with _pointing_to_conversion(self._own.weights, names):
                handle.check(self._to_check(self._bind(self._own)))

    @property
    def outlives_slots(self) -> bool:
        """Whether the own weights stay good when the channel's slots go."""
        return self.has_weights and (self._copies or self.device == HOST)

    def _to_check(self, flat: Flat) -> _native.Tensors:
        return flat.tensors if self._copies else as_sources(flat.tensors)

    def pull(self, handle: _native.Subscriber, weights: Weights | None, version: int | None) -> int:
        """Brings these weights, or else the subscriber's own, to a version."""
        with self._lock:
            if weights is None and (own := self._own) is not None:
                if not own.is_watched:
                    own.look()
                if number := handle.pull(own.guard, self._steady, version):
                    return number
            if self._is_writing:
                raise InvalidError(f"subscriber {self._name!r} is in a pull on this thread already")
            try:
                self._is_writing = True
                if weights is None:
                    return self._update(handle, version)
                self._give_back()  # they may be the subscriber's own
                with _pointing_to_conversion(weights, self.names):
                    number = filling.fill(weights, self.names, lambda t: handle.write(t, version))
                handle.commit(False)
                return number
            finally:
                self._is_writing = False
                if handle.closed:
                    self.close()

    def find_held(self, handle: _native.Subscriber) -> tuple[int, int] | None:
        """The number and run of the own weights' version, if a pull would have nothing to do."""
        with self._lock:
            if (own := self._own) and not own.is_watched:
                own.look()
            number = own and handle.pull(own.guard, None, None)
            return (number, handle.held()[2]) if number else None

    def _update(self, handle: _native.Subscriber, version: int | None) -> int:
        """The pull into the subscriber's own weights that one call into C could not do."""
        if (own := self._own) is None:
            handle.require_open()
            raise InvalidError(f"subscriber {self._name!r} has no weights: pass them to pull()")
        flat = self._flat or self._take_loaded(own)
        if flat is None or own.guard.is_replaced():
            flat = None  # which frees its temporary tensors before new ones are made
            flat = self._bind(own)
            tensors = flat.tensors if flat.is_direct and self._copies else None
            if number := handle.pull(own.guard, tensors, version):
                return number
        zero_copy = self._zero_copy if flat.is_direct else None
        if not (zero_copy and (number := zero_copy.pull(handle, own.guard, flat.tensors, version))):
            self._give_back()
            number = filling.write_and_load(flat, lambda t: handle.write(t, version))
            if is_replaced := own.guard.is_replaced():  # by the load code
                self._watch(own, own.leaves(), flat)
            if own.guard.record_load() and not is_replaced and self._can_repeat(flat):
                self._loaded = flat
        handle.commit(True)
        return number

    @staticmethod
    def _can_repeat(flat: Flat) -> bool:
        return flat.is_plain and all(loader.can_repeat() for loader in flat.loaders)

    def _take_loaded(self, own: Guarded) -> Flat | None:
        """Temporary tensors have the shapes, dtypes and devices that the module's had, so they
        serve only while those are in place. A pull that fails does not put them back."""
        flat, self._loaded = self._loaded, None
        return flat if flat and own.guard.is_in_place() and self._can_repeat(flat) else None

    def _list(self, leaves: Leaves) -> Flat:
        flat = filling.flatten_destination(leaves, self.names)
        if not self._copies and len(flat.trees) < len(leaves.values):
            raise InvalidTypeError("copy=False needs a torch.nn.Module; for tensors use snapshot()")
        if not self._copies and flat.tensors.shards:
            raise InvalidError("copy=False cannot serve DTensors: their shards must be copied")
        return flat

    def _bind(self, own: Guarded) -> Flat:
        """Flattens the weights and chooses the strategy. Until the guard has taken the result, it
        goes on saying that something was replaced, so this too may fail at any point."""
        self._flat = self._steady = None
        flat = self._list(leaves := own.leaves())
        if flat.is_direct or own.guard.is_replaced():
            self._watch(own, leaves, flat)
        if flat.is_direct and flat.is_plain:
            self._flat, self._steady = flat, flat.tensors if self._copies else None
        return flat

    def _watch(self, own: Guarded, leaves: Leaves, flat: Flat) -> None:
        tracked, before = filling.flatten_own(leaves, self.names, flat), self._tracked
        if before is None or not tracked.has_tensors_of(before):
            own.guard.note_replaced()
            if not own.is_watched:
                filling.require_lasting(own.weights, self.names, tracked, before)
            self._tracked = None
            own.guard.track(tracked.tensors)
            self._tracked = tracked
        if own.guard.is_replaced():
            own.watch(tracked, LOAD_HOOKS)

    def _give_back(self) -> None:
        """Gives parameters that point into a slot private storage with the values they have."""
        if self._zero_copy is not None and self._own is not None:
            self._own.guard.note_written()
            self._zero_copy.give_back()

    def close(self) -> None:
        """Lets go of the weights, which keep their values. Within a write, its end does so."""
        with self._lock:
            if not self._is_writing:
                self._give_back()
                self._own = self._zero_copy = self._steady = None
                self._tracked = self._flat = self._loaded = None

    def after_fork(self) -> None:
        self._lock, self._is_writing = threading.RLock(), False
        if self._zero_copy is not None and self._own is not None:
            self._own.guard.note_written()  # so that the next pull takes a pin of the child's own
