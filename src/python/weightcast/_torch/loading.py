"""Fills a module whose own code has a say in `load_state_dict`, by calling that.

Code that runs before a tensor is copied may change it, so the tensors below such code arrive in
temporary ones. All others are filled in place, and `load_state_dict` finds nothing to copy there.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

from .. import _native
from .._errors import InvalidError
from .._weights.names import is_extra_state
from .modules import Tree, memories, memory_of, paths, walk
from .tensors import is_torch_tensor, loaded_torch, view_of, wraps_tensors

# The load code of PyTorch's own layers only renames keys and upgrades old checkpoints.
# That of FSDP2 reshards first, which its `state_dict()` has done already.
_HARMLESS = (
    "torch.nn.",
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard.",
)


def _matters(code: Any) -> bool:
    code = getattr(code, "hook", code)  # PyTorch wraps each hook
    where = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
    return not where.startswith(_HARMLESS)


def _runs_before(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks.values()
    return _matters(type(module)._load_from_state_dict) or any(map(_matters, hooks))


def has_load_code(tree: Tree) -> bool:
    return _matters(type(tree.modules[0]).load_state_dict) or any(
        module._load_state_dict_post_hooks or _runs_before(module) for module in tree.modules
    )


def keys_to_stage(module: Any, state: dict[str, Any]) -> list[str]:
    """The entries that the module's own code will see.

    Raises:
        InvalidError: Another entry is computed, so that nothing would take it into the module.
    """
    if _matters(type(module).load_state_dict):
        return list(state)
    found = list(paths(module))
    below = tuple(path.key for path in found if _runs_before(path.module))
    setters = {path.key for path in found if _matters(type(path.module).set_extra_state)}
    own = list(itertools.chain(module.parameters(), module.buffers()))
    own_ids, own_memory, keys = set(map(id, own)), memories(own), []
    for key, value in state.items():
        if key.startswith(below) or (is_extra_state(key) and key[: key.rfind(".") + 1] in setters):
            keys.append(key)
        elif is_torch_tensor(value) and not (
            id(value) in own_ids or not value.numel() or memory_of(value) in own_memory
        ):
            raise InvalidError(
                f"tensor {key!r} is made by state_dict() and is no parameter or buffer, and the "
                "module has no code to load it: pull into the state_dict(), then load that"
            )
    return keys


def blank_like(tensor: Any) -> Any:
    """A tensor subclass is cloned, which is the one way to make another that all of them have."""
    tensor = tensor.detach()
    return tensor.clone() if wraps_tensors(type(tensor)) else loaded_torch().empty_like(tensor)


def stage(state: dict[str, Any], keys: list[str]) -> None:
    """Puts temporary tensors in the place of those entries and of their ties."""
    views = {key: view_of(value) for key, value in state.items() if is_torch_tensor(value)}
    staged = {views[key] for key in keys if key in views}
    blanks: dict[Hashable, Any] = {}
    for key, view in views.items():
        if view in staged:
            if view not in blanks:
                blanks[view] = blank_like(state[key])
            state[key] = blanks[view]


def require_writable(tree: Tree) -> None:
    """`load_state_dict` would crash on a parameter that points into a slot."""
    for name, value in zip(tree.own.names, tree.own.values, strict=True):
        if _native.is_pinned(memory_of(value) or 0):
            raise InvalidError(f"tensor {name!r} is a view of a channel's slot, which is read-only")


def load(tree: Tree, state: dict[str, Any]) -> None:
    torch = loaded_torch()
    if any(value.is_inference() for value in tree.own.values):
        with torch.inference_mode():
            tree.modules[0].load_state_dict(state)
    else:
        tree.modules[0].load_state_dict(state)
    torch.clear_autocast_cache()  # a hook may have run the model before it changed a weight


def reload(module: Any) -> None:
    """Runs the load code of a module whose tensors have been filled behind its back."""
    tree = walk(module)
    if has_load_code(tree):
        state = module.state_dict()
        state.update({key: v.clone() for key, v in state.items() if is_torch_tensor(v)})
        load(tree, state)
