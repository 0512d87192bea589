"""The learner's end of a channel."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from .. import _meta, _native
from .._errors import InvalidError, InvalidTypeError
from .._imports import importing
from .._lifetime import Attached
from .._types import Device, DTypeRules, Location
from .._waiting import EXISTENCE_TIMEOUT
from .._weights.arguments import at_least, device_number, dtype_rules
from .._weights.binding import Binding
from .._weights.flatten import Weights, describe, tensors_of
from .._weights.names import Names, Rename, unwrapped
from .._weights.spec import without_data
from .._weights.streams import Pairs, Source, Terms, are_pairs, one_by_one, send
from .._weights.trees import TensorInfo
from .remote import address_of, keeps_all
from .resume import resume as fill_from_channel
from .versions import Version, VersionNumber, number_in_run

if TYPE_CHECKING:
    from .._ranks.sharded import Shards


def _spec_of(weights: object, names: Names) -> _native.Tensors | None:
    """None unless the weights are a mapping with a `TensorInfo` among its values."""
    if not isinstance(weights, Mapping) or TensorInfo not in map(type, weights.values()):
        return None
    keys = unwrapped(tuple(weights)) if names.rename is None else names.renamed(tuple(weights))
    pairs = zip(keys, weights.values(), strict=True)
    if not (spec := {key: value for key, value in pairs if key is not None}):
        raise InvalidError("rename leaves no tensors to publish")
    return without_data(spec)


class Publisher(Attached[_native.Publisher]):
    """Creates the channel `name` for tensors like `weights`, and owns it. Publishes nothing yet.

    Args:
        name: What subscribers find the channel by.
        weights: A `torch.nn.Module`, or a mapping from names to DLPack tensors, or to a
            `TensorInfo` for each where the tensors are not at hand.
        memory: Where versions are kept: "host", "cuda", "cuda:1". By default on the weights' GPU
            if two fit in half of its free memory, and else on the host.
        dtype: Store floats in this type. A module's buffers keep their own. It may be a mapping
            from glob patterns over the channel's names to types, or to None for a tensor's own;
            the first that matches decides.
        rename: Gives the channel's name for each of the weights' own, or None to leave it out.
        slots: How many versions fit at once. By default two, and more while readers hold those.
            With 1, a publish waits for readers to leave and overwrites the only one.
        ema_decay: Publish `ema_decay * the last version + (1 - ema_decay) * weights`, kept in
            float32 at least. The first version, integers and a module's buffers are copied.
        group: The process group of a sharded learner's ranks, each of which passes
            its DTensors. Creating and publishing are then collective.
        resume: If the channel or its remote has an earlier learner's version, fill the weights
            with it.
        remote: A folder or "s3://bucket/prefix", where a thread stores the versions for other
            hosts. A publish never waits for that.
        history: With "all", the remote keeps every version that it gets.

    Attributes:
        resumed: The `Version` that `resume` filled the weights with, or None.

    Raises:
        ExistsError: A live publisher owns the name, on this host or in the remote.
    """

    resumed: Version | None = None
    _bound: Binding | None = None
    _shards: Shards | None = None
    _resumes = False  # whether a version that outlived the last owner counts as this one's own

    def __init__(
        self,
        name: str,
        weights: Weights,
        *,
        memory: Device = "auto",
        dtype: DTypeRules | None = None,
        rename: Rename | None = None,
        slots: int | None = None,
        ema_decay: float | None = None,
        group: object = None,
        resume: bool = False,
        remote: Location | None = None,
        history: Literal["all"] | None = None,
    ) -> None:
        def check() -> None:
            at_least(1, slots, "slots", 0)
            if not isinstance(ema_decay, Real | None):
                raise InvalidTypeError(f"ema_decay must be a number or None, not {ema_decay!r}")
            if ema_decay and group is not None:
                raise InvalidError("a group cannot publish with an ema_decay")
            if ema_decay and resume:
                raise InvalidError("a channel with an ema_decay has no weights to resume from")
            if resume and _spec_of(weights, Names(None, rename)):
                raise InvalidError("resume needs tensors to fill, and a TensorInfo has no data")
            device_number(memory), dtype_rules(dtype)  # only to check them
            address_of(remote), keeps_all(history, remote)

        def bind() -> tuple[_native.Tensors, bytes | None]:
            """Everything that one rank may get wrong, so that a group can raise it on all."""
            check()
            self._names = Names(None, rename)
            if spec := _spec_of(weights, self._names):
                return spec, None
            self._bound = Binding(weights, self._names)
            return self._bound.tensors, self._bound.is_buffer

        def create(tensors: _native.Tensors, *sharding: Any) -> _native.Publisher:
            where = device_number(memory, tensors.device())
            adopts = self._resumes or self.resumed is not None
            options = dtype_rules(dtype), slots or 0, ema_decay or 0, adopts
            pushing = address_of(remote), keeps_all(history, remote)
            return _native.Publisher.create(name, tensors, where, *options, *pushing, *sharding)

        if group is not None:
            with importing:
                from .._ranks.sharded import Shards
            self._shards = Shards(group)
        shards = self._shards
        with contextlib.ExitStack() as until_created:
            if resume:
                on_all_ranks = shards.agree if shards else lambda action: [action()]
                on_all_ranks(check)
                self.resumed = fill_from_channel(
                    name, weights, rename, remote, on_all_ranks, until_created
                )
            handle = shards.open(bind, create) if shards else create(bind()[0])
        self._adopt(name, handle, self._names)
        self._is_owner = True
        if self._bound is not None:
            self._bound.use(self._names)

    def _adopt(self, name: str, handle: _native.Publisher, names: Names) -> None:
        super().__init__(name, handle)
        self._is_owner = False
        self._names = names.within(describe(handle.layout()))
        # A streamed publish takes several calls, and no other thread's may come between them.
        self._lock = threading.RLock()

    @classmethod
    def attach(
        cls,
        name: str,
        weights: Weights | None = None,
        *,
        rename: Rename | None = None,
        timeout: float | None = EXISTENCE_TIMEOUT,
    ) -> Publisher:
        """Opens a further publisher on a channel, waiting for it to exist. They take turns."""
        self = cls._join(name, rename, timeout, observes=False)
        self._bound = None if weights is None else Binding(weights, self._names)
        return self

    @classmethod
    def _join(
        cls, name: str, rename: Rename | None, timeout: float | None, *, observes: bool
    ) -> Publisher:
        self, names = cls.__new__(cls), Names(None, rename)
        self._adopt(name, _native.Publisher.attach(name, timeout, observes), names)
        return self

    def publish(
        self,
        weights: Weights | Pairs | None = None,
        *,
        only: Iterable[str] | None = None,
        step: int = 0,
        meta: object = None,
        keep: bool = False,
        timeout: float | None = 60,
    ) -> VersionNumber:
        """Publishes the next version and returns its number, which remembers its run.

        Tensors on a GPU are read on the current stream, and the version appears once that is done.

        Args:
            weights: By default those that the publisher was made with, as they are now. From an
                iterator of `(name, tensor)`, each is copied before the next is asked for.
            only: The names of the tensors that changed. The others keep their values.
            step: The caller's own int64 tag, which readers get with the version.
            meta: Up to 64 KiB of JSON, such as a dict of scalars, for this version alone.
            keep: The version holds its slot, and can be read by number, until `release`.
            timeout: Seconds to wait for a slot if none can be added, another publisher or a rank.
        """
        bound, shards, handle = self._bound, self._shards, self._handle
        with self._lock:
            version = 0
            if weights is None and only is None and shards is None and bound and bound.is_steady:
                # After a training step each Python call misses the cache, which a small model
                # feels. So this one call into C asks the guard too, and gives 0 if that objects.
                tensors, text = bound.tensors, None if meta is None else _meta.encode(meta)
                version = handle.publish(tensors, None, step, keep, timeout, text, bound.guard)
            if not version:
                prepare = functools.partial(self._prepare, weights, only, step, meta, keep, timeout)
                if shards is None:
                    version = self._send(weights is None, *prepare())
                else:
                    version = shards.publish(handle, prepare, timeout)
            return number_in_run(version, handle.run())

    def _send(self, is_own: bool, source: Source, terms: Terms) -> int:
        """Only the owner sends subsets. For others, a new owner may tie any tensors at any time."""
        if is_own and terms.only and self._is_owner and (bound := self._bound):
            return bound.send_some(self._handle, terms.only, terms)
        return send(self._handle, source, terms)

    def _prepare(
        self,
        weights: Any,
        only: Iterable[str] | None,
        step: int,
        meta: object,
        keep: bool,
        timeout: float | None,
    ) -> tuple[Source, Terms]:
        names = None if only is None else self._match(only)
        return self._source(weights), Terms(names, step, keep, timeout, _meta.encode(meta))

    def _source(self, weights: Any) -> Source:
        if weights is not None:
            return (one_by_one if are_pairs(weights) else tensors_of)(weights, self._names)
        if (bound := self._bound) is None:
            self._require_open()
            raise InvalidError(f"publisher {self._name!r} has no weights: pass them to publish()")
        return bound.current()

    def _match(self, only: Iterable[str]) -> tuple[str, ...]:
        if isinstance(only, (str, bytes)) or not isinstance(only, Iterable):
            raise InvalidTypeError(f"only must be a list of tensor names, not {only!r}")
        if not (keys := tuple(only)):
            raise InvalidError("only names no tensor, as a used-up generator would; None means all")
        return self._names.select(keys)

    def release(self, version: int, timeout: float | None = 60) -> None:
        """Lets a kept version go. Readers that have pinned it keep it until they are done.

        Raises:
            NotFoundError: It is not kept.
        """
        with self._lock:
            self._handle.release(version, timeout)

    @property
    def kept(self) -> list[int]:
        """The visible versions that any publisher has kept, in rising order."""
        return self._handle.kept()

    def flush(self, timeout: float | None = None) -> None:
        """Returns once everything published is visible. With tensors on the CPU it already is."""
        self._handle.flush(timeout)

    def wait_for_readers(
        self, count: int, timeout: float | None = 60, *, role: str = "actor"
    ) -> None:
        """Waits until `count` subscribers of that role use the newest version.

        It counts those on this host, and those on hosts that report to the channel's remote.
        """
        if self._shards is None:
            self._handle.wait_for_readers(count, role, timeout)
        else:
            self._shards.wait_for_readers(self._handle, count, role, timeout)

    @property
    def version(self) -> VersionNumber:
        """The newest visible version, by any publisher; 0 if there is none."""
        return number_in_run(self._handle.version(), self._handle.run())

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """The channel's tensors as they are stored."""
        return describe(self._handle.layout())

    def close(self) -> None:
        """Waits for publishes in flight and lets go. Safe twice, and from any thread.

        With a remote it also waits until the last version is stored, and raises if that fails.
        Ctrl-C ends that wait.
        """
        try:
            super().close()
        finally:
            self._bound = None
            if self._shards is not None:
                self._shards.close()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._lock = threading.RLock()
        self._shards, self._is_owner = None, False  # a child is neither a rank nor the owner

    def _attach(self) -> _native.Publisher:
        """A copy may never publish, so until it does, it is no part of the learner."""
        return _native.Publisher.attach(self._name, EXISTENCE_TIMEOUT, True)

    def _unpickler(self) -> Callable[..., object]:
        join, rename = type(self)._join, self._names.rename
        return functools.partial(join, rename=rename, timeout=EXISTENCE_TIMEOUT, observes=True)
