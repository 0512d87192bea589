"""Updates a running vLLM from a channel. docs/guides/vllm.md is the manual.

An `Updater` sends requests (`_protocol`) to an engine (`_engines`). In each of the engine's workers
a `Rank` answers them and pins versions, and the back end (`_backend`) loads those, as base weights
(`_checked_loader`) or as an adapter (`_adapters`).
It uses only weightcast's public API, so it can serve as a model for another engine's plug-in.
Importing this package imports neither vLLM nor PyTorch.
"""

from ._updater import Updater

__all__ = ["Updater"]
