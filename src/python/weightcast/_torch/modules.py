"""Lists the parameters and persistent buffers of a `torch.nn.Module`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .tensors import is_torch_tensor, loaded_torch

if TYPE_CHECKING:
    from .loader import Loader

# Children that wrappers leave out of the keys of state_dict(), though not of named_parameters().
_HIDDEN_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# The names under which wrappers keep a module, and which no model would give to a child.
WRAPPED_CHILDREN = ("_orig_mod", *_HIDDEN_CHILDREN)
_MAY_BE_WRAPPED = frozenset(("module", *WRAPPED_CHILDREN))

# The attributes of a module that hold its parts, and those that decide how it is saved and loaded.
PARTS = ("_parameters", "_buffers", "_modules")
SAVE_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
LOAD_HOOKS = (*SAVE_HOOKS, "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


class Tree:
    """A module with all below it, and its tensors, named as if there were no wrappers.

    Attributes:
        is_plain: Its `state_dict()` runs no code of its own, and so has just the tensors it holds.
        is_direct: A pull need do nothing but write these tensors.
        loader: What a pull must end with, if the module has load code.
    """

    def __init__(  # not a dataclass, which is slow to import
        self,
        modules: list[Any] | None = None,
        names: list[str] | None = None,
        values: list[Any] | None = None,
        is_buffer: bytearray | None = None,
        is_plain: bool = True,
        is_direct: bool = True,
        loader: Loader | None = None,
    ) -> None:
        self.modules = [] if modules is None else modules
        self.names = [] if names is None else names
        self.values = [] if values is None else values
        self.is_buffer = bytearray() if is_buffer is None else is_buffer
        self.is_plain, self.is_direct, self.loader = is_plain, is_direct, loader

    def add(self, name: str, value: Any, is_buffer: bool) -> None:
        self.names.append(name)
        self.values.append(value)
        self.is_buffer.append(is_buffer)

    @functools.cached_property
    def has_inference_tensors(self) -> bool:
        is_lazy = loaded_torch().nn.parameter.is_lazy
        return any(not is_lazy(tensor) and tensor.is_inference() for tensor in self.values)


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
    _walk(module, "", tree)
    tree.is_plain = _are_plain(tree.modules)
    return tree


def _walk(module: Any, prefix: str, tree: Tree) -> None:
    tree.modules.append(module)
    if parameters := module._parameters:
        for name, value in parameters.items():
            if value is not None:
                tree.add(prefix + name, value, False)
    if buffers := module._buffers:
        for name, value in buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                tree.add(prefix + name, value, True)
    if children := module._modules:
        for name, child in children.items():
            if child is not None:
                is_wrapped = name in _MAY_BE_WRAPPED and _is_wrapped(name, module)
                _walk(child, prefix if is_wrapped else f"{prefix}{name}.", tree)


def _is_wrapped(name: str, parent: Any) -> bool:
    if name == "module":
        nn = loaded_torch().nn
        return isinstance(parent, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    return name in WRAPPED_CHILDREN


def _are_plain(modules: list[Any]) -> bool:
    base, kinds = loaded_torch().nn.Module, set[Any](map(type, modules))
    return (
        all(
            kind.state_dict is base.state_dict
            and kind._save_to_state_dict is base._save_to_state_dict
            and kind.get_extra_state is base.get_extra_state
            for kind in kinds
        )
        and all(
            kind.__module__ in ("builtins", "collections")  # and so not TorchScript's
            for kind in {type(module._parameters) for module in modules}
        )
        and not any(module._state_dict_hooks or module._state_dict_pre_hooks for module in modules)
    )


def non_persistent_sets(owners: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, str, Any]]:
    """For each module's attributes, the owner, key and set that keep buffers from being saved.

    No watcher reports a change to a set, so the sets of modules without buffers are left out.
    """
    key = "_non_persistent_buffers_set"
    return ((owner, key, owner.get(key)) for owner in owners if owner.get("_buffers"))


def scripted_attributes(tree: Tree) -> Iterator[Any]:
    """Module, name and value, over and over, for TorchScript's modules, which have no dicts."""
    for module in () if tree.is_plain else tree.modules:
        for parts in module._parameters, module._buffers, module._modules:
            for name, value in () if isinstance(parts, dict) else parts.items():
                yield from (module, name, value)


def paths(root: Any) -> Iterator[Path]:
    """The module and all below it, parents first."""
    pending = [Path(root, "", "")]
    while pending:
        yield (path := pending.pop())
        module, key, name = path
        pending += [
            Path(
                child,
                key if part in _HIDDEN_CHILDREN else f"{key}{part}.",
                name if _is_wrapped(part, module) else f"{name}{part}.",
            )
            for part, child in module._modules.items()
            if child is not None
        ][::-1]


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
