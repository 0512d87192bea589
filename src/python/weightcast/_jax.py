"""What JAX's arrays and pytrees need. JAX is never imported here."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._types import is_a

_ALIGNMENT = 64  # bytes. On the CPU, JAX adopts a NumPy array that has it, and copies any other

NO_KEY = object()  # for the one child of a container that adds nothing to its name

# A container's keys and children, and a function that makes one like it from other children.
_Node: TypeAlias = tuple[Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]


def is_key_type(kind: type) -> bool:
    """An array of random keys has a `__dlpack__`, which always fails."""
    return kind.__name__ == "PRNGKeyArray"


def _key_of(entry: Any) -> Any:
    """What one step of a key path holds."""
    return next((getattr(entry, n) for n in ("key", "name", "idx") if hasattr(entry, n)), entry)


def _split_random_keys(value: Any, jax: Any) -> _Node:
    """An array of keys holds one of integers. An abstract one tells its kind only when traced."""
    kinds = []

    def unwrap(keys: Any) -> Any:
        kinds.append(jax.random.key_impl(keys))
        return jax.random.key_data(keys)

    data = unwrap(value) if isinstance(value, jax.Array) else jax.eval_shape(unwrap, value)
    wrap = functools.partial(jax.random.wrap_key_data, impl=kinds[0])
    return (NO_KEY,), (data,), lambda children: wrap(*children)


def split(value: Any) -> _Node | None:
    """Takes one level of a pytree apart, or gives None for what JAX takes to be a leaf."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    if is_a(value, "flax.nnx", "Module", "Pytree"):  # a graph, whose parts may be shared
        nnx = sys.modules["flax.nnx"]
        graph, state = nnx.split(value)
        return (NO_KEY,), (state,), lambda children: nnx.merge(graph, *children)
    if is_array_like(value):
        are_keys = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return _split_random_keys(value, jax) if are_keys else None
    is_leaf = iter((False,))  # the value is asked about first, and then its children
    pairs, shape = jax.tree_util.tree_flatten_with_path(value, lambda _: next(is_leaf, True))
    if pairs and not pairs[0][0]:
        return None
    is_variable = is_a(value, "flax.nnx", "Variable", "VariableState")
    keys = [NO_KEY if is_variable else _key_of(path[0]) for path, _ in pairs]
    return keys, [child for _, child in pairs], shape.unflatten


def on_one_device(array: Any) -> Any:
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


def is_array_like(value: object) -> bool:
    """Whether it is an array, or stands for one as the results of `eval_shape` do."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, (jax.Array, jax.ShapeDtypeStruct))


def blank_like(like: Any) -> Any:
    """A NumPy array for a pull to fill, which `adopt` then hands to JAX."""
    numpy = sys.modules["numpy"]
    block = numpy.empty(math.prod(like.shape) * like.dtype.itemsize + _ALIGNMENT, numpy.uint8)
    start = -block.__array_interface__["data"][0] % _ALIGNMENT
    return numpy.ndarray(like.shape, like.dtype, block, start)


def _typed_like(array: Any, like: Any, jax: Any) -> Any:
    """A weakly typed array gives way to the dtype of the other operand, so that must be kept. Only
    Python's scalars make such an array, and setting its elements leaves it so."""
    if not like.weak_type:
        return array
    zero, is_concrete = like.dtype.type(0).item(), isinstance(like, jax.Array)
    weak = jax.lax.full_like(like, 0) if is_concrete else jax.numpy.full(like.shape, zero)
    return weak.at[...].set(array)


def adopt(arrays: list[Any], likes: list[Any]) -> Any:
    """JAX's arrays with those values, each of the type of its like and placed as that is. One that
    is not committed to its device must stay so, or `jit` would compile again."""
    jax = sys.modules["jax"]
    typed = [_typed_like(array, like, jax) for array, like in zip(arrays, likes, strict=True)]
    placements = [like.sharding if getattr(like, "committed", True) else None for like in likes]
    return jax.device_put(typed, placements)
