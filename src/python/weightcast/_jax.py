"""What JAX's arrays and pytrees need. JAX is never imported here."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from ._types import is_a

_ALIGNMENT = 64  # bytes. On the CPU, JAX adopts a NumPy array that has it, and copies any other
_SMALL = 1 << 16  # bytes. To copy that many takes about as long as one `device_put`
_FEWEST_STACKED = 8  # arrays. Fewer would take hundreds of reads to repay their compilation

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


def _blank(shape: tuple[int, ...], dtype: Any) -> Any:
    numpy = sys.modules["numpy"]
    block = numpy.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, numpy.uint8)
    start = -block.__array_interface__["data"][0] % _ALIGNMENT
    return numpy.ndarray(shape, dtype, block, start)


def _typed_like(array: Any, like: Any, jax: Any) -> Any:
    """A weakly typed array gives way to the dtype of the other operand, so that must be kept. Only
    Python's scalars make such an array, and setting its elements leaves it so."""
    if not like.weak_type:
        return array
    zero, is_concrete = like.dtype.type(0).item(), isinstance(like, jax.Array)
    weak = jax.lax.full_like(like, 0) if is_concrete else jax.numpy.full(like.shape, zero)
    return weak.at[...].set(array)


def _replicated(placement: Any, jax: Any) -> Any:
    """The placement that has an array whole on each of the same devices."""
    if not isinstance(placement, jax.sharding.NamedSharding):
        return placement
    return jax.sharding.NamedSharding(placement.mesh, jax.sharding.PartitionSpec())


def _can_stack(shape: tuple[int, ...], dtype: Any, is_weak: bool, placement: Any) -> bool:
    """Whether it is small, and lies where this process alone can compute it."""
    kinds = sys.modules["jax"].sharding
    if is_weak or not shape or not 0 < math.prod(shape) * dtype.itemsize <= _SMALL:
        return False
    if dtype.type.__module__ != "numpy" and dtype.name != "bfloat16":
        return False  # XLA may widen such a type even to move it, which changes the bits of NaNs
    return placement is None or (
        isinstance(placement, (kinds.SingleDeviceSharding, kinds.NamedSharding))
        and isinstance(getattr(placement, "mesh", None), kinds.Mesh | None)
        and placement.is_fully_addressable
        and placement.memory_kind == next(iter(placement.device_set)).default_memory().kind
    )


@functools.lru_cache(64)
def _unstacker(count: int, placement: Any) -> Callable[[list[Any]], Any]:
    """A function from NumPy arrays of up to that many rows to a list of JAX arrays for each.

    The rows' numbers are arguments, so that XLA compiles one kernel for a whole stack. With
    constants it would compile one for each row, and each takes 10 ms or more.
    """
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]
    take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False)

    def unstack(stacks: list[Any], *rows: Any) -> list[list[Any]]:
        return [[take(stack, row) for row in rows[: len(stack)]] for stack in stacks]

    options = {} if placement is None else {"out_shardings": placement}
    compiled, whole = jax.jit(unstack, **options), _replicated(placement, jax)
    rows: list[Any] = []

    def call(stacks: list[Any]) -> Any:
        if not rows or rows[0].is_deleted():  # by a program that frees all of `jax.live_arrays()`
            with jax.ensure_compile_time_eval():  # within `jit` they would be tracers
                rows[:] = jax.device_put(list(numpy.arange(count, dtype="uint32")), whole)
        # The caller's settings for debugging are meant for its own functions.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(jax.device_put(stacks, whole), *rows)

    return call


class Blanks:
    """NumPy arrays for a pull to fill, which `adopt` then hands to JAX.

    A `device_put` on the CPU copies nothing, but costs more than to copy a small array. So small
    arrays of one kind are the rows of one stack, which a compiled function takes apart.

    Attributes:
        arrays: One for each of the likes.
    """

    def __init__(self, likes: list[Any]) -> None:
        jax, kinds = sys.modules["jax"], defaultdict(list)
        for i, like in enumerate(likes):
            # One that is not committed to its device must stay so, or `jit` would compile again.
            placement = like.sharding if getattr(like, "committed", True) else None
            kinds[like.shape, like.dtype, like.weak_type, placement].append(i)
        mesh: Any = getattr(jax.sharding, "get_abstract_mesh", tuple)()
        has_mesh = bool(getattr(mesh, "axis_names", ()))  # on which a compiled function would run
        self._likes, self.arrays = likes, list(likes)
        self._stacks: dict[Any, list[tuple[list[int], Any]]] = defaultdict(list)  # by placement
        self._singles: dict[int, Any] = {}  # the placement for each index
        for (shape, dtype, is_weak, placement), indices in kinds.items():
            is_common = len(indices) >= _FEWEST_STACKED and not has_mesh
            if is_common and _can_stack(shape, dtype, is_weak, placement):
                blanks = _blank((len(indices), *shape), dtype)
                self._stacks[placement].append((indices, blanks))
            else:
                blanks = [_blank(shape, dtype) for _ in indices]
                self._singles |= dict.fromkeys(indices, placement)
            put(self.arrays, indices, blanks)

    def adopt(self) -> list[Any]:
        """JAX's arrays with those values, each of the type of its like and placed as that is."""
        jax, made = sys.modules["jax"], list(self.arrays)
        for placement, pairs in self._stacks.items():
            stacks = [stack for _, stack in pairs]
            unstacked = _unstacker(max(map(len, stacks)), placement)(stacks)
            for (indices, _), rows in zip(pairs, unstacked, strict=True):
                put(made, indices, rows)
        if singles := self._singles:
            typed = [_typed_like(self.arrays[i], self._likes[i], jax) for i in singles]
            put(made, singles, jax.device_put(typed, list(singles.values())))
        return made


def put(values: list[Any], indices: Iterable[int], new: Iterable[Any]) -> None:
    for i, value in zip(indices, new, strict=True):
        values[i] = value
