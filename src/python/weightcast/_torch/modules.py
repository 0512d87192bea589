"""Lists the parameters and persistent buffers of a `torch.nn.Module`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._weights.names import HIDDEN_CHILDREN, is_extra_state
from .tensors import is_torch_tensor, loaded_torch

# The attributes of a module that hold its parts, and the others that decide its state_dict().
PARTS = ("_parameters", "_buffers", "_modules")
RULES = ("_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks")


@dataclass
class Listing:
    """Tensors in the order of a `state_dict()`, named as if there were no wrappers."""

    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    is_buffer: bytearray = field(default_factory=bytearray)

    def add(self, name: str, value: Any, is_buffer: bool) -> None:
        self.names.append(name)
        self.values.append(value)
        self.is_buffer.append(is_buffer)

    def extend(self, prefix: str, other: Listing) -> None:
        self.names += [prefix + name for name in other.names]
        self.values += other.values
        self.is_buffer += other.is_buffer


@dataclass
class Tree:
    """What a module holds, found without running any code of its own."""

    own: Listing = field(default_factory=Listing)
    modules: list[Any] = field(default_factory=list)
    is_plain: bool = True  # its state_dict() is `own`


class Path(NamedTuple):
    """A submodule, the prefix of its keys in the `state_dict()`, and that of its names here."""

    module: Any
    key: str
    name: str


def walk(module: Any) -> Tree:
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
    return name == "_orig_mod" or name in HIDDEN_CHILDREN


def _walk(module: Any, prefix: str, tree: Tree, nn: Any) -> None:
    tree.modules.append(module)
    tree.is_plain = tree.is_plain and _is_plain(module, nn.Module)
    for name, value in module._parameters.items():
        if value is not None:
            tree.own.add(prefix + name, value, False)
    for name, value in module._buffers.items():
        if value is not None and name not in module._non_persistent_buffers_set:
            tree.own.add(prefix + name, value, True)
    for name, child in module._modules.items():
        if child is not None:
            _walk(child, prefix if _is_wrapped(name, module, nn) else f"{prefix}{name}.", tree, nn)


def paths(module: Any, key: str = "", name: str = "") -> Iterator[Path]:
    """The module and all below it, parents first."""
    yield Path(module, key, name)
    for part, child in module._modules.items():
        if child is not None:
            yield from paths(
                child,
                key if part in HIDDEN_CHILDREN else f"{key}{part}.",
                name if _is_wrapped(part, module, loaded_torch().nn) else f"{name}{part}.",
            )


def _name_of(key: str, prefixes: dict[str, str]) -> str:
    """A key without the wrappers on the way to the innermost submodule that it names."""
    end = key.rfind(".")
    while key[: end + 1] not in prefixes:
        end = key.rfind(".", 0, end)
    return prefixes[key[: end + 1]] + key[end + 1 :]


def memory_of(value: Any) -> int | None:
    """The address of a tensor's storage."""
    try:
        return int(value.untyped_storage().data_ptr()) if is_torch_tensor(value) else None
    except (RuntimeError, ValueError):  # it has none, which its export will explain
        return None


def memories(values: Iterable[Any]) -> set[int]:
    return set(filter(None, map(memory_of, values)))


def list_state(module: Any, own: Listing, state: dict[str, Any]) -> Listing:
    """The entries of the module's `state_dict()`. What a hook computes is a buffer only if it has
    a buffer's name or memory; extra state counts as one."""
    prefixes = {path.key: path.name for path in paths(module)}
    is_buffer = dict(zip(map(id, own.values), own.is_buffer, strict=True))
    buffer_names = set(itertools.compress(own.names, own.is_buffer))
    buffer_memory = None
    listing = Listing()
    for key, value in state.items():
        name = _name_of(key, prefixes)
        if id(value) in is_buffer:
            listing.add(name, value, bool(is_buffer[id(value)]))
        elif value is not None or not is_extra_state(key):
            if buffer_memory is None:
                buffer_memory = memories(module.buffers()) - memories(module.parameters())
            exact = name in buffer_names or is_extra_state(key) or memory_of(value) in buffer_memory
            listing.add(name, value, exact)
    return listing
