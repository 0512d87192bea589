"""The private names of PyTorch that the plug-in needs. It may not import weightcast's own."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "children_of", "copy_module", "is_persistent"]


def is_persistent(layer: torch.nn.Module, buffer: str) -> bool:
    return buffer not in layer._non_persistent_buffers_set


def children_of(layer: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, it gives a child under each of its names."""
    return {name: child for name, child in layer._modules.items() if child is not None}


def copy_module(
    layer: torch.nn.Module,
    copy: torch.nn.Module,
    parameters: dict[str, torch.Tensor],
    buffers: dict[str, torch.Tensor],
    children: dict[str, Any],
) -> None:
    """Makes a bare instance a shallow copy of the layer. It has just these parameters, and these
    buffers and children in place of the layer's."""
    vars(copy).update(
        vars(layer),
        _parameters={name: None for name, p in layer._parameters.items() if p is None} | parameters,
        _buffers=layer._buffers | buffers,
        _modules=layer._modules | children,
    )
