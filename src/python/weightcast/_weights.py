"""Turns a module or a mapping into the extension's `Tensors`, and keeps that true to it."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from . import _modules, _native
from ._errors import InvalidTypeError
from ._frameworks import is_module
from ._names import Names, unwrapped


class _Module(Protocol):
    """A `torch.nn.Module`, for type checkers that have no PyTorch."""

    def named_parameters(self) -> Any: ...


Weights: TypeAlias = _Module | Mapping[str, Any]


class TensorInfo(NamedTuple):
    """A tensor as it is stored. `dtype` is PyTorch's name for it, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str


def describe(layout: Iterable[tuple[str, tuple[int, ...], str]]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(shape, dtype) for name, shape, dtype in layout}


def _list(
    weights: Any, names: Names | None, writable: bool
) -> tuple[tuple[str, ...], tuple[Any, ...], bytes | None, list[dict[str, Any]]]:
    """Names, values, which of them are buffers, and a module's dicts to watch."""
    if is_module(weights):
        listing = _modules.list_tensors(weights, writable)
        keys = tuple(listing.names)
        keys = names.match(keys) if names else keys
        return keys, tuple(listing.values), bytes(listing.is_buffer), listing.owners
    if not isinstance(weights, (dict, Mapping)):
        raise InvalidTypeError(
            "weights must be a torch.nn.Module or a mapping from names to tensors, not "
            + type(weights).__name__
        )
    keys = tuple(weights.keys())
    return names.match(keys) if names else unwrapped(keys), tuple(weights.values()), None, []


def tensors_of(weights: Weights, names: Names | None, *, writable: bool) -> _native.Tensors:
    """For one call. Without a channel's `names`, they get those that a new channel would store."""
    keys, values, is_buffer, _ = _list(weights, names, writable)
    return _native.Tensors(keys, values, is_buffer, writable)


class Binding:
    """Weights that an object uses in call after call. `tensors` is what `current` gave last."""

    def __init__(self, weights: Weights, names: Names | None, *, writable: bool) -> None:
        self.weights = weights
        self._names = names
        self._writable = writable
        self.is_buffer: bytes | None = None
        self.tensors = _native.Tensors((), (), None, writable)
        self._relist()

    def rename(self, names: Names) -> None:
        """Names the tensors as that channel does from now on."""
        self._names = names
        self._relist()

    def current(self) -> _native.Tensors:
        """The weights as they are now. The same object for as long as no tensor is replaced."""
        if not self.tensors.are_current():
            self._relist()
        return self.tensors

    def _relist(self) -> None:
        keys, values, is_buffer, owners = _list(self.weights, self._names, self._writable)
        tensors = self.tensors
        is_same = keys == tensors.names and all(map(operator.is_, values, tensors.values))
        if not is_same or is_buffer != self.is_buffer:
            tensors = _native.Tensors(keys, values, is_buffer, self._writable)
        if type(self.weights) in (dict, OrderedDict):
            tensors.watch((self.weights,), ())
        else:
            tensors.watch(tuple(owners), _modules.CONTAINERS)
        self.tensors, self.is_buffer = tensors, is_buffer
