"""Lists the parameters and persistent buffers of a `torch.nn.Module`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from ._errors import InvalidError
from ._frameworks import is_torch_tensor, loaded_torch
from ._names import unwrapped

# The attributes of a plain module that decide its state_dict().
CONTAINERS = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
)


@dataclass
class Listing:
    """A module's tensors in the order of its `state_dict()`, named as if it had no wrappers."""

    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    is_buffer: bytearray = field(default_factory=bytearray)
    # Each submodule's __dict__; none if code of the model's own has a say in the listing.
    owners: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, value: Any, is_buffer: bool) -> None:
        self.names.append(name)
        self.values.append(value)
        self.is_buffer.append(is_buffer)


def list_tensors(module: Any, writable: bool) -> Listing:
    listing = Listing()
    if _walk(module, "", listing, loaded_torch().nn):
        return listing
    return _list_state_dict(module, writable)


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


def _walk(module: Any, prefix: str, listing: Listing, nn: Any) -> bool:
    """False as soon as a submodule is not plain."""
    if not _is_plain(module, nn.Module):
        return False
    listing.owners.append(vars(module))
    for name, value in module._parameters.items():
        if value is not None:
            listing.add(prefix + name, value, False)
    for name, value in module._buffers.items():
        if value is not None and name not in module._non_persistent_buffers_set:
            listing.add(prefix + name, value, True)
    for name, child in module._modules.items():
        is_wrapped = name == "_orig_mod" or (
            name == "module"
            and isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        )
        path = prefix if is_wrapped else f"{prefix}{name}."
        if child is not None and not _walk(child, path, listing, nn):
            return False
    return True


def _list_state_dict(module: Any, writable: bool) -> Listing:
    state = module.state_dict(keep_vars=True)
    if writable:
        _require_own_memory(module, state)
    parameters = {id(parameter) for parameter in module.parameters()}
    listing = Listing()
    for name, value in zip(unwrapped(tuple(state)), state.values(), strict=True):
        listing.add(name, value, id(value) not in parameters)
    return listing


def _memory(tensor: Any) -> int | None:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, ValueError):  # it has none, which its export will explain
        return None


def _require_own_memory(module: Any, state: dict[str, Any]) -> None:
    """What a hook computes may be a copy, and filling that would change nothing."""
    own = set(map(_memory, itertools.chain(module.parameters(), module.buffers())))
    for name, value in state.items():
        if is_torch_tensor(value) and _memory(value) not in own:
            raise InvalidError(
                f"tensor {name!r} is made by state_dict() and is no parameter or buffer, so it "
                "cannot be filled in place: pull into the state_dict(), then load_state_dict() it"
            )
