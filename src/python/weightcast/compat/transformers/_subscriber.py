"""Fills a model of transformers from a channel that has the names of its checkpoints.

Tensors that are only renamed are copied as by any subscriber. The others are converted from a
snapshot, by load code that the pull runs after that copy. So the plain subscriber still decides
when there is something to do, and holds a version only once the model has all of it.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, NoReturn

from torch import nn

import weightcast
from weightcast import InvalidError, InvalidTypeError, PublisherLostError, Snapshot, VersionNumber

from . import _peft
from ._loading import Loading, some_of
from ._models import pretrained_model, require_convertible, require_unflattened

_log = logging.getLogger("weightcast")

_LOCATING_OPTIONS = ("prefix", "device", "group", "remote", "timeout")

_snapshot: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


class _NoSnapshot(Exception):
    """A pull has something to write, and must begin again with a snapshot."""


class _Converting(nn.Module):
    """Holds a model, and fills its converted tensors whenever it is loaded."""

    def __init__(self, model: nn.Module, loading: Loading) -> None:
        super().__init__()
        self.model, self.loading, self.is_subscribed = model, loading, False

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """A pull calls this before it writes anything."""
        if self.is_subscribed and _snapshot.get() is None:
            raise _NoSnapshot
        return super().state_dict(*arguments, **options)

    def convert(self, _keys: object) -> None:
        snapshot = _snapshot.get()
        assert snapshot is not None
        self.loading.convert(self.model, snapshot)


class Subscriber(weightcast.Subscriber):
    """A `weightcast.Subscriber` that fills a model in place, as `from_pretrained` would.

    Args:
        model: A model of transformers. With `adapter`, one that has an active LoRA adapter.
        adapter: Fill only that adapter, from a channel that has nothing else.
        options: Those of `weightcast.Subscriber`, apart from `rename`. Tensors that the model has
            no place for are passed over, with a warning unless `subset` is true.

    Raises:
        MismatchError: The channel lacks some of the model's tensors, or has them in other shapes.
    """

    def __init__(self, name: str, model: Any, *, adapter: bool = False, **options: Any) -> None:
        if options.pop("rename", None) is not None:
            raise InvalidError("rename cannot be used, since the names are the checkpoint's")
        require_unflattened(model)
        self._model, base = model, pretrained_model(model)
        self._adapter = _peft.Receiving(model) if adapter else None
        if adapter:
            self._weights, saved = _peft.adapter_weights(model)
            super().__init__(name, self._weights, rename=saved.get, **options)
            return
        require_convertible(base)
        if _peft.has_adapters(model):
            raise InvalidError(
                "the model has adapters, which would be added to the weights that it pulls: unload "
                "them, or pass adapter=True to fill one"
            )
        locating = {key: options[key] for key in _LOCATING_OPTIONS if key in options}
        locating["device"] = locating.get("device") or base.device
        # What to fill depends on the channel's names, so another reader must open it first.
        with weightcast.Subscriber(name, role="names", **locating) as first:
            loading = Loading(model, first.tensors)
            if loading.unused and not options.get("subset"):
                unused, kind = some_of(loading.unused), type(base).__name__
                _log.warning("channel %r has tensors that %s does not use: %s", name, kind, unused)
            options["subset"] = True
            if not loading.conversions:
                self._open(name, model, loading.names, options)
                return
            converting: Any = _Converting(model, loading)
            converting.register_load_state_dict_post_hook(_Converting.convert)
            names = {f"model.{key}": source for key, source in loading.names.items()}
            self._open(name, converting, names, options)
            converting.is_subscribed = True

    def _open(self, name: str, weights: Any, names: dict[str, str | None], options: Any) -> None:
        """A key that is new since now keeps its name, so that the pull refuses it."""
        self._weights = weights
        super().__init__(name, weights, rename=lambda key: names.get(key, key), **options)

    def _before_pull(self) -> None:
        if self._adapter:
            self._adapter.require_unmerged()

    def _after_pull(self) -> None:
        if self._adapter:
            self._adapter.require_settings(self.held.meta)

    def pull(
        self,
        weights: Any = None,
        *,
        version: int | None = None,
        at_least: int | None = None,
        timeout: float | EllipsisType | None = ...,
    ) -> int:
        """Brings the model to a version. The arguments are those of `weightcast.Subscriber`.

        Args:
            weights: None, or the subscriber's own model, which then gets a full copy.
        """
        if weights is not None and weights is not self._model:
            raise InvalidError(f"subscriber {self.name!r} fills only the model it was made with")
        own = None if weights is None else self._weights
        self._before_pull()
        with contextlib.suppress(_NoSnapshot):
            number = super().pull(own, version=version, at_least=at_least, timeout=timeout)
            self._after_pull()
            return number
        return self._pull_snapshot(own, version=version, at_least=at_least, timeout=timeout)

    def _pull_snapshot(self, own: Any, **options: Any) -> int:
        with self.snapshot(used=False, **options) as snapshot:
            pinned, token = VersionNumber(snapshot.version), _snapshot.set(snapshot)
            pinned.run = snapshot.run
            try:
                return super().pull(own, version=pinned)
            finally:
                _snapshot.reset(token)

    def follow(self, *, wait: bool = False, timeout: float | None = 600) -> Iterator[int]:
        """Pulls, yields the version's number, and repeats, as `weightcast.Subscriber` does."""
        yielded = None
        self._before_pull()
        for number in self._follow_with_repeats(wait, timeout):
            if not wait or (number, self.held.run) != yielded:
                yielded = number, self.held.run
                self._after_pull()
                yield number
                self._before_pull()

    def _follow_with_repeats(self, wait: bool, timeout: float | None) -> Iterator[int]:
        """The plain loop, begun again after each pull that needed a snapshot."""
        while True:
            with contextlib.suppress(_NoSnapshot):
                yield from super().follow(wait=wait, timeout=timeout)
                return
            with contextlib.suppress(PublisherLostError):  # the plain loop waits for a successor
                yield self._pull_snapshot(None)

    def read(self, *_arguments: Any, **_options: Any) -> NoReturn:
        """Refused, since the conversions were chosen for one model."""
        raise InvalidError(f"subscriber {self.name!r} fills only the model it was made with")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("this Subscriber cannot be pickled, since it needs its model")
