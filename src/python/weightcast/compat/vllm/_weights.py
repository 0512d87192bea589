"""A model's base weights, as a rank sees them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from weightcast import InvalidError, View

from ._checked_loader import CheckedLoader
from ._protocol import Source
from ._releases import needs_every_layer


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

    def _layers_of(self, left_alone: set[str]) -> set[str]:
        """A reload keeps only layers of which it gets nothing, so those must be named whole."""
        if not left_alone:
            return set()
        if needs_every_layer(self._model):
            raise InvalidError("rename leaves layers alone, which needs vLLM's layerwise reload")
        layers: dict[str, list[str]] = defaultdict(list)
        for parameter, names in self._own_names().items():
            layers[parameter.rpartition(".")[0]] += names
        touched = {
            layer: names for layer, names in layers.items() if left_alone.intersection(names)
        }
        for layer, names in touched.items():
            if others := set(names) - left_alone:
                raise InvalidError(
                    f"rename leaves only part of the layer {layer!r} alone, and not {min(others)!r}"
                )
        return set(touched)

    def prepare(
        self, views: Mapping[str, View], meta: Any, source: Source, left_alone: Sequence[str]
    ) -> Callable[[], None]:
        self._loader.check(self._model, views, source.subset, self._layers_of(set(left_alone)))

        def load() -> None:
            self._loader.load(self._model, views)
            torch.accelerator.synchronize()

        return load
