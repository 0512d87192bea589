"""Serves versions as LoRA adapters, from memory.

vLLM reads an adapter from its folder whenever its cache lacks it. Here this worker's manager builds
it from a copy of the version instead, for any request that has the adapter's name. So there is no
folder, and the adapter keeps its id from version to version.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper

from weightcast import MismatchError, View

_CONFIG = "adapter_config.json"

# PEFT's settings that change what a model computes, and that vLLM neither applies nor refuses.
_IGNORED_SETTINGS = "trainable_token_indices", "kasa_config", "arrow_config"


def _require_fit(name: str, weights: Any, layer: Any, part: int | None) -> None:
    """vLLM copies matrices into a corner of its buffers, so it would take ones that are too small.
    `part` says which of a fused layer's parts they are for."""
    a, b = weights.lora_a, weights.lora_b
    if a is None or b is None:
        raise MismatchError(f"the adapter has only one of the two matrices for {name!r}")
    if not hasattr(layer, "input_size") or a.dim() != 2:  # not a linear layer
        return
    outputs = list(getattr(layer, "output_sizes", [layer.output_size]))
    if (copies := getattr(layer, "num_kv_head_replicas", 1)) > 1:
        outputs[1:] = [size // copies for size in outputs[1:]]
    rows = sum(outputs) if part is None else outputs[part]
    if (a.shape, b.shape) != ((weights.rank, layer.input_size), (rows, weights.rank)):
        raise MismatchError(
            f"the adapter's matrices for {name!r} have the shapes {tuple(a.shape)} and "
            f"{tuple(b.shape)}, and the model needs {(weights.rank, layer.input_size)} and "
            f"{(rows, weights.rank)}"
        )


class Adapters:
    """The adapters of one worker."""

    def __init__(self, runner: Any, config: Any) -> None:
        self._config, self._manager = config, runner.lora_manager
        self._cache, self._from_folder = self._manager._adapter_manager, self._manager._load_adapter
        self._validate_experts = self._cache._validate_moe_lora_format
        self._manager._load_adapter = self._supply
        self._served: dict[str, Callable[[], Any]] = {}  # what builds each adapter
        self._built: dict[str, Any] = {}  # an adapter that was built ahead of its use
        self._requests: dict[int, Any] = {}  # the request that each cached adapter was loaded for

    @staticmethod
    def names(parameters: list[str]) -> list[str]:
        """PEFT's names for an adapter of those parameters."""
        layers = [name.removesuffix(".weight") for name in parameters if name.endswith(".weight")]
        return [f"base_model.model.{layer}.lora_{m}.weight" for layer in layers for m in "AB"]

    def _supply(self, request: Any) -> Any:
        cached, name = self._manager.list_adapters(), request.lora_name
        self._requests = {key: value for key, value in self._requests.items() if key in cached}
        self._requests[request.lora_int_id] = request
        if name not in self._served:
            return self._from_folder(request)
        adapter = self._built.pop(name, None) or self._served[name]()
        adapter.id = request.lora_int_id
        return adapter

    def prepare(
        self, name: str, views: Mapping[str, View], meta: Any, subset: bool
    ) -> Callable[[], None]:
        """Returns the call that puts this version in the adapter's place."""
        if not (isinstance(meta, dict) and isinstance(meta.get(_CONFIG), dict)):
            raise MismatchError(
                f"its meta has no {_CONFIG!r}: publish an adapter with "
                "weightcast.compat.transformers.Publisher(..., adapter=True)"
            )
        if setting := next(filter(meta[_CONFIG].get, _IGNORED_SETTINGS), None):
            raise MismatchError(f"vLLM would ignore the adapter's {setting}: publish it merged")
        dtype = self._config.lora_config.lora_dtype
        tensors = {
            key: from_dlpack(view).to("cpu", dtype, copy=True)
            for key, view in views.items()
            if not subset or ".lora_" in key
        }
        build = functools.partial(self._build, tensors, meta[_CONFIG], subset)
        try:
            adapter = build()
        except MismatchError:
            raise
        except Exception as error:
            raise MismatchError(f"vLLM cannot load it as a LoRA adapter: {error}") from error
        return functools.partial(self._swap_in, name, build, adapter)

    def _build(
        self, tensors: dict[str, torch.Tensor], options: dict[str, Any], subset: bool
    ) -> Any:
        helper, model = PEFTHelper.from_dict(options), self._cache.model
        helper.validate_legal(self._config.lora_config)
        is_generative = self._config.model_config.runner_type == "generate"
        if helper.modules_to_save and is_generative and not subset:
            raise MismatchError(f"an engine that generates has no head {helper.modules_to_save}")
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        # vLLM scales B in place, and the adapter may have to be built again.
        own = {key: tensor if "_A" in key else tensor.clone() for key, tensor in tensors.items()}
        adapter = LoRAModel.from_lora_tensors(
            1,  # `_supply` gives it the request's id
            own,
            helper,
            device="cpu",
            model_vocab_size=self._config.model_config.get_vocab_size(),
            weights_mapper=mapper and mapper.get_rename_mapper(),
            skip_prefixes=getattr(model, "lora_skip_prefixes", None),
        )
        self._validate_experts(adapter)
        self._check(adapter, subset)
        for weights in adapter.loras.values():
            weights.optimize()  # now, and not while the engine is paused
        return adapter

    def _check(self, adapter: Any, subset: bool) -> None:
        """vLLM would pass over a layer that its model lacks, and answer without it."""
        layers = {name: (module, None) for name, module in self._cache.modules.items()}
        places: dict[str, tuple[Any, int | None]] = dict(layers)
        for fused, parts in self._cache.packed_modules.items():
            module = layers[fused][0]
            is_plain = len(parts) == len(getattr(module.base_layer, "output_sizes", ()))
            places |= {name: (module if is_plain else None, i) for i, name in enumerate(parts)}
        is_whole = self._config.parallel_config.pipeline_parallel_size == 1
        for name, weights in adapter.loras.items():
            module, part = places.get(name, (None, None))
            _require_fit(name, weights, getattr(module, "base_layer", None), part)
            is_expert = "".join(name.partition(".experts")[:2]) in layers
            if name not in places and not is_expert and is_whole and not subset:
                raise MismatchError(f"the engine has no layer {name!r} that takes an adapter")
        if not adapter.loras or (is_whole and subset and places.keys().isdisjoint(adapter.loras)):
            raise MismatchError("none of its tensors is for a layer that takes an adapter")

    def _swap_in(self, name: str, build: Callable[[], Any], adapter: Any) -> None:
        self._served[name], self._built[name] = build, adapter
        stale = [request for request in self._requests.values() if request.lora_name == name]
        for request in stale:
            self._manager.remove_adapter(request.lora_int_id)
        if stale:
            self._manager.add_adapter(stale[-1])
