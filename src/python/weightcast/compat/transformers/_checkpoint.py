"""Makes the tensors of a model's checkpoint one at a time.

`save_pretrained` converts a whole state at once. That conversion is run here just once, on tensors
without data, to see which of the model's tensors each of the checkpoint's comes from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from weightcast import InvalidError, MismatchError

from ._models import gathered, stand_in
from ._peft import Merged
from ._releases import remove_tied_weights_from_state_dict, revert_weight_conversion, unsaved_keys
from ._slices import Slice, cut, slice_of


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)


class _Trace(TorchFunctionMode):
    """Notes which keys of a state have gone into each storage. It skips every copy that only makes
    a tensor contiguous, so a result that needs no other copy is a view of its source."""

    def __init__(self, state: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.keys = defaultdict(set, {t.untyped_storage(): {key} for key, t in state.items()})

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not isinstance(args[-1], torch.dtype):
            func = torch.Tensor.reshape
        result = func(*args, **(kwargs or {}))
        inputs = _tensors_in([args, *(kwargs or {}).values()])
        keys = {key for tensor in inputs for key in self.keys[tensor.untyped_storage()]}
        for tensor in _tensors_in(args[:1] if result is None else result):
            self.keys[tensor.untyped_storage()] |= keys
        return result


class Conversion(NamedTuple):
    """Some tensors of a checkpoint, and the model's keys that they are made of.

    Attributes:
        slices: Which block of its one source each is, or None if transformers must compute them.
    """

    keys: tuple[str, ...]
    names: tuple[str, ...]
    slices: dict[str, Slice] | None


def _saved_state(weights: Merged) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Stand-ins for what `save_pretrained` converts, and the saved key of each dropped tie."""
    keys = [key for key in weights.unmerged if key not in unsaved_keys(weights.model)]
    tied: dict[Hashable, list[str]] = defaultdict(list)
    for key in keys:
        tied[weights.identity(key)].append(key)
    # transformers chooses among tied tensors by their addresses, so one element stands for each.
    elements = {key: one for same in tied.values() for one in [torch.empty(1)] for key in same}
    try:
        kept = remove_tied_weights_from_state_dict(elements, weights.model)
    except RuntimeError as error:
        raise InvalidError(f"transformers cannot save this model: {error}") from error
    ties = {
        key: next(other for other in same if other in kept)
        for same in tied.values()
        for key in same
        if key not in kept
    }
    return {key: stand_in(weights.unmerged[key]) for key in keys if key in kept}, ties


def require_ties(ties: dict[str, str], identity: Callable[[str], Hashable]) -> None:
    for key, saved in ties.items():
        if identity(key) != identity(saved):
            raise MismatchError(
                f"tensors {saved!r} and {key!r} are stored once, but are no longer tied"
            )


def _shapes(weights: Merged) -> set[tuple[str, torch.Size]]:
    return {(key, tensor.shape) for key, tensor in weights.unmerged.items()}


class Checkpoint:
    """How a model's tensors become those of its checkpoint.

    Attributes:
        renamed: The model's key for each tensor that is saved as it is.
        conversions: The other tensors.
        ties: For each key that is not saved because it is tied, the key that is.
    """

    def __init__(self, weights: Merged) -> None:
        self._shapes = _shapes(weights)
        state, self.ties = _saved_state(weights)
        with _Trace(state) as trace:
            saved = revert_weight_conversion(weights.model, dict(state))
        position = {key: i for i, key in enumerate(state)}
        self.renamed: dict[str, str] = {}
        groups: dict[tuple[str, ...], dict[str, Slice | None]] = defaultdict(dict)
        for name, tensor in saved.items():
            keys = tuple(sorted(trace.keys[tensor.untyped_storage()], key=position.__getitem__))
            if tensor is state[keys[0]]:
                self.renamed[name] = keys[0]
            else:
                groups[keys][name] = slice_of(tensor, state[keys[0]])
        self.renamed = dict(sorted(self.renamed.items(), key=lambda item: position[item[1]]))
        self.conversions = []
        for keys, group in groups.items():
            slices = {name: block for name, block in group.items() if block is not None}
            is_cut = len(slices) == len(group)
            self.conversions.append(Conversion(keys, tuple(group), slices if is_cut else None))

    def sources(self) -> dict[str, tuple[str, ...]]:
        """The model's keys that each tensor is made of."""
        converted = {name: c.keys for c in self.conversions for name in c.names}
        return {name: (key,) for name, key in self.renamed.items()} | converted

    def made_of(self, ids: set[int], weights: Merged) -> list[str]:
        """The tensors that change with the model's tensors that have these ids."""
        changed = {key for key in weights.unmerged if ids & weights.inputs(key)}
        return [name for name, keys in self.sources().items() if changed.intersection(keys)]

    def are_views(self, weights: Merged) -> bool:
        """Whether all the tensors lie in the model's own memory."""
        return not weights.adapted and all(
            slices is not None and not isinstance(weights[keys[0]], DTensor)
            for keys, _, slices in self.conversions
        )

    def check(self, weights: Merged) -> None:
        """Raises unless the model still has the tensors that this was made for."""
        if changed := _shapes(weights) ^ self._shapes:
            raise MismatchError(
                f"tensor {min(changed)[0]!r} was added, removed or resized since the publisher was "
                "made"
            )
        require_ties(self.ties, weights.identity)

    def tensors(self, weights: Merged) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields them as they are now. With DTensors this is collective."""
        for name, key in self.renamed.items():
            yield name, weights[key]
        for keys, names, slices in self.conversions:
            if slices is not None:
                yield from cut(weights[keys[0]], slices)
                continue
            saved = revert_weight_conversion(weights.model, {k: gathered(weights[k]) for k in keys})
            for name in names:
                yield name, saved.pop(name)
