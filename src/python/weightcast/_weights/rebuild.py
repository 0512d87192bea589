"""Makes a new tree like the caller's, has it filled, and gives each leaf to its own framework."""

import sys
from collections.abc import Callable
from typing import Any

from .. import _jax
from .._errors import InvalidTypeError
from .._torch.copying import copy_module
from .._torch.tensors import blank_like, is_module, is_torch_tensor
from .arguments import dtype_name
from .blanks import Blanks
from .dlpack import is_numpy_scalar
from .names import Names
from .trees import Leaves, TensorInfo


def _blank(name: str, like: Any, copies: dict[int, Any]) -> Any:
    """What a pull can fill in the place of a leaf. Modules share `copies`, so keep their ties."""
    if is_module(like):
        return copy_module(like, copies)
    if is_torch_tensor(like):
        blank = blank_like(like)
        parameter = sys.modules["torch"].nn.Parameter
        return parameter(blank, like.requires_grad) if isinstance(like, parameter) else blank
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise InvalidTypeError(
            f"{name!r} is not a tensor but a value of type {type(like).__name__}"
        )
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(like, (numpy.ndarray, numpy.generic)):
        return numpy.empty(like.shape, like.dtype)
    info = TensorInfo(tuple(like.shape), str(dtype_name(like.dtype)))
    return Blanks.like(like).make(info)


def read(like: Any, names: Names, fill: Callable[[Any], object]) -> Any:
    """A leaf that `rename` leaves out is `like`'s own."""
    leaves = Leaves(like, to_rebuild=True)
    if leaves.names == [None]:
        fill(module := copy_module(leaves.values[0], {}))
        return leaves.rebuild([module])
    leaves.require_distinct(leaves.names)
    values, copies = list(leaves.values), dict[int, Any]()
    blanks, for_jax, scalars = {}, [], []
    for i, (name, value) in enumerate(zip(leaves.names, leaves.values, strict=True)):
        if names.rename is not None and not is_module(value) and names.renamed((name,)) == [None]:
            continue
        if _jax.is_array_like(value):
            for_jax.append(i)
            values[i] = blanks[name] = _jax.blank_like(value)
        else:
            values[i] = blanks[name] = _blank(name, value, copies)
            if is_numpy_scalar(value):
                scalars.append(i)
    fill(blanks)
    for i in scalars:
        values[i] = values[i][()]
    if for_jax:
        arrays = _jax.adopt([values[i] for i in for_jax], [leaves.values[i] for i in for_jax])
        for i, array in zip(for_jax, arrays, strict=True):
            values[i] = array
    return leaves.rebuild(values)
