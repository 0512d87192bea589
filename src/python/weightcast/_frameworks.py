"""What differs between PyTorch, NumPy, JAX and other producers of DLPack tensors.

No framework is imported here: whoever has one of its tensors has done so already.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

from ._errors import InvalidError, InvalidTypeError

# The library's wcast_device: a GPU is its ordinal plus one.
AUTO = -1
HOST = 0


def loaded_torch() -> Any:
    """The `torch` module, or None if this process has not imported it."""
    return sys.modules.get("torch")


def is_torch_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def is_module_type(kind: type) -> bool:
    torch = loaded_torch()
    return torch is not None and issubclass(kind, torch.nn.Module)


def is_module(value: object) -> bool:
    return is_module_type(type(value))


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


@functools.lru_cache(64)
def classify(kind: type) -> tuple[object, bool]:
    """A type's C exchange API or None, and whether it is a PyTorch tensor."""
    torch = loaded_torch()
    is_torch = torch is not None and issubclass(kind, torch.Tensor)
    return getattr(kind, "__dlpack_c_exchange_api__", None), is_torch


def wraps_tensors(kind: type) -> bool:
    """Whether it is a tensor subclass that is made of inner tensors, as quantised weights are.

    Not so PyTorch's own, such as DTensor: their inner tensors alone do not tell their values.
    """
    flatten = getattr(kind, "__tensor_flatten__", None)
    return flatten is not None and not flatten.__module__.startswith("torch.")


def view_of(tensor: Any) -> Hashable:
    """Equal for PyTorch tensors that are tied, being the same view of the same memory."""
    if hasattr(type(tensor), "__tensor_flatten__") or tensor.layout != loaded_torch().strided:
        return id(tensor)
    if not (address := tensor.data_ptr()):
        return id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def announce_writes(tensors: tuple[Any, ...]) -> None:
    """Makes a backward pass through their old values fail, and autocast forget its casts."""
    torch = loaded_torch()
    torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()


def export(name: str, tensor: Any, writable: bool) -> tuple[object, int | None]:
    """A tensor's DLPack capsule, and its framework's current stream if that is known."""
    if type(tensor).__module__ == "numpy":  # a short way, since a batcher's clients come by per row
        try:
            return tensor.__dlpack__(), None  # which refuses a read-only array
        except (AttributeError, BufferError, TypeError):
            pass
    if is_numpy_scalar(tensor):
        tensor = sys.modules["numpy"].array(tensor)
        tensor.flags.writeable = not writable  # so that a pull into this copy is refused
    if not hasattr(type(tensor), "__dlpack__"):
        raise InvalidTypeError(
            f"{name!r} is not a tensor but a value of type {type(tensor).__name__}"
        )
    try:
        if is_torch_tensor(tensor):
            return _export_torch(tensor, writable)
        return _export_other(tensor, writable), None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidError(f"tensor {name!r} cannot be used: {reason}") from error


def _export_torch(tensor: Any, writable: bool) -> tuple[object, int]:
    torch = loaded_torch()
    if torch.nn.parameter.is_lazy(tensor):
        raise BufferError("it is uninitialised; run its lazy module once first")
    if tensor.is_meta:
        raise BufferError("it is on the meta device, which holds no values")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise BufferError("it is sparse, nested or otherwise not strided; use a dense tensor")
    if tensor.is_neg() or tensor.is_conj():
        if writable:
            raise BufferError(
                "it is a lazily negated or conjugated view, which cannot be filled in place"
            )
        tensor = tensor.detach().resolve_neg().resolve_conj()
    if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
        raise BufferError(
            f"this {type(tensor).__name__} has no memory of its own: its storage was freed, or it "
            "wraps other tensors (to publish DTensors, pass group=)"
        )
    # Tensor.__dlpack__ is several times slower, and refuses parameters and other GPUs' tensors.
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    return capsule, torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0


def _on_one_device(array: Any) -> Any:
    """A JAX array whole: one of its replicas, or else its shards gathered on the host."""
    if array.is_fully_replicated:
        return array.addressable_data(0)
    if not array.is_fully_addressable:
        raise BufferError("other processes hold some of its shards; gather it first")
    numpy = sys.modules["numpy"]
    whole = numpy.empty(array.shape, array.dtype)  # numpy.asarray would leave a copy in the array
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    return whole


def _export_other(tensor: Any, writable: bool) -> object:
    package = type(tensor).__module__.partition(".")[0]
    if writable and package in ("jax", "jaxlib", "tensorflow"):  # their capsules do not say so
        raise BufferError("it is read-only, so it cannot be filled in place")
    if package == "numpy" and tensor.dtype.type.__module__ == "ml_dtypes":
        from ._native import retype  # the extension imports this module

        bits = tensor.view(f"u{tensor.dtype.itemsize}")  # NumPy exports none of JAX's own dtypes
        return retype(_export_other(bits, writable), tensor.dtype.name)
    if package in ("jax", "jaxlib") and len(tensor.sharding.device_set) > 1:
        return _export_other(_on_one_device(tensor), False)
    try:
        return tensor.__dlpack__(max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        if package == "numpy" and not writable and not tensor.flags.writeable:
            tensor = tensor.copy()
        return tensor.__dlpack__()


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


def dtype_name(dtype: Any) -> str | None:
    """The library's name for a PyTorch, NumPy or JAX dtype, or for such a name."""
    if dtype is None:
        return None
    return str(dtype.__name__ if isinstance(dtype, type) else dtype).removeprefix("torch.")


def dtype_rules(dtype: Any) -> tuple[tuple[str, str | None], ...]:
    """A publisher's `dtype` as glob patterns, each with the library's name for a dtype."""
    if not isinstance(dtype, Mapping):
        return () if dtype is None else (("*", dtype_name(dtype)),)
    for pattern in dtype:
        if not isinstance(pattern, str):
            raise InvalidTypeError(f"a dtype pattern must be a str, not {pattern!r}")
    return tuple((pattern, dtype_name(stored)) for pattern, stored in dtype.items())


def device_number(device: object, near: int = HOST) -> int:
    """The library's number for a device. A bare "cuda" is `near` if that is a GPU."""
    text = "auto" if device is None else str(device).lower()
    if text == "auto":
        return AUTO
    if text in ("host", "cpu", "cpu:0"):
        return HOST
    if text == "cuda":
        return near if near > HOST else _current_gpu() + 1
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", text):
        return int(match[1]) + 1
    raise InvalidError(
        f'a device must be "auto", "host", "cpu", "cuda" or "cuda:N", not {str(device)!r}'
    )


def _current_gpu() -> int:
    torch = loaded_torch()
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
