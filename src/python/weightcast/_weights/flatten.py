"""Turns weights into the extension's `Tensors`, and keeps that true to it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol, TypeAlias, TypeVar

from .. import _native
from .._errors import InvalidError, InvalidTypeError
from .._jax import is_jax_array
from .._torch import loading as _loading
from .._torch import modules as _modules
from .._torch.dtensors import WHOLE, dtensor_types, split
from .._torch.tensors import is_module, is_module_type, wraps_tensors
from .names import Names, is_extra_state, unwrapped
from .trees import Leaves, TensorInfo

T = TypeVar("T")


class _Module(Protocol):
    """A `torch.nn.Module`, for type checkers that have no PyTorch."""

    def named_parameters(self) -> Any: ...


# A type checker cannot know a JAX pytree, which may be of any class: cast that to a Mapping.
Weights: TypeAlias = _Module | Mapping[Any, Any] | Sequence[Any] | Callable[[], Any]

# Lists a module's tensors, given the prefix that their names will get.
_ListModule: TypeAlias = Callable[[str, _modules.Tree], _modules.Listing]

_UNTIED = 2  # WCAST_TENSOR_UNTIED. A buffer's 1 is WCAST_TENSOR_EXACT.


def describe(layout: Iterable[tuple[str, tuple[int, ...], str]]) -> dict[str, TensorInfo]:
    return {name: TensorInfo(shape, dtype) for name, shape, dtype in layout}


class _Found:
    """What weights hold at one moment, with the inner tensors of subclasses in their place.

    Attributes:
        keys, values, is_buffer: What travels. `is_buffer` is None if nothing is known to be one.
        flags: The library's for each value, or None for none.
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
        self.flags = self.is_buffer

    def untie(self, rebound: Iterable[Any]) -> None:
        """Arrays that get replaced, as JAX's all do, may begin as one: a network and its target."""
        ids = set(map(id, rebound))
        self.flags = bytes(
            is_buffer | (_UNTIED if id(value) in ids or is_jax_array(value) else 0)
            for value, is_buffer in zip(
                self.values, self.is_buffer or bytes(len(self.values)), strict=True
            )
        )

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
                attribute = self.values[i].__tensor_flatten__()[0][0]
                self.wrappers.append(value)
                self.attributes += value, attribute, getattr(value, attribute)
        self.values, self.shards = tuple(values), b"".join(shards)
        return self

    @classmethod
    def of(cls, listing: _modules.Listing) -> _Found:
        return cls(listing.names, listing.values, bytes(listing.is_buffer))

    def tensors(self, names: Names, writable: bool) -> _native.Tensors:
        keys = names.match(self.keys)
        return _native.Tensors(
            keys, self.values, self.flags, writable, tuple(self.wrappers), self.shards
        )

    def has_tensors_of(self, other: _Found) -> bool:
        return (
            self.keys == other.keys
            and self.is_buffer == other.is_buffer
            and self.shards == other.shards
            and all(map(operator.is_, self.values, other.values))
            and list(map(id, self.wrappers)) == list(map(id, other.wrappers))
        )


class _Survey:
    """The leaves of some weights, and what each module among them holds."""

    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self.trees: dict[int, _modules.Tree] = {}  # by the module's place among the leaves
        if any(map(is_module_type, set(map(type, leaves.values)))):
            self.trees = {i: _modules.walk(v) for i, v in enumerate(leaves.values) if is_module(v)}

    def require_writable(self) -> None:
        if self.leaves.computed is not None:
            raise InvalidError(
                f"{self.leaves.computed!r} is a lazy stack, whose tensors are made when asked for, "
                "so it cannot be filled in place: use its contiguous(), or read()"
            )

    def listing(self, list_module: _ListModule) -> _modules.Listing:
        """All of the tensors, under their own names."""
        names, values = self.leaves.names, self.leaves.values
        if names == [None] and self.trees:
            return list_module("", self.trees[0])
        listing = _modules.Listing()
        for i, (name, value) in enumerate(zip(names, values, strict=True)):
            if i in self.trees:
                listing.extend(f"{name}.", list_module(f"{name}.", self.trees[i]))
            else:
                listing.add(name, value, False)
        return listing

    def find(self, names: Names, list_module: _ListModule) -> _Found:
        """What travels."""
        keys, values, is_buffer = tuple(self.leaves.names), self.leaves.values, None
        if self.trees:
            listing = self.listing(list_module)
            keys, values, is_buffer = tuple(listing.names), listing.values, bytes(listing.is_buffer)
        self.leaves.require_distinct(keys)
        if names.rename is not None:
            renamed = names.renamed(keys)
            travels = [name is not None for name in renamed]
            keys, values = tuple(n for n in renamed if n is not None), [*compress(values, travels)]
            is_buffer = is_buffer and bytes(compress(is_buffer, travels))
        elif not names.is_open and not self.trees:
            keys = unwrapped(keys)
        found = _Found(keys, values, is_buffer)
        if not names.is_open:
            found.untie(self.leaves.values if self.leaves.are_rebound else ())
        return found

    def watch(self, keys: tuple[str, ...] | None, found: _Found) -> _native.Watch:
        """Notices a change in the containers, or under those keys of a module. With None it never
        holds."""
        modules = tuple(vars(module) for tree in self.trees.values() for module in tree.modules)
        containers = tuple(self.leaves.containers or ())
        return _native.Watch(modules, keys, containers, tuple(found.attributes))

    @property
    def is_plain(self) -> bool:
        return all(tree.is_plain for tree in self.trees.values())


def _list_own(_: str, tree: _modules.Tree) -> _modules.Listing:
    return tree.own


def _list_state(_: str, tree: _modules.Tree) -> _modules.Listing:
    if tree.is_plain:
        return tree.own
    module = tree.modules[0]
    return _modules.list_state(module, tree.own, module.state_dict(keep_vars=True))


def tensors_of(weights: Weights, names: Names) -> _native.Tensors:
    """Sources for one call. Without a channel, they get the names that a new one would."""
    return _Survey(Leaves(weights)).find(names, _list_state).tensors(names, False)


def fill(weights: Any, names: Names, write: Callable[[_native.Tensors], T]) -> T:
    """Has `write` fill all of the weights, with the effect of `load_state_dict` on each module."""
    to_load = []

    def list_staged(prefix: str, tree: _modules.Tree) -> _modules.Listing:
        has_load_code = _loading.has_load_code(tree)
        if tree.is_plain and not has_load_code:
            return tree.own
        _loading.require_writable(tree)
        module = tree.modules[0]
        state = module.state_dict(keep_vars=True)
        listing = _modules.list_state(module, tree.own, state)
        listed = [k for k, v in state.items() if v is not None or not is_extra_state(k)]
        renamed = names.renamed(tuple(prefix + name for name in listing.names))
        filled = {k: state[k] for k, name in zip(listed, renamed, strict=True) if name is not None}
        if staged := _loading.keys_to_stage(module, filled):
            _loading.stage(state, staged)
            listing.values = [state[key] for key in listed]
        if staged or has_load_code:
            to_load.append((tree, state))
        return listing

    survey = _Survey(Leaves(weights))
    survey.require_writable()
    result = write(survey.find(names, list_staged).localised().tensors(names, True))
    for tree, state in to_load:
        _loading.load(tree, state)
    return result


class Binding:
    """Weights that an object uses in call after call.

    Attributes:
        tensors: What `current` gave last.
        is_buffer: Which of those are buffers, if that is known.
    """

    _rules: tuple[str, ...] = _modules.RULES

    def __init__(self, weights: Weights, names: Names) -> None:
        self.weights = weights
        self._names = names
        self._found: _Found | None = None
        self._relist(Leaves(weights))

    def use(self, names: Names) -> None:
        """Names the tensors as that channel does from now on."""
        self._names, self._found = names, None
        self._relist(self._leaves)

    def current(self) -> _native.Tensors:
        """The weights as they are now. The same object for as long as no tensor is replaced."""
        if self._leaves.containers is None or not self._watch.holds():
            self._look_again(self._watch)
        return self.tensors

    def _look_again(self, watch: _native.Watch) -> None:
        """For a watch that no longer holds, or that cannot see all of the containers."""
        leaves = Leaves(self.weights)
        if not (leaves.are(self._leaves) and watch.holds()):
            self._relist(leaves)

    def _relist(self, leaves: Leaves) -> None:
        survey = _Survey(leaves)
        found = survey.find(self._names, _list_state)
        self._adopt(found, survey)
        self._leaves = leaves
        self._watch = survey.watch(_modules.PARTS + self._rules if survey.is_plain else None, found)

    def _adopt(self, found: _Found, survey: _Survey) -> None:
        if self._found is None or not found.has_tensors_of(self._found):
            self.tensors, self.is_buffer = found.tensors(self._names, False), found.is_buffer
            self._found = found


class WritableBinding(Binding):
    """Weights that are filled in call after call.

    Attributes:
        is_direct: Whether to write `tensors` is all there is to it. If not, they need `fill`.
        last_own: What `own` gave last, or would give straight after `current`.
    """

    _rules = (*_modules.RULES, "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

    def __init__(self, weights: Weights, names: Names, *, copies: bool) -> None:
        self._copies = copies
        self._own: _Found | None = None
        self.is_direct = True
        super().__init__(weights, names)

    def own(self) -> tuple[Any, ...]:
        """The tensors that the weights themselves hold, whatever `state_dict()` makes of them.
        The same object for as long as none is replaced."""
        if self._leaves.containers is None or not self._parts.holds():
            self._look_again(self._parts)
        return self.last_own

    def _adopt(self, found: _Found, survey: _Survey) -> None:
        survey.require_writable()
        if not self._copies and len(survey.trees) < len(survey.leaves.values):
            raise InvalidTypeError("copy=False needs a torch.nn.Module; for tensors use snapshot()")
        own = found.localised()
        if found.shards and not self._copies:
            raise InvalidError("copy=False cannot serve DTensors: their shards must be copied")
        is_direct = not any(map(_loading.has_load_code, survey.trees.values()))
        if not survey.is_plain:
            own = _Found.of(survey.listing(_list_own)).localised()
            is_direct &= set(map(id, own.values)).issuperset(map(id, found.values))
        if (
            self._found is None
            or not found.has_tensors_of(self._found)
            or is_direct != self.is_direct
        ):
            self.tensors = found.tensors(self._names, self._copies and is_direct)
            self._found, self.is_buffer, self.is_direct = found, found.is_buffer, is_direct
        if self._own is None or not own.has_tensors_of(self._own):
            self._own, self.last_own = own, (*own.values, *own.wrappers)
        self._parts = survey.watch(_modules.PARTS, own)
