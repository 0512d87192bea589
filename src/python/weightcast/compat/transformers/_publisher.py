"""Publishes a model of transformers or PEFT as its checkpoint, with its configuration."""

from __future__ import annotations

import copy
import functools
import glob
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

import weightcast
from weightcast import InvalidError, InvalidTypeError, MismatchError, VersionNumber
from weightcast._meta import Constant
from weightcast._torch import modules

from . import _peft
from ._checkpoint import Checkpoint, require_ties
from ._models import identity, pretrained_model, require_convertible, require_unflattened
from ._peft import Merged
from ._slices import sharded_like

_log = logging.getLogger("weightcast")

_MAX_CONFIG_BYTES = 60 << 10  # which leaves 4 KiB of a version's meta to the caller


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of one element that has the shape, dtype, device and sharding of this one."""
    if not isinstance(tensor, DTensor):
        return tensor.new_empty(()).expand(tensor.shape)
    mesh = tensor.device_mesh
    element = torch.empty((), dtype=tensor.dtype, device=mesh.device_type)
    shard = element.expand(tensor.to_local().shape)
    return sharded_like(shard, mesh, tensor.placements, tensor.shape)


def _raising(error: Exception) -> Iterator[str]:
    """An iterator that raises the error when it is first read."""
    yield from ()
    raise error


def _fits(files: dict[str, Any]) -> bool:
    text = json.dumps(files, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode()) <= _MAX_CONFIG_BYTES


def _leading(weights: Merged, checkpoint: Checkpoint) -> str:
    """The tensor whose dtype stands for the model's: that of its first floating-point parameter."""
    key = next(key for key, p in weights.model.named_parameters() if p.is_floating_point())
    key = checkpoint.ties.get(key, key)
    return next(name for name, keys in checkpoint.sources().items() if key in keys)


def _config_files(weights: Merged, *, has_ties: bool) -> dict[str, Any]:
    """The JSON files that `save_pretrained` writes, by name."""
    model = weights.model
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    # An adapter may have changed one of two tied weights. One setting covers all of a model's ties,
    # so it stays while any is left. transformers then sees that those two differ.
    for tie in () if has_ties else model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if len({weights.identity(key) for key in tie if key in weights.unmerged}) > 1:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    files = {"config.json": json.loads(config.to_json_string())}
    files["config.json"].pop("transformers_weights", None)  # it names the file that was loaded
    if model.can_generate():
        generation = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        files["generation_config.json"] = json.loads(generation)
    if not _fits(files):  # a classifier with a thousand labels, which id2label lists too
        files["config.json"].pop("label2id", None)
    if not _fits(files):
        _log.warning("the configuration of %s is too large to be published", type(model).__name__)
        return {}
    return files


class Publisher(weightcast.Publisher):
    """A `weightcast.Publisher` whose tensors have the names and bits of `save_pretrained`.

    A PEFT model's active adapters are merged on the way, and the model itself is not changed. Each
    version's `meta` has the configuration, as it was when the publisher was made.

    Args:
        model: A model of transformers, or a `PeftModel` around one.
        adapter: Publish only the LoRA adapter that is active now, as PEFT saves it.
        options: Those of `weightcast.Publisher`, apart from `rename`.
    """

    def __init__(self, name: str, model: Any, *, adapter: bool = False, **options: Any) -> None:
        if options.pop("rename", None) is not None:
            raise InvalidError("rename cannot be used, since the names are the checkpoint's")
        if not isinstance(adapter, bool):
            raise InvalidTypeError(f"adapter must be True or False, not {adapter!r}")
        require_unflattened(model)
        self._model, self._base, self._is_adapter = model, pretrained_model(model), adapter
        self._checkpoint: Checkpoint | None = None  # None if the tensors are only renamed
        self._ties: dict[str, str] = {}
        if options.get("group") is None and any(isinstance(p, DTensor) for p in model.parameters()):
            raise InvalidError("the model is sharded, so all its ranks must publish it with group=")
        if adapter:
            self._files = {"adapter_config.json": _peft.adapter_config(model)}
            own, names = _peft.adapter_weights(model)
            _peft.require_frozen_base(model, names)
            super().__init__(name, own, rename=names.get, **options)
            return
        require_convertible(self._base)
        _peft.require_mergeable(model)
        weights = Merged(model)
        checkpoint = Checkpoint(weights)
        self._ties = checkpoint.ties
        self._files = _config_files(weights, has_ties=bool(self._ties))
        if checkpoint.conversions or _peft.has_adapters(model):
            self._create_converted(name, weights, checkpoint, options)
        else:
            # A key that is new since now keeps its name, so that the publish refuses it.
            saved = dict.fromkeys(weights.unmerged) | {k: n for n, k in checkpoint.renamed.items()}
            super().__init__(name, model, rename=lambda key: saved.get(key, key), **options)
        if self._files:
            self._files["config.json"]["dtype"] = self.tensors[_leading(weights, checkpoint)].dtype

    def _create_converted(
        self, name: str, weights: Merged, checkpoint: Checkpoint, options: dict[str, Any]
    ) -> None:
        self._checkpoint, resumes = checkpoint, options.get("resume")
        if options.get("ema_decay"):
            raise InvalidError("ema_decay cannot be used with tensors that are converted or merged")
        if resumes and not checkpoint.are_views(weights):
            raise InvalidError(
                "resume cannot undo this model's conversions or merges: load a checkpoint instead, "
                "or publish an adapter with adapter=True"
            )
        if (dtype := options.get("dtype")) is not None:  # buffers keep their own types
            buffers = dict(weights.model.named_buffers(remove_duplicate=False))
            exact = [n for n, keys in checkpoint.sources().items() if keys[0] in buffers]
            rules = dtype if isinstance(dtype, Mapping) else {"*": dtype}
            options["dtype"] = dict.fromkeys(map(glob.escape, exact)) | {
                pattern: kind for pattern, kind in rules.items() if pattern not in exact
            }
        # One whole pass shows each tensor's sharding, and that PEFT can merge every layer.
        layout = {n: t if resumes else _blank(t) for n, t in checkpoint.tensors(weights)}
        super().__init__(name, layout, **options)
        for saved in layout.keys() - checkpoint.renamed.keys() if resumes else ():
            # A view would keep the model's old memory alive after `model.to(...)`.
            layout[saved].data = layout[saved].new_empty(0)

    def publish(
        self,
        weights: Any = None,
        *,
        only: Iterable[str] | None = None,
        step: int = 0,
        meta: object = None,
        keep: bool = False,
        timeout: float | None = 60,
    ) -> VersionNumber:
        """Publishes the model as it is now. The arguments are those of `weightcast.Publisher`.

        Args:
            weights: None, or the publisher's own model.
            only: The names of the tensors that changed, as in the model's `named_parameters()`.
            meta: None or a mapping, which the configuration is added to.
        """
        try:
            source, only, meta = self._translate(weights, only, meta)
        except Exception as error:
            # Only a failure within the plain publish reaches the other ranks, which would else wait
            # for this one, and take its next publish for this.
            source, only = None, _raising(error)
        return super().publish(source, only=only, step=step, meta=meta, keep=keep, timeout=timeout)

    def _translate(
        self, weights: Any, only: Iterable[str] | None, meta: object
    ) -> tuple[Any, Iterable[str] | None, object]:
        """The same three arguments for the plain publisher. This is not collective."""
        if weights is not None and weights is not self._model:
            raise InvalidError(f"publisher {self.name!r} publishes only the model it was made with")
        if not isinstance(meta, Mapping | None):
            raise InvalidTypeError(
                f"meta must be a mapping, to hold the configuration too, not {type(meta).__name__}"
            )
        changed = None if only is None else self._tensors_named(only)
        source: Any = None
        if (checkpoint := self._checkpoint) is None:
            find = self._base.get_parameter_or_buffer
            require_ties(self._ties, lambda key: identity(find(key)))
            prefix = "0." if self._is_adapter else ""  # it was given a list of models
            only = None if changed is None else [prefix + key for key in changed]
        else:
            now = Merged(self._model)
            checkpoint.check(now)
            only = None if changed is None else checkpoint.made_of(set(changed.values()), now)
            source = checkpoint.tensors(now)
            if checkpoint.are_views(now):
                source = dict(source)  # which is copied in one call, with no wait for a GPU
        return source, only, {**self._encoded_files, **(meta or {})}

    @functools.cached_property
    def _encoded_files(self) -> dict[str, Constant]:
        return {name: Constant(file, f"meta[{name!r}]") for name, file in self._files.items()}

    def _tensors_named(self, only: Iterable[str]) -> dict[str, int]:
        """The ids of the model's tensors with those names, with or without PyTorch's wrappers.

        Returns:
            Each by every name that it has without the wrappers. Tied ones have several.
        """
        if isinstance(only, (str, bytes)) or not isinstance(only, Iterable):
            raise InvalidTypeError(f"only must be a list of tensor names, not {only!r}")
        state = modules.list_state(modules.walk(self._model))  # which also makes FSDP2 reshard
        keys, own = list(only), dict(zip(state.names, state.values, strict=True))
        if not all(key in own for key in keys):
            own |= self._model.state_dict(keep_vars=True)
            own |= self._model.named_parameters(remove_duplicate=False)
        try:
            ids = {id(own[key]) for key in keys}
        except KeyError as key:
            raise MismatchError(f"only names {key}, which is not a tensor of the model") from None
        pairs = zip(state.names, map(id, state.values), strict=True)
        return {key: tensor for key, tensor in pairs if tensor in ids}

    @classmethod
    def attach(cls, *_arguments: Any, **_options: Any) -> NoReturn:
        """Refused, since a further publisher would not have the model."""
        raise InvalidError("only a weightcast.Publisher can attach to a channel")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("this Publisher cannot be pickled, since it needs its model")
