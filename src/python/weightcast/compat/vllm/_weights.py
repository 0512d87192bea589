"""A model's base weights, as a rank sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from weightcast import View

from ._checked_loader import CheckedLoader
from ._protocol import Source


class BaseWeights:
    """Loads into a model that is new, or whose reload is open."""

    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._loader = model, CheckedLoader(config)

    def _own_names(self) -> dict[str, list[str]]:
        """For each parameter, its names with fused layers split and without LoRA's wrappers."""
        fused = getattr(self._model, "packed_modules_mapping", {})
        names = {}
        for name, _ in self._model.named_parameters(remove_duplicate=False):
            path, _, kind = name.replace(".base_layer.", ".").rpartition(".")
            layer = path.rpartition(".")[2]
            paths = [path.removesuffix(layer) + part for part in fused.get(layer, [layer])]
            names[name] = [f"{path}.{kind}".lstrip(".") for path in paths]
        return names

    def names(self, source: Source) -> list[str]:
        return [name for names in self._own_names().values() for name in names]

    def prepare(
        self, views: Mapping[str, View], meta: Any, source: Source, left_alone: Sequence[str]
    ) -> Callable[[], None]:
        tensors: Any = views
        self._loader.check(self._model, tensors)

        def load() -> None:
            self._loader.load(self._model, tensors)
            torch.accelerator.synchronize()

        return load
