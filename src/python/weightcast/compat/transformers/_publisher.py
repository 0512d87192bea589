"""Publishes a model of transformers or PEFT as its checkpoint, with its configuration."""

from __future__ import annotations

import copy
import glob
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

import weightcast
from weightcast import InvalidError, InvalidTypeError, MismatchError, VersionNumber

from . import _peft
from ._checkpoint import Checkpoint
from ._models import pretrained_model, rebuilt, require_unquantised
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
    return sharded_like(
        element.expand(tensor.to_local().shape), mesh, tensor.placements, tensor.shape
    )


def _fits(files: dict[str, Any]) -> bool:
    text = json.dumps(files, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode()) <= _MAX_CONFIG_BYTES


def _config_files(model: Any, dtype: str, is_untied: bool) -> dict[str, Any]:
    """The JSON files that `save_pretrained` writes, by name."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
    if is_untied:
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
        self._model, self._base = model, pretrained_model(model)
        self._checkpoint: Checkpoint | None = None  # None if the tensors are only renamed
        self._ties: dict[str, str] = {}
        if options.get("group") is None and any(isinstance(p, DTensor) for p in model.parameters()):
            raise InvalidError("the model is sharded, so all its ranks must publish it with group=")
        if adapter:
            self._files = {"adapter_config.json": _peft.adapter_config(model, self._base)}
            names = {key: saved for saved, key in _peft.adapter_names(model).items()}
            super().__init__(name, model, rename=names.get, **options)
            return
        require_unquantised(self._base)
        _peft.require_mergeable(model)
        weights = Merged(self._base)
        checkpoint = Checkpoint(weights)
        self._ties = checkpoint.ties
        if checkpoint.conversions or _peft.has_adapters(self._base):
            self._create_converted(name, weights, checkpoint, options)
        else:
            # A key that is new since now keeps its name, so that the publish refuses it.
            saved = dict.fromkeys(weights.unmerged) | {k: n for n, k in checkpoint.renamed.items()}
            super().__init__(name, self._base, rename=lambda key: saved.get(key, key), **options)
        self._files = self._describe(weights, checkpoint)

    def _create_converted(
        self, name: str, weights: Merged, checkpoint: Checkpoint, options: dict[str, Any]
    ) -> None:
        self._checkpoint = checkpoint
        self._shapes = {key: tensor.shape for key, tensor in weights.unmerged.items()}
        if options.get("ema_decay"):
            raise InvalidError("ema_decay cannot be used with tensors that are converted or merged")
        if options.get("resume") and not self._are_views(weights):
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
        like = (lambda tensor: tensor) if options.get("resume") else _blank
        layout = {saved: like(tensor) for saved, tensor in checkpoint.tensors(weights)}
        super().__init__(name, layout, **options)

    def _are_views(self, weights: Merged) -> bool:
        """Whether every tensor of the checkpoint lies in the model's own memory."""
        assert self._checkpoint is not None
        return not weights.adapted and all(
            slices is not None and not isinstance(weights[keys[0]], DTensor)
            for keys, _, slices in self._checkpoint.conversions
        )

    def _describe(self, weights: Merged, checkpoint: Checkpoint) -> dict[str, Any]:
        model, stored = weights.model, self.tensors
        names = {key: name for name, keys in checkpoint.sources().items() for key in keys}
        first = next(k for k, p in model.named_parameters() if k in names and p.is_floating_point())
        is_untied = any(
            {key, other} <= weights.unmerged.keys()
            and weights.identity(key) != weights.identity(other)
            for key, other in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        )
        return _config_files(model, stored[names[first]].dtype, is_untied)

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
            only: The names of the tensors that changed, as the model itself has them.
            meta: None or a mapping, which the configuration is added to.
        """
        if weights is not None and weights is not self._model:
            raise InvalidError(f"publisher {self.name!r} publishes only the model it was made with")
        if not isinstance(meta, Mapping | None):
            raise InvalidTypeError(
                f"meta must be a mapping, to hold the configuration too, not {type(meta).__name__}"
            )
        source: Any = None
        if self._checkpoint is None:
            find = self._base.get_parameter_or_buffer
            self._require_ties(lambda a, b: find(a) is find(b) or find(a).is_set_to(find(b)))
            if isinstance(only, Iterable) and not isinstance(only, (str, bytes)):
                only = [self._ties.get(key, key) for key in only]
        else:
            now = Merged(self._base)
            self._require_shapes(now)
            self._require_ties(lambda a, b: now.identity(a) == now.identity(b))
            only = None if only is None else self._saved_names(only, now)
            source = self._checkpoint.tensors(now)
            source = dict(source) if self._are_views(now) else source  # one copy, and no wait
        meta = {**self._files, **(meta or {})}
        return super().publish(source, only=only, step=step, meta=meta, keep=keep, timeout=timeout)

    def _require_ties(self, are_tied: Any) -> None:
        for key, saved in self._ties.items():
            if not are_tied(key, saved):
                raise MismatchError(
                    f"tensors {saved!r} and {key!r} are stored once, but are no longer tied"
                )

    def _require_shapes(self, now: Merged) -> None:
        shapes = {key: tensor.shape for key, tensor in now.unmerged.items()}
        if changed := shapes.items() ^ self._shapes.items():
            raise MismatchError(
                f"tensor {min(changed)[0]!r} was added, removed or resized since publisher "
                f"{self.name!r} was made"
            )

    def _saved_names(self, only: Iterable[str], now: Merged) -> list[str]:
        """The checkpoint's tensors that are made of the model's tensors with these names."""
        assert self._checkpoint is not None
        if isinstance(only, (str, bytes)) or not isinstance(only, Iterable):
            raise InvalidTypeError(f"only must be a list of tensor names, not {only!r}")
        own = rebuilt(self._model).state_dict(keep_vars=True)
        own |= dict(self._model.named_parameters(remove_duplicate=False))
        changed = set()
        for key in only:
            if key not in own:
                raise MismatchError(f"only names {key!r}, which is not one of the model's tensors")
            changed.add(id(own[key]))
        sources = self._checkpoint.sources().items()
        return [name for name, keys in sources if any(changed & now.inputs(key) for key in keys)]

    @classmethod
    def attach(cls, *_arguments: Any, **_options: Any) -> NoReturn:
        """Refused, since a further publisher would not have the model."""
        raise InvalidError("only a weightcast.Publisher can attach to a channel")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("this Publisher cannot be pickled, since it needs its model")
