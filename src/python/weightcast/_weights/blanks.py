"""Makes the tensors that an object hands back, in its caller's own framework."""

from __future__ import annotations

import importlib
import sys
from typing import Any, NamedTuple

from .._errors import UnavailableError
from .._torch.tensors import is_torch_tensor
from .trees import TensorInfo


class Blanks(NamedTuple):
    """A framework that can allocate writable tensors, and one of its devices."""

    framework: str = "numpy"
    device: Any = None

    @staticmethod
    def like(tensor: Any) -> Blanks:
        """NumPy stands in for every framework but PyTorch and CuPy."""
        if is_torch_tensor(tensor):
            return Blanks("torch", tensor.device)
        if type(tensor).__module__.partition(".")[0] == "cupy":
            return Blanks("cupy", tensor.device.id)
        return NUMPY

    def make(self, info: TensorInfo) -> Any:
        """A new tensor whose values are not set."""
        if self.framework == "torch":
            torch = _load("torch", info)
            return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=self.device)
        if info.dtype == "bfloat16":  # which the others lack
            return Blanks("torch", "cpu").make(info)
        module = _load(self.framework, info)
        if self.device is None:
            return module.empty(info.shape, info.dtype)
        with module.cuda.Device(self.device):
            return module.empty(info.shape, info.dtype)


NUMPY = Blanks()


def _load(framework: str, info: TensorInfo) -> Any:
    try:
        return sys.modules.get(framework) or importlib.import_module(framework)
    except ImportError as error:
        raise UnavailableError(f"install {framework} to get a {info.dtype} tensor back") from error
