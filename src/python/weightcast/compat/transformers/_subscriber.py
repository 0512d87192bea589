"""Fills a model of transformers from a channel that has the names of its checkpoints."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, NoReturn

from torch import nn

import weightcast
from weightcast import InvalidError, InvalidTypeError, PublisherLostError, Snapshot, VersionNumber

from . import _peft
from ._loading import Loading, some_of
from ._models import pretrained_model, require_unquantised

_log = logging.getLogger("weightcast")

_SHARED_OPTIONS = ("prefix", "device", "group", "remote", "timeout")  # with the snapshots' reader


class _Converting(nn.Module):
    """Holds a model, and has load code that fills its converted tensors from `snapshot`.

    A pull copies the other tensors and then runs that code, so it holds a version only after both.
    """

    def __init__(self, model: nn.Module, loading: Loading) -> None:
        super().__init__()
        self.model, self.loading = model, loading
        self.snapshot: Snapshot | None = None
        self.register_load_state_dict_post_hook(_Converting._convert)  # type: ignore[no-untyped-call]
        # A state hook makes a pull look for local changes in the tensors that it does not copy too.
        self.register_state_dict_pre_hook(lambda *_: None)  # type: ignore[no-untyped-call]

    def _convert(self, _keys: object) -> None:
        assert self.snapshot is not None
        self.loading.convert(self.model, self.snapshot)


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

    _converting: _Converting | None = None

    def __init__(self, name: str, model: Any, *, adapter: bool = False, **options: Any) -> None:
        if options.pop("rename", None) is not None:
            raise InvalidError("rename cannot be used, since the names are the checkpoint's")
        self._model, base = model, pretrained_model(model)
        if adapter:
            names = {key: saved for saved, key in _peft.adapter_names(model).items()}
            self._open(name, model, names, options)
            return
        require_unquantised(base)
        if _peft.has_adapters(base):
            raise InvalidError(
                "the model has adapters, which would be added to the weights that it pulls: unload "
                "them, or pass adapter=True to fill one"
            )
        if options.get("device") is None:
            options["device"] = base.device
        shared = {key: options[key] for key in _SHARED_OPTIONS if key in options}
        with contextlib.ExitStack() as stack:
            # What to fill depends on the channel's names, so another reader must open it first.
            source = stack.enter_context(weightcast.Subscriber(name, role="convert", **shared))
            loading = Loading(base, source.tensors)
            if loading.unused and not options.get("subset"):
                unused, kind = some_of(loading.unused), type(base).__name__
                _log.warning("channel %r has tensors that %s does not use: %s", name, kind, unused)
            options["subset"] = True
            if not loading.conversions:
                self._open(name, base, loading.renamed, options)
                return
            converting = _Converting(base, loading)
            names = {f"model.{key}": saved for key, saved in loading.renamed.items()}
            self._open(name, converting, names, options)
            self._converting, self._source = converting, source
            self._pull_locks: dict[int, threading.RLock] = {}  # by process, since a fork copies one
            stack.pop_all()

    def _open(self, name: str, weights: Any, names: dict[str, str], options: Any) -> None:
        self._weights = weights
        super().__init__(name, weights, rename=names.get, **options)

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
        if (converting := self._converting) is None:
            return super().pull(own, version=version, at_least=at_least, timeout=timeout)
        snapshot = self._source.snapshot(version=version, at_least=at_least, timeout=timeout)
        with snapshot, self._pull_locks.setdefault(os.getpid(), threading.RLock()):
            converting.snapshot, pinned = snapshot, VersionNumber(snapshot.version)
            pinned.run = snapshot.run
            return super().pull(own, version=pinned)

    def follow(self, *, wait: bool = False, timeout: float | None = 600) -> Iterator[int]:
        """Pulls, yields the version's number, and repeats, as `weightcast.Subscriber` does."""
        if self._converting is None:
            yield from super().follow(wait=wait, timeout=timeout)
            return
        for _ in self._source.follow(wait=wait, timeout=timeout):
            try:
                number = self.pull()
            except PublisherLostError:  # the slots went with the learner's GPU memory
                if wait or not (number := self.held.number):
                    continue
            yield number

    def read(self, *_arguments: Any, **_options: Any) -> NoReturn:
        """Refused, since the conversions were chosen for one model."""
        raise InvalidError(f"subscriber {self.name!r} fills only the model it was made with")

    def close(self) -> None:
        """Safe twice, and from any thread. The model keeps its values."""
        try:
            super().close()
        finally:
            if self._converting is not None:
                self._source.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("this Subscriber cannot be pickled, since it needs its model")
