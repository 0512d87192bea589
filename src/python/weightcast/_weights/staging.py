"""Decides which tensors a pull writes, so that a module ends up as after `load_state_dict`.

Most tensors are written in place, and `load_state_dict` is either not called or finds nothing to
copy there. A tensor is staged, which is to say that it arrives in a temporary one, if load code
will see it first. That includes tensors whose names or shapes only the load code can make fit.
"""

import weakref
from collections.abc import Hashable
from typing import Any, TypeAlias

from .._errors import InvalidError
from .._torch import loading, modules
from .._torch.copying import copy_module
from .._torch.loader import Loader
from .._torch.modules import Path, Tree
from .._torch.tensors import (
    QUANTISING_ADVICE,
    blank_like,
    is_torch_tensor,
    loaded_torch,
    view_of,
    wraps_tensors,
)
from .names import Names
from .trees import TensorInfo

_State: TypeAlias = dict[str, Any]

# For keys of a `state_dict()`, what the channel has in their place, or None if it has nothing.
_Changes: TypeAlias = dict[str, TensorInfo | None]

# The changes that each module was last tried with, and whether it took them.
_trials: weakref.WeakKeyDictionary[Any, tuple[_Changes, bool]] = weakref.WeakKeyDictionary()


def list_destination(prefix: str, own: Tree, names: Names) -> Tree:
    """What to write for a module whose tensors' names will get this prefix."""
    adapting, has_post_hooks = loading.adapting_modules(own), loading.has_post_hooks(own)
    if own.is_plain and not adapting and not has_post_hooks:
        return own
    module = own.modules[0]
    state = module.state_dict(keep_vars=True)
    own = own if own.is_plain else modules.walk(module)  # FSDP2's hook has swapped the parameters
    keys = modules.state_names(module, state)
    renamed = names.renamed(tuple(prefix + name for name in keys.values()))
    filled = {key: name for key, name in zip(keys, renamed, strict=True) if name is not None}
    left_out = [state[key] for key in keys if key not in filled]
    if adapted := adapting and _adapt(prefix, adapting, state, filled, names):
        keys = modules.state_names(module, state)
        filled = {key: name for key, name in filled.items() if key not in adapted}
    seen_first = loading.prefixes_seen_first(own) if adapting else ()
    staged = _keys_to_stage(own, {key: state[key] for key in filled}, seen_first)
    _stage(state, staged)
    must_load = bool(adapted or staged or seen_first or has_post_hooks)
    values = [state[key] for key in keys]
    is_direct = not must_load and set(map(id, own.values)).issuperset(map(id, values))
    return Tree(
        own.modules,
        list(keys.values()),
        values,
        bytearray(len(values)),
        own.is_plain,
        is_direct,
        Loader(own, state, left_out) if must_load else None,
    )


def _keys_to_stage(own: Tree, state: _State, seen_first: tuple[str, ...]) -> list[str]:
    """The entries that load code will see. Any other must be one of the module's own tensors."""
    module, keys = own.modules[0], []
    own_ids, own_memory = set(map(id, own.values)), None
    extra = {key: key[: key.rfind(".") + 1] for key in state if modules.is_extra_state(key)}
    setters = loading.prefixes_with_extra_state(module) if extra else ()
    for key, value in state.items():
        if key.startswith(seen_first) or extra.get(key) in setters:
            keys.append(key)
        elif is_torch_tensor(value) and id(value) not in own_ids and value.numel():
            own_memory = own_memory or modules.memories((*module.parameters(), *module.buffers()))
            if modules.memory_of(value) not in own_memory:
                raise _unloadable(own, key)
    return keys


def _unloadable(own: Tree, key: str) -> InvalidError:
    if modules.state_names(own.modules[0], {key: ()})[key] in own.names:
        advice = "pull into the state_dict(), then load that"
    else:
        advice = f"if the layer is quantised, {QUANTISING_ADVICE}; if not, leave it out by rename="
    return InvalidError(
        f"tensor {key!r} is made by state_dict() and is no parameter or buffer, and the module has "
        f"no code to load it: {advice}"
    )


def _stage(state: _State, keys: list[str]) -> None:
    """Puts temporary tensors in the place of those entries and of all that are tied to them."""
    views = {key: view_of(v) for key, v in state.items() if is_torch_tensor(v)} if keys else {}
    staged = {views[key] for key in keys if key in views}
    blanks: dict[Hashable, Any] = {}
    for key, view in views.items():
        if view in staged:
            if view not in blanks:
                blanks[view] = blank_like(state[key])
            state[key] = blanks[view]


def _adapt(
    prefix: str, adapting: list[Path], state: _State, filled: dict[str, str], names: Names
) -> set[str]:
    """Gives the state the channel's names and shapes, below each module that takes them.

    Returns the keys that it changed. What no module takes stays, for the library to report.
    """
    stored_as = dict(zip(filled, names.match(tuple(filled.values())), strict=True))
    misfits = _misfits(state, stored_as, names)
    unclaimed = names.stored.keys() - stored_as.values() if names.rename is None else set()
    wrappers = tuple(f"{n}." for key, n in stored_as.items() if wraps_tensors(type(state[key])))
    extra = sorted(name for name in unclaimed if not name.startswith(wrappers))
    adapted: set[str] = set()
    for path in adapting if misfits or (extra and not names.is_subset) else ():
        changes = {key: info for key, info in misfits.items() if key.startswith(path.key)}
        if None in changes.values() or not names.is_subset:
            below = (name for name in extra if name.startswith(prefix + path.name))
            changes |= {path.key + n[len(prefix + path.name) :]: names.stored[n] for n in below}
        if changes and (not names.is_open or _takes(path, changes)):
            _apply(changes, state)
            adapted.update(changes)
    return adapted


def _misfits(state: _State, stored_as: dict[str, str], names: Names) -> _Changes:
    """The entries whose names or shapes the channel lacks. Before there is a channel, those are the
    entries that have no shape yet."""
    is_lazy = loaded_torch().nn.parameter.is_lazy
    changes: _Changes = {}
    absent = []
    for key, name in stored_as.items():
        value, info = state[key], names.stored.get(name)
        if not is_torch_tensor(value) or wraps_tensors(type(value)):
            continue
        if info is None and names.is_open:
            absent.append(key)
        elif is_lazy(value) or (info is not None and value.shape != info.shape):
            dtype = str(value.dtype).removeprefix("torch.")
            changes[key] = TensorInfo(() if info is None else info.shape, dtype)
    if absent:  # one that is tied to a stored tensor is filled with that
        present = (state[key] for key, name in stored_as.items() if name in names.stored)
        views = {view_of(v) for v in present if is_torch_tensor(v)}
        changes |= {key: None for key in absent if view_of(state[key]) not in views}
    return changes


def _apply(changes: _Changes, state: _State) -> None:
    torch = loaded_torch()
    near = next((value for value in state.values() if is_torch_tensor(value)), None)
    for key, info in changes.items():
        device = getattr(state.pop(key, near), "device", None)
        if info is not None:
            state[key] = torch.zeros(info.shape, dtype=getattr(torch, info.dtype), device=device)


def _takes(path: Path, changes: _Changes) -> bool:
    """Tries the changes on a copy of the module, so that a refusal leaves the module as it was."""
    if (trial := _trials.get(path.module)) is None or trial[0] != changes:
        try:
            made = copy_module(path.module, {})
            state = made.state_dict()  # which has the metadata that load code reads
            _apply({key.removeprefix(path.key): info for key, info in changes.items()}, state)
            loading.load(modules.walk(made), state)
            trial = changes, True
        except InvalidError:  # its load code would act on the original, so only the pull can tell
            trial = changes, True
        except Exception:
            trial = changes, False
        _trials[path.module] = trial
    return trial[1]
