"""Matches a checkpoint's tensors with a model's, and converts them as `from_pretrained` does."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.dlpack import from_dlpack

from weightcast import MismatchError, Snapshot, TensorInfo

from ._models import stand_in
from ._peft import Merged
from ._releases import (
    WeightConverter,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
    reported_keys,
)

_CAST = {"float64", "float32", "float16", "bfloat16"}  # the types that a pull converts


def some_of(names: set[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class _Conversion(NamedTuple):
    """One use of a converter: the model's first key that it fills, and what it reads.

    Attributes:
        patterns: The converter's pattern for each name in the checkpoint, in the order of loading.
    """

    key: str
    converter: Any
    patterns: dict[str, str]

    def run(self, model: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)  # it collects the tensors in itself
        for name, pattern in self.patterns.items():
            converter.add_tensor(self.key, name, pattern, read(name))
        made = converter.convert(self.key, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class Loading:
    """How the tensors of a checkpoint get into a model.

    Attributes:
        names: For each of the model's keys, the checkpoint's tensor it takes as it is, or None.
        conversions: What fills the other keys.
        unused: The checkpoint's names that the model has no place for, and does not know to ignore.

    Raises:
        MismatchError: Some of the model's tensors would not be filled, or a conversion fails.
    """

    def __init__(self, model: Any, stored: Mapping[str, TensorInfo]) -> None:
        weights = Merged(model)
        self.names: dict[str, str | None] = dict.fromkeys(weights.unmerged)
        self.conversions: dict[str, _Conversion] = {}
        extra = self._match(weights, stored)
        filled = {key for key, name in self.names.items() if name is not None}
        for conversion in self.conversions.values():
            filled |= _rehearse(conversion, weights, stored)
        covered = set(map(weights.identity, filled))
        missing = {key for key in weights.unmerged if weights.identity(key) not in covered}
        missing, reported = reported_keys(weights.model, missing, set(extra))
        self.unused = {extra[key] for key in reported}
        if missing:
            raise MismatchError(
                f"the channel has nothing for the model's tensor {some_of(missing)}"
                + (f", and the model has no place for {some_of(self.unused)}" if reported else "")
            )

    def _match(self, weights: Merged, stored: Mapping[str, TensorInfo]) -> dict[str, str]:
        """Returns the names that match nothing, by the keys that they would have in the model."""
        state, prefix, extra = weights.unmerged, weights.model.base_model_prefix, {}
        transforms = get_model_conversion_mapping(weights.model)
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        renamings = [t for t in transforms if not isinstance(t, WeightConverter)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        for name in sorted(stored, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if key not in state and name in state:
                key, pattern = rename_source_key(name, [], [], prefix, state)
            if key not in state:
                extra[key] = name
            elif pattern is None:
                self.names[key] = self.names[key] or name
            else:
                conversion = _Conversion(key, by_pattern[pattern], {})
                self.conversions.setdefault(key, conversion).patterns[name] = pattern
        return extra

    def convert(self, model: Any, snapshot: Snapshot) -> None:
        """Fills the model's converted tensors, one at a time."""
        weights = Merged(model)
        for conversion in self.conversions.values():
            _fill(conversion, weights, snapshot)


def _rehearse(c: _Conversion, weights: Merged, stored: Mapping[str, TensorInfo]) -> set[str]:
    """Runs a conversion without data, so that a misfit is found before anything is written.

    Returns:
        The keys that it fills.
    """
    like, sources = stand_in(weights[c.key]), some_of(set(c.patterns))
    dtype = str(like.dtype).removeprefix("torch.")
    for name in c.patterns:
        if stored[name].dtype != dtype and not {stored[name].dtype, dtype} <= _CAST:
            raise MismatchError(
                f"tensor {name!r} is {stored[name].dtype}, and {c.key!r} is {dtype}"
            )
    try:
        made = c.run(weights.model, lambda name: like.new_empty(stored[name].shape))
    except Exception as error:
        raise MismatchError(f"tensor {c.key!r} cannot be made of {sources}: {error}") from error
    keys = made.keys() & weights.unmerged.keys()
    for key in keys:
        if made[key].shape != weights[key].shape:
            raise MismatchError(
                f"tensor {key!r} has the shape {list(weights[key].shape)}, but the channel's "
                f"{sources} would give it {list(made[key].shape)}"
            )
    return keys


@torch.no_grad()
def _fill(conversion: _Conversion, weights: Merged, snapshot: Snapshot) -> None:
    first = weights[conversion.key]

    def read(name: str) -> torch.Tensor:
        return from_dlpack(snapshot[name]).to(first.device, first.dtype)

    for key, whole in conversion.run(weights.model, read).items():
        if isinstance(own := weights.unmerged.get(key), DTensor):
            shard = distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)
            own.copy_(shard)
        elif own is not None:
            own.copy_(whole)
