"""PEFT models: their weights with the adapters merged, and the names and settings of an adapter.

PEFT is optional, and is imported only for a model that has been through it.
"""

from __future__ import annotations

import copy
import functools
import json
import operator
import tempfile
from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from weightcast import InvalidError, MismatchError

from ._models import (
    gathered,
    identity,
    on_mesh_device,
    own_class,
    pretrained_model,
    rebuilt,
    stand_in,
    unwrapped,
)
from ._releases import peft_wrappers

_UNMERGEABLE = ("ADAPTION_PROMPT", "XLORA")  # these compute outside the layers that have a merge

# The values of `init_lora_weights` that are known to leave the base weights alone.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

# The settings that change what an adapter computes, but not the names or shapes of its tensors.
_UNSEEN_SETTINGS = (
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "alora_invocation_tokens",
    "trainable_token_indices",
)


@functools.lru_cache(256)
def _is_peft_class(kind: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in kind.__mro__)


def _is_from_peft(module: object) -> bool:
    kind: type = type(module)
    return _is_peft_class(kind)


def _is_adapted(module: object) -> bool:
    return _is_from_peft(module) and isinstance(module, peft_wrappers()[0])


def _is_auxiliary(module: object) -> bool:
    return _is_from_peft(module) and isinstance(module, peft_wrappers()[1])


def has_adapters(model: Any) -> bool:
    return any(map(_is_from_peft, model.modules()))


def require_mergeable(model: Any) -> None:
    for config in getattr(unwrapped(model), "peft_config", {}).values():
        if config.is_prompt_learning or config.peft_type in _UNMERGEABLE:
            raise InvalidError(f"an adapter with {type(config).__name__} cannot be merged")


def _in_use(module: Any) -> Any:
    """The module that does the work of one of PEFT's wrappers. Any other module is returned."""
    if _is_adapted(module):
        return module.get_base_layer()
    if not _is_auxiliary(module):
        return module
    if "token_adapter" in dict(module.named_children()):
        return module.token_adapter
    active = [] if module.disable_adapters else module.active_adapters
    if active and all(name in module.modules_to_save for name in active):
        return module.modules_to_save[active[0]]
    return module.original_module


def _merges_shards(layer: Any) -> bool:
    """Whether the merge only adds a product to the weight, which each rank can do for its shard."""
    from peft.tuners import lora

    return (
        type(layer) is lora.Linear
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and isinstance(layer.base_layer.weight, DTensor)
    )


def _with_own_tensors(layer: Any) -> Any:
    """A copy of an adapted layer that a merge may write to."""
    made = rebuilt(layer)
    mesh = made.base_layer.weight.device_mesh if _merges_shards(made) else None
    for module in made.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if mesh is None:
                own = gathered(parameter).clone()
            elif module is made.base_layer and isinstance(parameter, DTensor):
                own = on_mesh_device(parameter).clone()
            else:
                own = DTensor.from_local(gathered(parameter), mesh, [Replicate()] * mesh.ndim)
            module.register_parameter(name, nn.Parameter(own, requires_grad=False))
    return made


def _merged(layer: Any, prefix: str) -> Any:
    """A copy of the base layer, with the weights that compute what the adapted layer does."""
    made = _with_own_tensors(layer)
    with torch.no_grad(), torch.autocast(next(made.parameters()).device.type, enabled=False):
        for module in [module for module in made.modules() if _is_adapted(module)]:
            try:
                if module.disable_adapters and module.merged:
                    module.unmerge()
                elif not module.disable_adapters and not module.merged:
                    module.merge()
            except (NotImplementedError, ValueError) as error:
                raise InvalidError(f"PEFT cannot merge {prefix[:-1]!r}: {error}") from error
    return rebuilt(made, lambda module, _: _in_use(module))


class Merged:
    """The tensors that a model would have now if its adapters were merged and unloaded.

    It merges a copy of one layer at a time. A merge in place could not be undone exactly.

    Attributes:
        model: A copy without wrappers or adapters. It shares the tensors of the original.
        unmerged: That copy's state.
        adapted: The keys that an adapter may change, each with its layer and the layer's prefix.
    """

    def __init__(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a forward pass without a backward one leaves parameters gathered
        layers: dict[str, Any] = {}

        def choose(module: Any, prefix: str) -> Any:
            if _is_adapted(module):
                layers.setdefault(prefix, module)
            return _in_use(module)

        self.model = rebuilt(pretrained_model(model), choose)
        self.unmerged: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        self.adapted = {
            prefix + key: (layer, prefix)
            for prefix, layer in reversed(layers.items())  # the outermost layer wins
            for key in self.model.get_submodule(prefix[:-1]).state_dict(keep_vars=True)
        }
        self._last: dict[str, Any] = {}  # the layer that was merged last, by its prefix

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self.adapted:
            return self.unmerged[key]
        layer, prefix = self.adapted[key]
        if prefix not in self._last:
            self._last.clear()
            self._last[prefix] = _merged(layer, prefix)
        tensor: torch.Tensor = operator.attrgetter(key.removeprefix(prefix))(self._last[prefix])
        return tensor

    def inputs(self, key: str) -> frozenset[int]:
        """The ids of the model's tensors that this one is made of."""
        adapters = self.adapted[key][0].parameters() if key in self.adapted else ()
        return frozenset(map(id, (self.unmerged[key], *adapters)))

    def identity(self, key: str) -> Hashable:
        """Equal for keys whose tensors are tied, and stay so in a merge."""
        return identity(self.unmerged[key]), key in self.adapted and self.inputs(key)


def _active_adapter(model: Any) -> str:
    if not getattr(model, "peft_config", None):
        raise InvalidError("adapter=True needs a model with a LoRA adapter, and this one has none")
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidError(f"adapter=True needs one active adapter, and the model has {active}")
    if (config := model.peft_config[active[0]]).peft_type != "LORA":
        raise InvalidError(f"adapter=True needs a LoraConfig, and has {type(config).__name__}")
    return str(active[0])


def _base_change(config: Mapping[str, Any]) -> str | None:
    """The setting with which PEFT rewrites the base weights as it adds this adapter, if any."""
    if (init := config.get("init_lora_weights", True)) not in _PLAIN_INITS:
        return f"init_lora_weights={init!r}"
    return "kasa_config" if config.get("kasa_config") else None


def _require_original_base(model: Any) -> None:
    """An adapter that is not active has changed the base weights all the same."""
    for name, config in model.peft_config.items():
        if config.peft_type == "LORA" and (setting := _base_change(vars(config))):
            raise InvalidError(
                f"adapter {name!r} has {setting}, which changes the base weights, so an adapter "
                "alone would give another model: publish the merged model, without adapter=True"
            )


def check_adapter(model: Any) -> None:
    """Checks that the active LoRA adapter can be published alone. This is not collective.

    Raises:
        InvalidError: `Publisher` would refuse the model with `adapter=True`. The message says why.
    """
    require_frozen_base(model, adapter_weights(model)[1])


def require_frozen_base(model: Any, names: Mapping[str, str]) -> None:
    """Raises if the model trains a tensor that is not among the `names` of `adapter_weights`."""
    state = rebuilt(model).state_dict(keep_vars=True)
    saved = {id(tensor) for key, tensor in state.items() if f"0.{key}" in names}
    base = rebuilt(pretrained_model(model), lambda module, _: _in_use(module))
    for key, parameter in base.named_parameters():
        if parameter.requires_grad and id(parameter) not in saved:
            raise InvalidError(
                f"tensor {key!r} is trainable, but is not part of the adapter: freeze it, list its "
                "module in modules_to_save, or publish the merged model, without adapter=True"
            )


class Receiving:
    """The checks of a model whose active adapter is filled from a channel."""

    def __init__(self, model: Any) -> None:
        self._config = adapter_config(model)
        self._layers = [module for module in model.modules() if _is_adapted(module)]

    def require_unmerged(self) -> None:
        if any(layer.merged for layer in self._layers):
            raise InvalidError(
                "the model's adapter is merged into its weights, so a pull would have no effect: "
                "call unmerge_adapter() first"
            )

    def require_settings(self, meta: object) -> None:
        """Raises if a version's meta has the configuration of an adapter that does not fit."""
        theirs = meta.get("adapter_config.json") if isinstance(meta, dict) else None
        if not isinstance(theirs, dict):
            return
        if setting := _base_change(theirs):
            raise MismatchError(f"the channel's adapter needs other base weights: it has {setting}")
        for key in _UNSEEN_SETTINGS:
            own = self._config.get(key)
            if key in theirs and (theirs[key] or None) != (own or None):
                raise MismatchError(
                    f"the channel's adapter has {key}={theirs[key]!r}, and the model's has {own!r}"
                )


def adapter_weights(model: Any) -> tuple[list[Any], dict[str, str]]:
    """Weights, and the name in adapter_model.safetensors of each of their active adapter's tensors.

    The weights are a list that has the model once, or twice if PEFT saves a tensor under two names.
    """
    plain = rebuilt(model)
    adapter = _active_adapter(plain)
    _require_original_base(plain)
    import peft

    state = {key: stand_in(tensor) for key, tensor in plain.state_dict().items()}
    keys = {id(tensor): key for key, tensor in state.items()}
    saved = peft.get_peft_model_state_dict(plain, state, adapter)
    prefix = "" if isinstance(plain, peft.PeftModel) else "base_model.model."
    names, uses = {}, Counter[str]()
    for name, tensor in saved.items():
        key = keys[id(tensor)]
        names[f"{uses[key]}.{key}"] = prefix + name
        uses[key] += 1
    return [model] * max(uses.values()), names


def adapter_config(model: Any) -> dict[str, Any]:
    """The active adapter's adapter_config.json."""
    plain, base = unwrapped(model), pretrained_model(model)
    adapter = _active_adapter(plain)
    config = copy.copy(plain.peft_config[adapter])
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
    kind = own_class(base)
    place = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as folder:  # PEFT makes the JSON only to write it
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else place)
        settings: dict[str, Any] = json.loads(Path(folder, "adapter_config.json").read_bytes())
    return settings
