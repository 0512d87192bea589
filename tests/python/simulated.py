"""A framework just large enough for the tests, whose tensors are on the simulated GPUs."""

import contextlib
import ctypes as c
from pathlib import Path

import numpy as np

import weightcast

runtime = c.CDLL(str(Path(weightcast._native.__file__).parents[2] / "tests/gpusim/libgpusim.so"))
runtime.gpusim_counter.restype = c.c_uint64

CUDA = 2
KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
current_stream = None


def call(function, *arguments):
    status = getattr(runtime, function)(*arguments)
    assert status == 0, f"{function} failed with {status}"


def counter(name):
    return runtime.gpusim_counter(name.encode(), 0)


@contextlib.contextmanager
def setting(name, value):
    before = runtime.gpusim_get(name.encode())
    runtime.gpusim_set(name.encode(), c.c_long(value))
    try:
        yield
    finally:
        runtime.gpusim_set(name.encode(), c.c_long(before))


@contextlib.contextmanager
def on_device(ordinal):
    before = runtime.gpusim_current_device()
    call("cudaSetDevice", ordinal)
    try:
        yield
    finally:
        call("cudaSetDevice", before)


class DLManagedTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("rank", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
        ("context", c.c_void_p),
        ("deleter", c.c_void_p),
    )


_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
_open_capsule = c.PYFUNCTYPE(c.POINTER(DLManagedTensor), c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
_CAPSULE = b"dltensor"
_EXCHANGE_CAPSULE = b"dlpack_exchange_api"


class PlainTensor:
    """Has only `__dlpack__`, and so names no stream. Its memory is never freed."""

    def __init__(self, array, ordinal=0):
        array = np.array(array, order="C")
        data = c.c_void_p()
        with on_device(ordinal):
            call("cudaMalloc", c.byref(data), c.c_size_t(max(array.nbytes, 1)))
            call("cudaMemcpy", data, c.c_void_p(array.ctypes.data), c.c_size_t(array.nbytes), 1)
            call("cudaStreamSynchronize", None)
        self.data, self.size = data, c.c_size_t(array.nbytes)
        shape = (c.c_int64 * array.ndim)(*array.shape)
        dtype = KINDS[array.dtype.kind], array.itemsize * 8, 1
        self.managed = DLManagedTensor(data, CUDA, ordinal, array.ndim, *dtype, shape)

    def __dlpack__(self, *, stream=None):
        return _new_capsule(c.addressof(self.managed), _CAPSULE, None)

    def __dlpack_device__(self):
        return CUDA, self.managed.device_id


@c.CFUNCTYPE(c.c_int, c.py_object, c.c_void_p)
def _describe(tensor, out):
    c.memmove(out, c.addressof(tensor.managed), DLManagedTensor.context.offset)
    return 0


@c.CFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p))
def _current_stream(device_type, device_id, out):
    out[0] = current_stream
    return 0


# Version 1.3 in one word, no older table, three calls that weightcast does not use, and its two.
_exchange = (c.c_void_p * 7)(
    1 | 3 << 32, *[None] * 4, c.cast(_describe, c.c_void_p), c.cast(_current_stream, c.c_void_p)
)


class Tensor(PlainTensor):
    """Has the C exchange API as well, as PyTorch's tensors do."""

    __dlpack_c_exchange_api__ = _new_capsule(c.addressof(_exchange), _EXCHANGE_CAPSULE, None)


class Gpu:
    """See `places.Torch`."""

    def __init__(self, ordinal):
        self.ordinal = ordinal
        self.device = f"cuda:{ordinal}"

    def tensor(self, array):
        return Tensor(array, self.ordinal)

    def read(self, tensor):
        capsule = tensor.__dlpack__(stream=current_stream)
        source = _open_capsule(capsule, _CAPSULE).contents
        kind = next(kind for kind, code in KINDS.items() if code == source.code)
        array = np.empty(source.shape[: source.rank], f"{kind}{source.bits // 8}")
        stream = c.c_void_p(current_stream)
        with on_device(self.ordinal):
            pointers = c.c_void_p(array.ctypes.data), c.c_void_p(source.data)
            call("cudaMemcpyAsync", *pointers, c.c_size_t(array.nbytes), 4, stream)
            call("cudaStreamSynchronize", stream)
        return array

    def fill(self, tensor, byte):
        with on_device(self.ordinal):
            call("cudaMemsetAsync", tensor.data, byte, tensor.size, c.c_void_p(current_stream))

    @contextlib.contextmanager
    def busy_stream(self):
        """Nothing on this one runs until the block ends."""
        global current_stream  # noqa: PLW0603
        stream = c.c_void_p()
        with on_device(self.ordinal):
            call("cudaStreamCreateWithFlags", c.byref(stream), 1)
        runtime.gpusim_hold(stream)
        current_stream = stream.value
        try:
            yield
        finally:
            current_stream = None
            runtime.gpusim_resume(stream)
            call("cudaStreamSynchronize", stream)
