"""Turns any weights into one flat list of named tensors, which is what the extension takes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeAlias

from .. import _native
from .._torch import dtensors, modules
from .._torch.loader import Loader
from .._torch.modules import Tree
from .._torch.tensors import inner_tensors, is_module, is_module_type, wraps_tensors
from .._types import is_a
from .names import Names, unwrapped
from .trees import Leaves, TensorInfo


class _Module(Protocol):
    """A `torch.nn.Module`, for type checkers that have no PyTorch."""

    def named_parameters(self) -> Any: ...


# A type checker cannot know a JAX pytree, which may be of any class: cast that to a Mapping.
Weights: TypeAlias = _Module | Mapping[Any, Any] | Sequence[Any] | Callable[[], Any]

# Chooses a module's tensors, given the prefix that their names will get and the tensors it holds.
ListModule: TypeAlias = Callable[[str, Tree, Names], Tree]

_UNTIED = 2  # WCAST_TENSOR_UNTIED. A buffer's 1 is WCAST_TENSOR_EXACT.


class Flat(NamedTuple):
    """Weights at one moment.

    Attributes:
        is_buffer: Which of the tensors are buffers, or None if nothing is known to be one.
        trees: The modules that they came from.
        attributes: Wrapper, name and inner tensor, over and over, for the tensors of subclasses.
    """

    tensors: _native.Tensors
    is_buffer: bytes | None
    trees: list[Tree]
    attributes: list[Any]

    @property
    def is_plain(self) -> bool:
        return all(tree.is_plain for tree in self.trees)

    @property
    def is_direct(self) -> bool:
        return all(tree.is_direct for tree in self.trees)

    @property
    def loaders(self) -> list[Loader]:
        return [tree.loader for tree in self.trees if tree.loader]

    def has_tensors_of(self, other: Flat) -> bool:
        a, b = self.tensors, other.tensors
        return (a.names, a.shards, len(a.wrappers)) == (b.names, b.shards, len(b.wrappers)) and all(
            map(operator.is_, a.values + a.wrappers, b.values + b.wrappers)
        )


def describe(layout: Iterable[tuple[str, tuple[int, ...], str]]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(shape, dtype) for name, shape, dtype in layout}


def list_source(_prefix: str, own: Tree, _names: Names) -> Tree:
    return modules.list_state(own)


def flatten(
    leaves: Leaves, names: Names, list_module: ListModule = list_source, *, writable: bool = False
) -> Flat:
    """The tensors get the channel's names, or without a channel those that a new one would have.

    A tensor subclass gives its inner tensors. If they are writable, a DTensor gives its shard.
    """
    keys, values, is_buffer = tuple(leaves.names), leaves.values, None
    trees: list[Tree] = []
    if any(map(is_module_type, kinds := set(map(type, values)))):
        listed = _expand_modules(leaves, names, list_module, trees)
        keys, values, is_buffer = tuple(listed.names), listed.values, bytes(listed.is_buffer)
        kinds = set(map(type, values))
    leaves.require_distinct(keys)

    if names.rename is not None:
        renamed = names.renamed(keys)
        is_sent = [name is not None for name in renamed]
        keys, values = tuple(n for n in renamed if n is not None), [*compress(values, is_sent)]
        is_buffer = is_buffer and bytes(compress(is_buffer, is_sent))
    elif not names.is_open and not trees:
        keys = unwrapped(keys)

    attributes: list[Any] = []
    if has_wrappers := any(map(wraps_tensors, kinds)):
        listed = Tree()
        for i, (key, value) in enumerate(zip(keys, values, strict=True)):
            _expand_subclass(key, value, bool(is_buffer and is_buffer[i]), listed, attributes)
        keys, values, is_buffer = tuple(listed.names), listed.values, bytes(listed.is_buffer)
    shards = b""
    if writable and (has_wrappers or any(map(dtensors.is_dtensor_type, kinds))):
        wholes, (values, placed) = values, dtensors.localise(keys, values)
        for whole in compress(wholes, map(placed.__contains__, keys)):
            attributes += whole, *inner_tensors(whole)[0]
        shards = b"".join(placed.get(key, dtensors.WHOLE) for key in keys if placed)

    flags = is_buffer if names.is_open else _creation_flags(leaves, values, is_buffer)
    wrappers = tuple({id(wrapper): wrapper for wrapper in attributes[::3]}.values())
    tensors = _native.Tensors(names.match(keys), tuple(values), flags, writable, wrappers, shards)
    return Flat(tensors, is_buffer, trees, attributes)


def tensors_of(weights: Weights, names: Names) -> _native.Tensors:
    """The tensors to read for one call."""
    return flatten(Leaves(weights), names).tensors


def _expand_modules(
    leaves: Leaves, names: Names, list_module: ListModule, trees: list[Tree]
) -> Tree:
    listed = Tree()
    for name, value in zip(leaves.names, leaves.values, strict=True):
        if not is_module(value):
            listed.add(name, value, False)
            continue
        prefix = "" if name is None else f"{name}."
        trees.append(tree := list_module(prefix, modules.walk(value), names))
        listed.names += [prefix + key for key in tree.names] if prefix else tree.names
        listed.values += tree.values
        listed.is_buffer += tree.is_buffer
    return listed


def _expand_subclass(
    key: str, value: Any, is_buffer: bool, listed: Tree, attributes: list[Any]
) -> None:
    """Inner tensors count as buffers: a cast or an average of a scale alone would be wrong."""
    if not wraps_tensors(type(value)):
        listed.add(key, value, is_buffer)
        return
    for attribute, inner in inner_tensors(value):
        attributes += value, attribute, inner
        _expand_subclass(f"{key}.{attribute}", inner, True, listed, attributes)


def _creation_flags(leaves: Leaves, values: Sequence[Any], is_buffer: bytes | None) -> bytes:
    """Arrays that are replaced and not written, as JAX's all are, must not be stored as tied. They
    may begin as one array and then part, as a network and its target network do."""
    replaced = set(map(id, leaves.values)) if leaves.are_rebound else set()
    return bytes(
        flag | (_UNTIED if id(value) in replaced or is_a(value, "jax", "Array") else 0)
        for value, flag in zip(values, is_buffer or bytes(len(values)), strict=True)
    )
