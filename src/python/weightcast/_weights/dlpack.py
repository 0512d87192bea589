"""Passes tensors to the extension and views back to NumPy, where plain DLPack is not enough.

The extension imports this module while it is being loaded.
"""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from .._errors import InvalidError, InvalidTypeError
from .._jax import on_one_device
from .._torch.tensors import (
    QUANTISING_ADVICE,
    export_torch,
    is_packed_weight,
    is_torch_tensor,
    loaded_torch,
)


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


@functools.lru_cache(64)
def classify(kind: type) -> tuple[object, bool]:
    """A type's C exchange API or None, and whether it is a PyTorch tensor."""
    torch = loaded_torch()
    is_torch = torch is not None and issubclass(kind, torch.Tensor)
    return getattr(kind, "__dlpack_c_exchange_api__", None), is_torch


def export(name: str, tensor: Any, writable: bool) -> tuple[object, ...]:
    """A tensor's DLPack capsule, and its framework's current stream or None. If the capsule cannot
    have the tensor's dtype, the name of that follows."""
    if type(tensor).__module__ == "numpy":  # a short way, since a batcher's clients come by per row
        try:
            return tensor.__dlpack__(), None  # which refuses a read-only array
        except (AttributeError, BufferError, TypeError):
            pass
    if is_numpy_scalar(tensor):
        tensor = sys.modules["numpy"].array(tensor)
        tensor.flags.writeable = not writable  # so that a pull into this copy is refused
    if not hasattr(type(tensor), "__dlpack__"):
        advice = f": {QUANTISING_ADVICE}" if is_packed_weight(name) else ""
        raise InvalidTypeError(
            f"{name!r} is not a tensor but a value of type {type(tensor).__name__}{advice}"
        )
    try:
        if is_torch_tensor(tensor):
            return export_torch(tensor, writable)
        return _export_other(tensor, writable)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidError(f"tensor {name!r} cannot be used: {reason}") from error


def _export_other(tensor: Any, writable: bool) -> tuple[object, ...]:
    package = type(tensor).__module__.partition(".")[0]
    if writable and package in ("jax", "jaxlib", "tensorflow"):  # their capsules do not say so
        raise BufferError("it is read-only, so it cannot be filled in place")
    if package == "numpy" and tensor.dtype.type.__module__ == "ml_dtypes":  # JAX's own dtypes
        return *_export_other(tensor.view(f"u{tensor.itemsize}"), writable), tensor.dtype.name
    if package in ("jax", "jaxlib") and len(tensor.sharding.device_set) > 1:
        return _export_other(on_one_device(tensor), False)
    try:
        return tensor.__dlpack__(max_version=(1, 1)), None
    except TypeError:  # a producer from before DLPack 1.0
        if package == "numpy" and not writable and not tensor.flags.writeable:
            tensor = tensor.copy()
        return tensor.__dlpack__(), None


def to_numpy(view: object) -> Any:
    """A writable array over a view of host memory, for a caller that has imported NumPy."""
    numpy = sys.modules["numpy"]
    array = numpy.from_dlpack(view)
    if array.flags.writeable:
        return array
    # Older releases of NumPy take every DLPack tensor to be read-only.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def view_as_array(view: Any, read_only: bool, dtype: Any, copy: bool | None) -> Any:
    """`View.__array__`, which NumPy calls."""
    if view.device != "cpu" or view.dtype.startswith(("bfloat", "float8", "float4")):
        raise InvalidTypeError(f"NumPy cannot hold {view!r}: use torch.from_dlpack or its like")
    numpy = sys.modules["numpy"]
    array = numpy.from_dlpack(view) if read_only else to_numpy(view)
    if copy is False and dtype is not None and array.dtype != dtype:
        raise InvalidError(f"{view!r} cannot become {dtype} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
