"""Makes a new tree like the caller's, has it filled, and gives each leaf to its own framework."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _jax
from .._errors import InvalidTypeError
from .._jax import put
from .._torch.copying import copy_module
from .._torch.tensors import blank_like, is_module, is_torch_tensor, loaded_torch
from .arguments import dtype_name
from .blanks import Blanks
from .dlpack import is_numpy_scalar
from .names import Names
from .trees import Leaves, TensorInfo


def _blank(name: str, like: Any) -> Any:
    """For a leaf that is neither a module nor a plain tensor."""
    if is_torch_tensor(like):
        blank = blank_like(like)
        parameter = sys.modules["torch"].nn.Parameter
        return parameter(blank, like.requires_grad) if isinstance(like, parameter) else blank
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise InvalidTypeError(
            f"{name!r} is not a tensor but a value of type {type(like).__name__}"
        )
    info = TensorInfo(tuple(like.shape), str(dtype_name(like.dtype)))
    return Blanks.like(like).make(info)


def _blanks(names: Iterable[str], likes: list[Any], copies: dict[int, Any]) -> Iterable[Any]:
    """What a pull can fill in the place of leaves of one type. Modules share `copies`, so they keep
    their ties."""
    first, numpy, torch = likes[0], sys.modules.get("numpy"), loaded_torch()
    if is_module(first):
        return (copy_module(like, copies) for like in likes)
    if torch is not None and type(first) is torch.Tensor:
        return map(torch.empty_like, likes)
    if numpy is not None and isinstance(first, (numpy.ndarray, numpy.generic)):
        return (numpy.empty(like.shape, like.dtype) for like in likes)
    return map(_blank, names, likes)


def _to_fill(leaves: Leaves, names: Names) -> Sequence[int]:
    """The indices of the leaves that `rename` does not leave out."""
    if names.rename is None:
        return range(len(leaves.values))
    are_modules = list(map(is_module, leaves.values))
    keys = (key for key, is_one in zip(leaves.names, are_modules, strict=True) if not is_one)
    renamed = iter(names.renamed(tuple(keys)))
    return [i for i, is_one in enumerate(are_modules) if is_one or next(renamed) is not None]


def read(like: Any, names: Names, fill: Callable[[Any], object]) -> Any:
    """A leaf that `rename` leaves out is `like`'s own."""
    leaves = Leaves(like, to_rebuild=True)
    if leaves.names == [None]:
        fill(module := copy_module(leaves.values[0], {}))
        return leaves.rebuild([module])
    leaves.require_distinct(keys := leaves.names)
    values, copies = list(leaves.values), dict[int, Any]()
    by_type, for_jax, scalars = defaultdict(list), list[int](), list[int]()
    for i in (filled := _to_fill(leaves, names)):
        by_type[type(values[i])].append(i)
    for indices in by_type.values():
        if _jax.is_array_like(first := values[indices[0]]):
            for_jax += indices
            continue
        likes = [values[i] for i in indices]
        put(values, indices, _blanks((keys[i] for i in indices), likes, copies))
        scalars += indices if is_numpy_scalar(first) else ()
    if for_jax:
        blanks = _jax.Blanks([values[i] for i in for_jax])
        put(values, for_jax, blanks.arrays)
    fill({keys[i]: values[i] for i in filled})
    for i in scalars:
        values[i] = values[i][()]
    if for_jax:
        put(values, for_jax, blanks.adopt())
    return leaves.rebuild(values)
