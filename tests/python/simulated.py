"""The simulator's controls and counters, and its CUDA runtime. See tests/gpusim/gpusim.h."""

import contextlib
import ctypes as c
from pathlib import Path

import weightcast

runtime = c.CDLL(str(Path(weightcast._native.__file__).parents[2] / "tests/gpusim/libgpusim.so"))
runtime.gpusim_counter.restype = c.c_uint64


def call(function, *arguments):
    status = getattr(runtime, function)(*arguments)
    assert status == 0, f"{function} failed with {status}"


def counter(name):
    return runtime.gpusim_counter(name.encode(), 0)


def cuda_major():
    """The major version of CUDA that the simulator was built for."""
    version = c.c_int()
    call("cudaRuntimeGetVersion", c.byref(version))
    return version.value // 1000


@contextlib.contextmanager
def setting(name, value):
    before = runtime.gpusim_get(name.encode())
    runtime.gpusim_set(name.encode(), c.c_long(value))
    try:
        yield
    finally:
        runtime.gpusim_set(name.encode(), c.c_long(before))


@contextlib.contextmanager
def held(stream):
    """Nothing on the stream with this handle runs until the block ends."""
    runtime.gpusim_hold(c.c_void_p(stream))
    try:
        yield
    finally:
        runtime.gpusim_resume(c.c_void_p(stream))
