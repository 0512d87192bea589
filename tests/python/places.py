"""Makes and reads tensors alike on the host, a real GPU and the simulated one."""

import contextlib
import ctypes
from pathlib import Path

import pytest
import torch

import weightcast

IS_SIMULATED = Path(weightcast._native.__file__).parents[1].name == "python-sim"


class Torch:
    """PyTorch's tensors on one device. `simulated.Gpu` has the same members."""

    def __init__(self, device):
        self.device = device

    def tensor(self, array):
        """A tensor with the array's values."""
        return torch.tensor(array, device=self.device)

    def read(self, tensor):
        """A copy of a tensor or view as an array, in order with the current stream."""
        return torch.from_dlpack(tensor).cpu().numpy().copy()

    def fill(self, tensor, byte):
        """Queues the setting of every byte on the current stream."""
        tensor.view(torch.uint8).fill_(byte)

    @contextlib.contextmanager
    def busy_stream(self):
        """Makes current a new stream, whose work does not run at once."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            yield
        torch.cuda.synchronize()


def gpu(ordinal=0):
    """Skips the test if there is no such GPU."""
    if IS_SIMULATED:
        import simulated

        return simulated.Gpu(ordinal)
    if torch.cuda.device_count() <= ordinal:
        pytest.skip("no GPU here; the simulator's build runs this")
    return Torch(f"cuda:{ordinal}")


def load_cublas():
    """On the simulator, loads the stand-in, which weightcast then finds as it would PyTorch's."""
    if IS_SIMULATED:
        build = Path(weightcast._native.__file__).parents[2]
        ctypes.CDLL(str(build / "tests/gpusim/cublas/libcublas.so"))
