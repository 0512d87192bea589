"""What is particular to the experts of a mixture: how ranks slice them, and their padding.

Many kernels need experts that are wider than the checkpoint's. No tensor fills that padding, and
its size depends on the kernel and the rank, so a count of elements cannot show a missing tensor.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts


def reads_the_end(layer: torch.nn.Module) -> bool | None:
    """Whether this rank reads the end of the layer's tensors, or None if it holds no experts.

    Experts are sliced over the ranks of data parallelism too, or else dealt out whole.
    """
    if not isinstance(layer, RoutedExperts):
        return None
    ranks = layer.moe_config.moe_parallel_config
    return bool(not ranks.use_ep and ranks.tp_rank == ranks.tp_size - 1)


def is_padded(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, RoutedExperts):
        return False
    sizes = layer.moe_config
    return bool(
        sizes.hidden_dim != sizes.hidden_dim_unpadded
        or sizes.intermediate_size_per_partition != sizes.intermediate_size_per_partition_unpadded
    )


def is_whole(
    layer: Any, parameter: torch.Tensor, targets: Iterable[torch.Tensor], origins: Iterable[str]
) -> bool:
    """Whether copies into these views of a padded parameter, from these names, leave nothing out.

    Every expert must get the same, and a gate projection must come with its up projection.
    """
    copies: list[Counter[int]] = [Counter() for _ in range(len(parameter))]
    for target in targets:
        count = len(target) if target.dim() == parameter.dim() else 1
        first = int(target.storage_offset()) // parameter.stride(0)
        for expert in copies[first : first + count]:
            expert[target.numel() // count] += 1
    names = [name.split(".") for name in origins]
    gates, ups = (
        sum(projection in name for name in names)
        for projection in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name)
    )
    is_paired = gates == ups or layer.ckpt_up_proj_name in (None, "", layer.ckpt_gate_proj_name)
    return bool(copies[0]) and all(each == copies[0] for each in copies) and is_paired


class ZeroingLoader:
    """A weight loader that first zeroes each parameter that a reload has newly allocated."""

    def __init__(self, loader: Any) -> None:
        functools.update_wrapper(self, loader)
        self._loader = loader

    def __call__(self, param: Any, *arguments: Any, **options: Any) -> Any:
        if not param.is_meta and not hasattr(param, "is_zeroed"):
            param.data.zero_()
            param.is_zeroed = True
        return self._loader(param, *arguments, **options)


def zero_padding_on_reload(model: torch.nn.Module) -> None:
    """vLLM 0.32 reloads into memory that it has not cleared, and kernels compute with the padding.

    A reload records the calls of each loader, and replays them on the loader that it has wrapped.
    """
    for layer in filter(is_padded, model.modules()):
        for parameter in layer.parameters(recurse=False):
            recorder: Any = getattr(parameter, "weight_loader", None)
            is_deferred = getattr(recorder, "__name__", None) == "online_process_loader"
            if is_deferred and not isinstance(recorder.__wrapped__, ZeroingLoader):
                recorder.__wrapped__ = ZeroingLoader(recorder.__wrapped__)
