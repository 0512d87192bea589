"""The undocumented parts of transformers and PEFT that this package needs, and checks of them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn

from weightcast import UnavailableError

__all__ = [
    "PreTrainedModel",
    "WeightConverter",
    "dot_natural_key",
    "get_model_conversion_mapping",
    "remove_tied_weights_from_state_dict",
    "rename_source_key",
    "revert_weight_conversion",
]

try:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        dot_natural_key,
        rename_source_key,
        revert_weight_conversion,
    )
    from transformers.modeling_utils import PreTrainedModel, remove_tied_weights_from_state_dict

    inspect.signature(revert_weight_conversion).bind("model", "state")
    inspect.signature(remove_tied_weights_from_state_dict).bind("state", "model")
    inspect.signature(rename_source_key).bind("key", "renamings", "converters", "prefix", "state")
    inspect.signature(WeightConverter.add_tensor).bind("self", "target", "key", "pattern", "tensor")
    inspect.signature(WeightConverter.convert).bind("self", "target", model=None, config=None)
    inspect.signature(PreTrainedModel._adjust_missing_and_unexpected_keys).bind("self", "info")
    inspect.getattr_static(PreTrainedModel, "_keys_to_ignore_on_save")
except (ImportError, AttributeError, TypeError) as error:
    raise UnavailableError(
        f"weightcast supports the interfaces of transformers 5.17 to 5.27, and "
        f"{transformers.__version__} lacks them: {error}"
    ) from error


@functools.cache
def peft_wrappers() -> tuple[type, type]:
    """PEFT's base classes of adapted layers, and of the modules that it trains in other ways."""
    import peft

    try:
        from peft.tuners.lora import LoraLayer
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        layer = LoraLayer(nn.Linear(1, 1, device="meta"))
        for name in "lora_bias", "lora_variant", "merge", "merged", "disable_adapters":
            inspect.getattr_static(layer, name)
    except (ImportError, AttributeError, TypeError) as error:
        raise UnavailableError(
            f"weightcast supports the interfaces of PEFT 0.22, and {peft.__version__} lacks them: "
            f"{error}"
        ) from error
    return BaseTunerLayer, AuxiliaryTrainingWrapper


def unsaved_keys(model: Any) -> Collection[str]:
    """The keys that `save_pretrained` leaves out, apart from those of tied tensors."""
    return model._keys_to_ignore_on_save or ()


def reported_keys(model: Any, missing: set[str], extra: set[str]) -> tuple[set[str], set[str]]:
    """Those of the missing and the extra keys that `from_pretrained` would warn of."""
    info = SimpleNamespace(missing_keys=missing, unexpected_keys=extra)
    model._adjust_missing_and_unexpected_keys(info)
    return info.missing_keys, info.unexpected_keys
