"""Updates a running vLLM from a channel. docs/guides/vllm.md is the manual.

An `Updater` sends requests to an engine (`_engines`). In each of the engine's workers a `Rank`
answers them and pins versions, and the back end (`_backend`) loads those with a `CheckedLoader`.
Importing this package imports neither vLLM nor PyTorch.
"""

from ._updater import Updater

__all__ = ["Updater"]
