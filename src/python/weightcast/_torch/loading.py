"""Finds a module's load code, which is whatever `load_state_dict` runs besides its own copying."""

from collections.abc import Iterator
from typing import Any

from .modules import Path, Tree, paths
from .tensors import loaded_torch

# Load code from these places takes only tensors with the module's own names and shapes. That of
# FSDP2 reshards first, which its `state_dict()` has done already.
_STRICT = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard.",
)

# Load code from these places has nothing to do when the tensors have those names and shapes.
_HARMLESS = (*_STRICT, "torch.nn.")


def _is_from(places: tuple[str, ...], code: Any) -> bool:
    code = getattr(code, "hook", code)  # PyTorch wraps each hook
    where = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
    return where.startswith(places)


def _outermost(tree: Tree, ignored: tuple[str, ...]) -> Iterator[Path]:
    """The modules with code, from other places than those, that sees tensors before they load."""
    root, last = tree.modules[0], None
    if not _is_from(ignored, type(root).load_state_dict):
        yield Path(root, "", "")
        return
    kinds: set[Any] = set(map(type, tree.modules))
    kinds = {kind for kind in kinds if not _is_from(ignored, kind._load_from_state_dict)}
    found = {
        id(module)
        for module in tree.modules
        if type(module) in kinds
        or (
            (hooks := module._load_state_dict_pre_hooks)
            and not all(_is_from(ignored, hook) for hook in hooks.values())
        )
    }
    for path in paths(root) if found else ():
        if id(path.module) in found and not (last and path.key.startswith(last.key)):
            yield (last := path)
            if not path.key:  # every other module is below this one
                return


def adapting_modules(tree: Tree) -> list[Path]:
    """The outermost modules whose load code might take other names or shapes than their own."""
    return list(_outermost(tree, _STRICT))


def prefixes_seen_first(tree: Tree) -> tuple[str, ...]:
    """The prefixes of the keys whose tensors load code sees, and may change, before they load."""
    return tuple(path.key for path in _outermost(tree, _HARMLESS))


def prefixes_with_extra_state(module: Any) -> set[str]:
    """The prefixes of the modules that have a `set_extra_state` of their own."""
    return {p.key for p in paths(module) if not _is_from(_HARMLESS, type(p.module).set_extra_state)}


def has_post_hooks(tree: Tree) -> bool:
    return any(module._load_state_dict_post_hooks for module in tree.modules)


def load(own: Tree, state: dict[str, Any]) -> None:
    torch, module = loaded_torch(), own.modules[0]
    if own.has_inference_tensors:
        with torch.inference_mode():
            module.load_state_dict(state)
    else:
        module.load_state_dict(state)
    torch.clear_autocast_cache()  # a hook may have run the model before it changed a weight
