"""Lists the parameters and persistent buffers of a `torch.nn.Module`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .tensors import is_torch_tensor, loaded_torch

# Children that wrappers leave out of the keys of state_dict(), though not of named_parameters().
_HIDDEN_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# The names under which wrappers keep a module, and which no model would give to a child.
WRAPPED_CHILDREN = ("_orig_mod", *_HIDDEN_CHILDREN)

# The attributes of a module that hold its parts, and those that decide how it is saved and loaded.
PARTS = ("_parameters", "_buffers", "_modules")
SAVE_HOOKS = ("_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks")
LOAD_HOOKS = (*SAVE_HOOKS, "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


@dataclass
class Tree:
    """A module with all below it, and its tensors, named as if there were no wrappers.

    Attributes:
        is_plain: Its `state_dict()` runs no code of its own, and so has just the tensors it holds.
        is_direct: A pull need do nothing but write these tensors.
        to_load: The module's own tensors and a state, if a pull must end with `load_state_dict`.
    """

    modules: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    is_buffer: bytearray = field(default_factory=bytearray)
    is_plain: bool = True
    is_direct: bool = True
    to_load: tuple[Tree, dict[str, Any]] | None = None

    def add(self, name: str, value: Any, is_buffer: bool) -> None:
        self.names.append(name)
        self.values.append(value)
        self.is_buffer.append(is_buffer)


class Path(NamedTuple):
    """A submodule, the prefix of its keys in the `state_dict()`, and that of its names here."""

    module: Any
    key: str
    name: str


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def walk(module: Any) -> Tree:
    """The tensors that a module holds, found without running any code of its own."""
    tree = Tree()
    _walk(module, "", tree, loaded_torch().nn)
    return tree


def _is_plain(module: Any, base: Any) -> bool:
    kind = type(module)
    return (
        kind.state_dict is base.state_dict
        and kind._save_to_state_dict is base._save_to_state_dict
        and kind.get_extra_state is base.get_extra_state
        and type(module._parameters).__module__ in ("builtins", "collections")  # not TorchScript's
        and not module._state_dict_hooks
        and not module._state_dict_pre_hooks
    )


def _is_wrapped(name: str, parent: Any, nn: Any) -> bool:
    if name == "module":
        return isinstance(parent, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return name in WRAPPED_CHILDREN


def _walk(module: Any, prefix: str, tree: Tree, nn: Any) -> None:
    tree.modules.append(module)
    tree.is_plain = tree.is_plain and _is_plain(module, nn.Module)
    for name, value in module._parameters.items():
        if value is not None:
            tree.add(prefix + name, value, False)
    for name, value in module._buffers.items():
        if value is not None and name not in module._non_persistent_buffers_set:
            tree.add(prefix + name, value, True)
    for name, child in module._modules.items():
        if child is not None:
            _walk(child, prefix if _is_wrapped(name, module, nn) else f"{prefix}{name}.", tree, nn)


def scripted_attributes(tree: Tree) -> Iterator[Any]:
    """Module, name and value, over and over, for TorchScript's modules, which have no dicts."""
    for module in () if tree.is_plain else tree.modules:
        for parts in module._parameters, module._buffers, module._modules:
            for name, value in () if isinstance(parts, dict) else parts.items():
                yield from (module, name, value)


def paths(module: Any, key: str = "", name: str = "") -> Iterator[Path]:
    """The module and all below it, parents first."""
    yield Path(module, key, name)
    for part, child in module._modules.items():
        if child is not None:
            yield from paths(
                child,
                key if part in _HIDDEN_CHILDREN else f"{key}{part}.",
                name if _is_wrapped(part, module, loaded_torch().nn) else f"{name}{part}.",
            )


def state_names(module: Any, state: dict[str, Any]) -> dict[str, str]:
    """Each key of a `state_dict()` that has a value to send, and its name without the wrappers."""
    prefixes, names = {path.key: path.name for path in paths(module)}, {}
    for key, value in state.items():
        if value is not None or not is_extra_state(key):
            end = key.rfind(".")
            while key[: end + 1] not in prefixes:  # up to the innermost submodule that it names
                end = key.rfind(".", 0, end)
            names[key] = prefixes[key[: end + 1]] + key[end + 1 :]
    return names


def memory_of(value: Any) -> int | None:
    """The address of a tensor's storage."""
    try:
        return int(value.untyped_storage().data_ptr()) if is_torch_tensor(value) else None
    except (RuntimeError, ValueError):  # it has none, which its export will explain
        return None


def memories(values: Iterable[Any]) -> set[int]:
    return set(filter(None, map(memory_of, values)))


def list_state(own: Tree) -> Tree:
    """The entries of the module's `state_dict()`. A tensor that a hook computes is a buffer only if
    it has a buffer's name or memory. Extra state counts as a buffer."""
    if own.is_plain:
        return own
    module, tree = own.modules[0], Tree(own.modules, is_plain=False)
    state = module.state_dict(keep_vars=True)
    is_buffer = dict(zip(map(id, own.values), own.is_buffer, strict=True))
    buffer_names = set(itertools.compress(own.names, own.is_buffer))
    buffer_memory = None
    for key, name in state_names(module, state).items():
        if id(value := state[key]) in is_buffer:
            tree.add(name, value, bool(is_buffer[id(value)]))
            continue
        if buffer_memory is None:
            buffer_memory = memories(module.buffers()) - memories(module.parameters())
        is_exact = name in buffer_names or is_extra_state(key) or memory_of(value) in buffer_memory
        tree.add(name, value, is_exact)
    return tree
