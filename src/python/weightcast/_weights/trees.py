"""Finds the leaves of nested weights, names them by their paths, and builds like trees of others.

A leaf is a module, a tensor, or anything else that is no container, which its export will refuse.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import _jax
from .._errors import InvalidError, InvalidTypeError, LimitError
from .._torch.tensors import is_module, loaded_torch
from .._types import is_a

_MAX_DEPTH = 200
_ENTRIES = "_tensordict"  # the attribute in which a TensorDict keeps the dict of its entries

# An owner, a key, and the container that is `owner[key]`; or None, None and a container.
Watched: TypeAlias = tuple[Any, Any, Any]

_Build: TypeAlias = Callable[[list[Any]], Any]

# How to build a container, noted after its children: the number of leaves so far, its keys, and
# its node's `build`, or None for a dict.
_Built: TypeAlias = tuple[int, Sequence[Any], _Build | None]


class TensorInfo(NamedTuple):
    """A tensor as it is stored. `dtype` is PyTorch's name for it, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str


class _Node(NamedTuple):
    """A container. `build` makes one like it from other children."""

    keys: Sequence[Any]
    children: Sequence[Any]
    build: _Build


def _is_leaf_by_type(kind: type) -> bool:
    return kind is TensorInfo or (hasattr(kind, "__dlpack__") and not _jax.is_key_type(kind))


_is_tensor_type: Callable[[type], bool] = functools.lru_cache(256)(_is_leaf_by_type)


def _build_mapping(like: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    if type(like) is dict:
        return dict(zip(keys, children, strict=True))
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


def _is_plain_tensordict(value: Any) -> bool:
    """Whether it is a TensorDict whose entries are those of a dict. Other kinds compute theirs."""
    plain = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    return type(value) is plain and type(vars(value).get(_ENTRIES)) is dict


def _node_of(value: Any) -> _Node | None:
    """None for a leaf."""
    kind = type(value)
    if isinstance(value, dict) or _is_plain_tensordict(value):
        return _mapping_node(value)
    if kind is list or kind is tuple:
        return _Node(range(len(value)), value, kind)
    if value is None or _is_tensor_type(kind) or is_module(value):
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
        containers: The dicts and lists on the way, or None if others too may get other children.
        computed: The name of a container that makes its tensors anew when asked, if there is one.
        are_rebound: Whether they came from a function, which may give other arrays next time.
    """

    def __init__(self, weights: Any, *, to_rebuild: bool = False) -> None:
        self.names: list[Any] = []
        self.values: list[Any] = []
        self.containers: list[Watched] | None = []
        self.computed: str | None = None
        self.are_rebound = self._may_clash = False
        self._built: list[_Built] | None = [] if to_rebuild else None
        self._parents: dict[int, None] = {}
        self._tensor_type: type | None = None  # of the last tensor, and most likely of the next
        if type(weights) in (dict, OrderedDict) and _is_flat(weights):
            self.names, self.values = list(weights), list(weights.values())
            self.containers.append((None, None, weights))
            if self._built is not None:
                keys, _, build = _mapping_node(weights)
                self._built.append((len(keys), keys, build))
            return
        node = _node_of(weights)
        if node is None and callable(weights) and not is_module(weights):
            weights, self.containers, self.are_rebound = weights(), None, True
            node = _node_of(weights)
        if node is not None:
            self._may_clash = True
            self._visit(None, weights, node, False)
        elif is_module(weights):
            self.names, self.values = [None], [weights]
        else:
            raise InvalidTypeError(
                "weights must be a torch.nn.Module or a mapping from names to tensors, or those "
                f"nested in mappings, lists, tuples or pytrees, not {type(weights).__name__}"
            )

    def _visit(self, name: str | None, value: Any, node: _Node | None, has_settings: bool) -> None:
        """Lists a container. A dict may come without a node, which would take long to make.

        With `has_settings` it is within an Equinox module, whose leaves need not be arrays.
        """
        parents = self._parents
        if id(value) in parents:
            raise InvalidError(f"the weights hold themselves: {name!r} is a container around it")
        if len(parents) == _MAX_DEPTH:
            raise LimitError(f"{str(name)[:80]!r}... is nested more than {_MAX_DEPTH} deep")
        items: Iterable[tuple[Any, Any]]
        items = value.items() if node is None else zip(node.keys, node.children, strict=True)
        if node is not None and type(value) not in (dict, OrderedDict, list):
            self._note_other(name, value)
            has_settings = has_settings or is_a(value, "equinox", "Module")
        elif self.containers is not None:
            self.containers.append((None, None, value))
        parents[id(value)] = None
        prefix, names, values = "" if name is None else name + ".", self.names, self.values
        for key, child in items:
            path = prefix + key if type(key) is str else _name_of(name, key)
            if (kind := type(child)) is dict:
                self._visit(path, child, None, has_settings)
            elif kind is self._tensor_type or _is_tensor_type(kind):
                self._tensor_type = kind
                names.append(path)
                values.append(child)
            elif (below := _node_of(child)) is not None:
                self._visit(path, child, below, has_settings)
            else:
                self._add_other(path, child, has_settings)
        parents.popitem()
        if self._built is not None:
            keys, build = (tuple(value), None) if node is None else (node.keys, node.build)
            self._built.append((len(values), keys, build))

    def _note_other(self, name: str | None, container: Any) -> None:
        """A TensorDict is watched whether it is locked or not, since a lock can be lifted."""
        if _is_plain_tensordict(container):
            if self.containers is not None:
                self.containers.append((vars(container), _ENTRIES, vars(container)[_ENTRIES]))
        elif not isinstance(container, tuple):
            self.containers = None
            if is_a(container, "tensordict", "LazyStackedTensorDict"):
                self.computed = self.computed or name or "weights"

    def _add_other(self, name: str | None, value: Any, has_settings: bool) -> None:
        """Adds a leaf that is no tensor, or passes it over."""
        if value is not None and not (has_settings and not hasattr(value, "shape")):
            self.names.append(name)
            self.values.append(value)
        elif self._built is not None:
            self._built.append((len(self.values), (), lambda _: value))

    def require_distinct(self, names: Sequence[str]) -> None:
        """For the names of these leaves, or of the tensors in them."""
        if self._may_clash and len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise InvalidError(f"two paths through the weights have the name {twice!r}")

    def equals(self, other: Leaves) -> bool:
        return self.names == other.names and all(map(operator.is_, self.values, other.values))

    def rebuild(self, values: Sequence[Any]) -> Any:
        """A tree like the weights with these leaves. It must have been listed `to_rebuild`."""
        stack: list[Any] = []
        taken = 0
        for count, keys, build in self._built or ():
            stack += values[taken:count]
            taken, first = count, len(stack) - len(keys)
            children = stack[first:]
            stack[first:] = [build(children) if build else dict(zip(keys, children, strict=True))]
        return stack[0] if stack else values[0]


def _is_flat(weights: dict[Any, Any]) -> bool:
    kinds = set(map(type, weights.values()))
    return all(map(_is_tensor_type, kinds)) and set(map(type, weights)) == {str}
