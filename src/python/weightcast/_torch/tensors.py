"""What PyTorch's tensors need beyond DLPack.

PyTorch is never imported here: whoever has one of its tensors has done so already.
"""

import sys
from collections.abc import Hashable
from typing import Any

QUANTISING_ADVICE = (
    "quantise with torchao, whose tensors can be published and pulled, or pull into a model with "
    "plain weights and quantise a copy of that"
)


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


def wraps_tensors(kind: type) -> bool:
    """Whether it is a tensor subclass that is made of inner tensors, as quantised weights are.

    Not so PyTorch's own, such as DTensor: their inner tensors alone do not tell their values.
    """
    flatten = getattr(kind, "__tensor_flatten__", None)
    return flatten is not None and not flatten.__module__.startswith("torch.")


def inner_tensors(wrapper: Any) -> list[tuple[str, Any]]:
    """The attributes in which a tensor subclass keeps its values."""
    return [(name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0]]


def is_packed_weight(name: str) -> bool:
    """Whether it is one of the entries in which `torch.ao.quantization` saves a layer."""
    return "_packed_params" in name


def view_of(tensor: Any) -> Hashable:
    """Equal for PyTorch tensors that are tied, being the same view of the same memory."""
    torch = loaded_torch()
    if hasattr(type(tensor), "__tensor_flatten__") or torch.nn.parameter.is_lazy(tensor):
        return id(tensor)
    if tensor.layout != torch.strided or not (address := tensor.data_ptr()):
        return id(tensor)
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def blank_like(tensor: Any) -> Any:
    """A tensor subclass is cloned, which is the one way to make another that all of them have."""
    if loaded_torch().nn.parameter.is_lazy(tensor):
        return tensor  # which its export will refuse by name
    tensor = tensor.detach()
    return tensor.clone() if wraps_tensors(type(tensor)) else loaded_torch().empty_like(tensor)


def export_torch(tensor: Any, writable: bool) -> tuple[object, int]:
    torch = loaded_torch()
    if torch.nn.parameter.is_lazy(tensor):
        raise BufferError("it is uninitialised; run its lazy module once first")
    if tensor.is_quantized:
        raise BufferError(f"its scale is not part of its values; {QUANTISING_ADVICE}")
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


def current_gpu() -> int:
    torch = loaded_torch()
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
