"""Makes and reads PyTorch's tensors alike on the host, a real GPU and the simulated one.

The simulator cannot run PyTorch's kernels. So tensors get their values on the host, and reach a GPU
and come back by dense copies.
"""

import contextlib
import ctypes
from pathlib import Path

import pytest
import torch

import weightcast

IS_SIMULATED = Path(weightcast._native.__file__).parents[1].name == "python-sim"

if IS_SIMULATED:
    import simulated


class Torch:
    """PyTorch's tensors on one device."""

    def __init__(self, device):
        self.device = device

    def tensor(self, array):
        """A tensor with the array's values."""
        return torch.tensor(array).to(self.device)

    def read(self, tensor):
        """A copy of a tensor or view as an array, in order with the current stream."""
        if not isinstance(tensor, torch.Tensor):
            tensor = torch.from_dlpack(tensor)
        return tensor.detach().cpu().numpy().copy()

    def fill(self, tensor, byte):
        """Queues the setting of every byte on the current stream."""
        raw = tensor.detach().view(torch.uint8)
        filled = torch.full(raw.shape, byte, dtype=torch.uint8, pin_memory=raw.is_cuda)
        raw.copy_(filled, non_blocking=True)

    @contextlib.contextmanager
    def busy_stream(self, stream=None):
        """Makes a stream current, by default a new one, and keeps its work from running at once.

        On the simulator none of it runs until the block ends, so the block must not wait for it.
        """
        stream = stream or torch.cuda.Stream(self.device)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            if IS_SIMULATED:
                with simulated.held(stream.cuda_stream):
                    yield stream
            else:
                torch.cuda._sleep(200_000_000)
                yield stream
        torch.cuda.synchronize(self.device)


def gpu(ordinal=0):
    """Skips the test if PyTorch has no such GPU. On the simulator it has two."""
    if not IS_SIMULATED:
        if torch.cuda.device_count() <= ordinal:
            pytest.skip("no GPU here; `make test-all` runs this on the simulator")
    elif not (torch.version.cuda or "").startswith(f"{simulated.cuda_major()}."):
        pytest.skip(f"needs PyTorch for CUDA {simulated.cuda_major()}, as in `make test-all`")
    return Torch(f"cuda:{ordinal}")


def need_pytorch_kernels():
    """Skips the test on the simulator."""
    if IS_SIMULATED:
        pytest.skip("needs PyTorch's own kernels, which the simulator cannot run")


def load_cublas():
    """Lets weightcast find a cuBLAS that works with the GPU, or skips the test."""
    if not IS_SIMULATED:
        gpu()  # whose PyTorch has loaded the real one
    elif torch.version.cuda:
        pytest.skip("PyTorch has loaded the real cuBLAS; this runs beside its CPU build")
    else:
        build = Path(weightcast._native.__file__).parents[2]
        ctypes.CDLL(str(build / "tests/gpusim/cublas/libcublas.so"))
