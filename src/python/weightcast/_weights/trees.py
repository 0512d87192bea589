"""Finds the leaves of nested weights, names them by their paths, and builds like trees of others.

A leaf is a module, a tensor, or anything else that is no container, which its export will refuse.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _jax
from .._errors import InvalidError, InvalidTypeError, LimitError
from .._torch.tensors import is_module, loaded_torch
from .._types import is_a

_MAX_DEPTH = 200


class TensorInfo(NamedTuple):
    """A tensor as it is stored. `dtype` is PyTorch's name for it, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str


class _Node(NamedTuple):
    """A container. `build` makes one like it from other children."""

    keys: Sequence[Any]
    children: Sequence[Any]
    build: Callable[[list[Any]], Any]


def _is_leaf_by_type(kind: type) -> bool:
    return kind is TensorInfo or (hasattr(kind, "__dlpack__") and not _jax.is_key_type(kind))


_is_tensor_type: Callable[[type], bool] = functools.lru_cache(256)(_is_leaf_by_type)


def _build_mapping(like: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    if isinstance(like, dict):
        made = copy.copy(like)
    else:
        made = like.clone(recurse=False) if is_a(like, "tensordict", "TensorDictBase") else {}
    for key, child in zip(keys, children, strict=True):
        made[key] = child
    return made


def _mapping_node(value: Any) -> _Node:
    keys = tuple(value.keys())
    return _Node(keys, tuple(value.values()), functools.partial(_build_mapping, value, keys))


def _node_of(value: Any) -> _Node | None:
    """None for a leaf."""
    kind = type(value)
    if isinstance(value, dict):
        return _mapping_node(value)
    if kind is list or kind is tuple:
        return _Node(range(len(value)), value, kind)
    if _is_tensor_type(kind) or is_module(value):
        return None
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _Node(kind._fields, value, kind._make)
    if (torch := loaded_torch()) and isinstance(value, torch.optim.Optimizer):
        return _mapping_node(value.state_dict()["state"])
    if node := _jax.split(value):
        return _Node(*node)
    if isinstance(value, Mapping):
        return _mapping_node(value)
    return _Node(range(len(value)), value, kind) if isinstance(value, (list, tuple)) else None


def _name_of(parent: str | None, key: Any) -> str | None:
    if key is _jax.NO_KEY:
        return parent
    if not isinstance(key, (str, int)):
        where = "" if parent is None else f" in {parent!r}"
        shown = f"a {type(key).__name__}" if _is_tensor_type(type(key)) else repr(key)
        raise InvalidTypeError(f"a tensor's name must be a str or an int, not {shown}{where}")
    part = key if isinstance(key, str) else str(int(key))
    return part if parent is None else ".".join((parent, part))


class Leaves:
    """What nested weights hold at one moment. A function is called for them.

    Attributes:
        names, values: In the weights' own order. A module that is all of them has the name None.
        containers: The dicts and lists on the way; None if others too may get other children.
        computed: The name of a container that makes its tensors anew when asked, if there is one.
        are_rebound: Whether they came from a function, which may give other arrays next time.
    """

    def __init__(self, weights: Any, *, to_rebuild: bool = False) -> None:
        self.names: list[Any] = []
        self.values: list[Any] = []
        self.containers: list[Any] | None = []
        self.computed: str | None = None
        self.are_rebound = self._may_clash = False
        self._nodes: list[_Node | None] | None = [] if to_rebuild else None
        self._parents: dict[int, None] = {}
        if type(weights) in (dict, OrderedDict) and not to_rebuild and _is_flat(weights):
            self.names, self.values = list(weights), list(weights.values())
            self.containers.append(weights)
            return
        node = _node_of(weights)
        if node is None and callable(weights) and not is_module(weights):
            weights, self.containers, self.are_rebound = weights(), None, True
            node = _node_of(weights)
        if node is None and not is_module(weights):
            raise InvalidTypeError(
                "weights must be a torch.nn.Module or a mapping from names to tensors, or those "
                f"nested in mappings, lists, tuples or pytrees, not {type(weights).__name__}"
            )
        self._may_clash = node is not None
        self._visit(None, weights, node, False)

    def _visit(self, name: str | None, value: Any, node: _Node | None, has_settings: bool) -> None:
        """With `has_settings` it is within an Equinox module, whose leaves need not be arrays."""
        if self._nodes is not None:
            self._nodes.append(node)
        if node is None:
            if value is not None and not (has_settings and not hasattr(value, "shape")):
                self.names.append(name)
                self.values.append(value)
            elif self._nodes is not None:
                self._nodes[-1] = _Node((), (), lambda _: value)
            return
        if id(value) in self._parents:
            raise InvalidError(f"the weights hold themselves: {name!r} is a container around it")
        if len(self._parents) == _MAX_DEPTH:
            raise LimitError(f"{str(name)[:80]!r}... is nested more than {_MAX_DEPTH} deep")
        if type(value) in (dict, OrderedDict, list):
            if self.containers is not None:
                self.containers.append(value)
        elif not isinstance(value, tuple):
            self.containers = None
            has_settings = has_settings or is_a(value, "equinox", "Module")
            if is_a(value, "tensordict", "LazyStackedTensorDict"):
                self.computed = self.computed or name or "weights"
        self._parents[id(value)] = None
        for key, child in zip(node.keys, node.children, strict=True):
            below = None if _is_tensor_type(type(child)) else _node_of(child)
            self._visit(_name_of(name, key), child, below, has_settings)
        self._parents.popitem()

    def require_distinct(self, names: Sequence[str]) -> None:
        """For the names of these leaves, or of the tensors in them."""
        if self._may_clash and len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise InvalidError(f"two paths through the weights have the name {twice!r}")

    def equals(self, other: Leaves) -> bool:
        return self.names == other.names and all(map(operator.is_, self.values, other.values))

    def rebuild(self, values: Sequence[Any]) -> Any:
        """A tree like the weights with these leaves. It must have been listed `to_rebuild`."""
        return _build(iter(self._nodes or ()), iter(values))


def _is_flat(weights: dict[Any, Any]) -> bool:
    kinds = set(map(type, weights.values()))
    return all(map(_is_tensor_type, kinds)) and set(map(type, weights)) == {str}


def _build(nodes: Iterator[_Node | None], values: Iterator[Any]) -> Any:
    """`nodes` has an entry for each container and leaf, parents first."""
    node = next(nodes)
    return next(values) if node is None else node.build([_build(nodes, values) for _ in node.keys])
