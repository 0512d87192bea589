"""Finds the model of transformers inside wrappers, and copies modules without their tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from weightcast import InvalidError, InvalidTypeError

from ._releases import PreTrainedModel

# The children in which torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_CONTAINERS = (dict, OrderedDict, list, set)


def unwrapped(module: Any) -> Any:
    """The module inside any wrappers of PyTorch's."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    inner = next((child for name, child in module.named_children() if name in _WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def own_class(module: Any) -> Any:
    """Its class from before FSDP2 replaced that. transformers finds conversions by the class."""
    modules = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return next(kind for kind in modules if not issubclass(kind, FSDPModule))


def rebuilt(module: Any, choose: Callable[[Any, str], Any] | None = None, prefix: str = "") -> Any:
    """A copy of a tree of modules that shares their tensors, and has no wrappers of PyTorch's.

    Args:
        choose: Gives the module to copy in the place of the one that has that prefix.
    """
    module = unwrapped(module)
    if choose and (chosen := choose(module, prefix)) is not module:
        return rebuilt(chosen, choose, prefix)
    made = object.__new__(own_class(module))
    vars(made).update(
        {k: v.copy() if type(v) in _CONTAINERS else v for k, v in vars(module).items()}
    )
    done: set[str] = set()
    # A child that has two names is listed under the second only once the first has been replaced.
    while left := [(name, child) for name, child in made.named_children() if name not in done]:
        for name, child in left:
            made.add_module(name, rebuilt(child, choose, f"{prefix}{name}."))
            done.add(name)
    return made


def pretrained_model(model: object) -> Any:
    """The model of transformers, inside the wrappers of PyTorch and PEFT."""
    inner = unwrapped(model) if isinstance(model, nn.Module) else model
    if not isinstance(inner, PreTrainedModel) and hasattr(inner, "get_base_model"):
        inner = unwrapped(inner.get_base_model())
    if not isinstance(inner, PreTrainedModel):
        raise InvalidTypeError(
            f"expected a model of transformers or a PeftModel around one, not a "
            f"{type(inner).__name__}"
        )
    return inner


def require_unflattened(model: object) -> None:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        is_zero_3 = any(hasattr(p, "ds_id") for p in module.parameters(recurse=False))
        if is_zero_3 or isinstance(module, FullyShardedDataParallel):
            raise InvalidError(
                "FSDP1 and ZeRO-3 flatten a model's tensors: shard it with fully_shard instead"
            )


def require_convertible(model: Any) -> None:
    kinds = set(map(type, model.parameters()))
    if getattr(model, "hf_quantizer", None) or kinds - {nn.Parameter, torch.Tensor, DTensor}:
        raise InvalidError(
            "the model is quantised, so its weights can be neither converted nor merged; if it "
            "has an adapter, pass adapter=True"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InvalidError(f"tensor {name!r} is on the meta device, perhaps through offloading")


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    if isinstance(tensor, DTensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor of that shape and dtype, without data."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def on_mesh_device(tensor: DTensor) -> Any:
    """FSDP2 may have offloaded the shard to the CPU, where the mesh's collectives cannot run."""
    return tensor.detach().to(tensor.device_mesh.device_type)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor. For a DTensor this is collective."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    whole: torch.Tensor = on_mesh_device(tensor).full_tensor()
    return whole
