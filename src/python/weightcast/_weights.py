"""Turns a module or a mapping into the extension's `Tensors`, and keeps that true to it."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from types import NoneType
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from . import _loading, _modules, _native
from ._errors import InvalidError, InvalidTypeError
from ._frameworks import is_module, wraps_tensors
from ._names import Names, is_extra_state, unwrapped
from ._regions import WHOLE, dtensor_types, split

T = TypeVar("T")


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


class _Found:
    """What weights hold at one moment, with the inner tensors of subclasses in their place.

    Attributes:
        keys, values, is_buffer: What travels. `is_buffer` is None if nothing is known to be one.
        wrappers: The tensors of subclasses among the weights.
        attributes: Wrapper, name and inner tensor, over and over.
        shards: A wcast_shard for each value, or nothing if all are whole.
    """

    def __init__(self, keys: Iterable[str], values: Iterable[Any], is_buffer: bytes | None) -> None:
        self.keys, self.values, self.is_buffer = tuple(keys), tuple(values), is_buffer
        self.wrappers: list[Any] = []
        self.attributes: list[Any] = []
        self.shards = b""
        if any(map(wraps_tensors, set(map(type, self.values)))):
            flat = _modules.Listing()
            for i, (key, value) in enumerate(zip(self.keys, self.values, strict=True)):
                self._flatten(key, value, bool(is_buffer and is_buffer[i]), flat)
            self.keys, self.values = tuple(flat.names), tuple(flat.values)
            self.is_buffer = bytes(flat.is_buffer)

    def _flatten(self, key: str, value: Any, is_buffer: bool, flat: _modules.Listing) -> None:
        """Inner tensors count as buffers: a cast or an average of a scale alone would be wrong."""
        if not wraps_tensors(type(value)):
            flat.add(key, value, is_buffer)
            return
        self.wrappers.append(value)
        for attribute in value.__tensor_flatten__()[0]:
            inner = getattr(value, attribute)
            self.attributes += value, attribute, inner
            self._flatten(f"{key}.{attribute}", inner, True, flat)

    def localised(self) -> _Found:
        """Puts this rank's shard in the place of each DTensor, which becomes its wrapper."""
        kinds = dtensor_types()
        if not kinds or not any(issubclass(kind, kinds) for kind in set(map(type, self.values))):
            return self
        values, shards = list(self.values), [WHOLE] * len(self.values)
        for i, (key, value) in enumerate(zip(self.keys, self.values, strict=True)):
            if isinstance(value, kinds):
                values[i], shards[i] = split(key, value)
                attribute = value.__tensor_flatten__()[0][0]
                self.wrappers.append(value)
                self.attributes += value, attribute, getattr(value, attribute)
        self.values, self.shards = tuple(values), b"".join(shards)
        return self

    @classmethod
    def of(cls, listing: _modules.Listing) -> _Found:
        return cls(listing.names, listing.values, bytes(listing.is_buffer))

    def tensors(self, names: Names | None, writable: bool) -> _native.Tensors:
        keys = names.match(self.keys) if names else self.keys
        return _native.Tensors(
            keys, self.values, self.is_buffer, writable, tuple(self.wrappers), self.shards
        )

    def has_tensors_of(self, other: _Found) -> bool:
        return (
            self.keys == other.keys
            and self.is_buffer == other.is_buffer
            and self.shards == other.shards
            and all(map(operator.is_, self.values, other.values))
            and list(map(id, self.wrappers)) == list(map(id, other.wrappers))
        )


def _find_in_mapping(weights: Any, names: Names | None) -> _Found:
    if not isinstance(weights, (dict, Mapping)):
        raise InvalidTypeError(
            "weights must be a torch.nn.Module or a mapping from names to tensors, not "
            + type(weights).__name__
        )
    keys, values = tuple(weights.keys()), tuple(weights.values())
    if NoneType in map(type, values):
        kept = [v is not None or not is_extra_state(k) for k, v in zip(keys, values, strict=True)]
        keys, values = tuple(compress(keys, kept)), tuple(compress(values, kept))
    return _Found(keys if names else unwrapped(keys), values, None)


def _find_in_module(module: Any, tree: _modules.Tree) -> _Found:
    if tree.is_plain:
        return _Found.of(tree.own)
    return _Found.of(_modules.list_state(module, tree.own, module.state_dict(keep_vars=True)))


def tensors_of(weights: Weights, names: Names | None) -> _native.Tensors:
    """Sources for one call. Without a channel's `names`, they get those that a new one would."""
    if is_module(weights):
        return _find_in_module(weights, _modules.walk(weights)).tensors(names, False)
    return _find_in_mapping(weights, names).tensors(names, False)


def fill(weights: Any, names: Names, write: Callable[[_native.Tensors], T]) -> T:
    """Has `write` fill all of the weights, with the effect of `load_state_dict` on a module."""
    if not is_module(weights):
        return write(_find_in_mapping(weights, names).localised().tensors(names, True))
    tree = _modules.walk(weights)
    has_load_code = _loading.has_load_code(tree)
    if tree.is_plain and not has_load_code:
        return write(_Found.of(tree.own).localised().tensors(names, True))
    _loading.require_writable(tree)
    state = weights.state_dict(keep_vars=True)
    staged = [key for key in _loading.keys_to_stage(weights, state) if state[key] is not None]
    listing = _modules.list_state(weights, tree.own, state)
    if staged:
        _loading.stage(state, staged)
        listing.values = [v for k, v in state.items() if v is not None or not is_extra_state(k)]
    result = write(_Found.of(listing).localised().tensors(names, True))
    if staged or has_load_code:
        _loading.load(tree, state)
    return result


class Binding:
    """Weights that an object uses in call after call.

    Attributes:
        tensors: What `current` gave last.
        is_buffer: Which of those are buffers, if that is known.
    """

    _rules: tuple[str, ...] = _modules.RULES

    def __init__(self, weights: Weights, names: Names | None) -> None:
        self.weights = weights
        self._names = names
        self._found: _Found | None = None
        self._relist()

    def rename(self, names: Names) -> None:
        """Names the tensors as that channel does from now on."""
        self._names, self._found = names, None
        self._relist()

    def current(self) -> _native.Tensors:
        """The weights as they are now. The same object for as long as no tensor is replaced."""
        if not self._watch.holds():
            self._relist()
        return self.tensors

    def _relist(self) -> None:
        weights = self.weights
        if is_module(weights):
            tree = _modules.walk(weights)
            found = _find_in_module(weights, tree)
            owners: tuple[Any, ...] = tuple(map(vars, tree.modules)) if tree.is_plain else ()
            self._adopt(found, tree)
            self._watch = _native.Watch(
                owners, _modules.PARTS + self._rules, tuple(found.attributes)
            )
        else:
            found = _find_in_mapping(weights, self._names)
            self._adopt(found, None)
            owners = (weights,) if type(weights) in (dict, OrderedDict) else ()
            self._watch = _native.Watch(owners, (), tuple(found.attributes))

    def _adopt(self, found: _Found, tree: _modules.Tree | None) -> None:
        if self._found is None or not found.has_tensors_of(self._found):
            self.tensors, self.is_buffer = found.tensors(self._names, False), found.is_buffer
            self._found = found


class WritableBinding(Binding):
    """Weights that are filled in call after call.

    Attributes:
        is_direct: Whether to write `tensors` is all there is to it. If not, they need `fill`.
    """

    _rules = (*_modules.RULES, "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

    def __init__(self, weights: Weights, *, copies: bool) -> None:
        self._copies = copies
        self._own: _Found | None = None
        self.is_direct = True
        super().__init__(weights, None)

    def own(self) -> tuple[Any, ...]:
        """The tensors that the weights themselves hold, whatever `state_dict()` makes of them.
        The same object for as long as none is replaced."""
        if not self._parts.holds():
            self._relist()
        return self._own_values

    def _adopt(self, found: _Found, tree: _modules.Tree | None) -> None:
        own, is_direct = found.localised(), True
        if found.shards and not self._copies:
            raise InvalidError("copy=False cannot serve DTensors: their shards must be copied")
        if tree is None:
            owners: tuple[Any, ...] = (
                (self.weights,) if type(self.weights) in (dict, OrderedDict) else ()
            )
        else:
            owners = tuple(map(vars, tree.modules))
            is_direct = not _loading.has_load_code(tree)
            if not tree.is_plain:
                own = _Found.of(tree.own).localised()
                is_direct &= set(map(id, own.values)).issuperset(map(id, found.values))
        if (
            self._found is None
            or not found.has_tensors_of(self._found)
            or is_direct != self.is_direct
        ):
            self.tensors = found.tensors(self._names, self._copies and is_direct)
            self._found, self.is_buffer, self.is_direct = found, found.is_buffer, is_direct
        if self._own is None or not own.has_tensors_of(self._own):
            self._own, self._own_values = own, (*own.values, *own.wrappers)
        self._parts = _native.Watch(owners, _modules.PARTS if tree else (), tuple(own.attributes))
