"""`read` into a pytree of many small JAX arrays, on the CPU."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pairs import channel, compare, require_equal

from . import Row

SHAPES = [(16, 32), (32,), (32, 16), (16,)]  # of one layer
LAYERS, PARTS = 250, 10


@jax.jit
def split(flat: jax.Array) -> list[jax.Array]:
    """It cuts a tenth of the array, since XLA takes 10 ms or more to compile each output."""
    shapes = SHAPES * (LAYERS // PARTS)
    pieces = jax.numpy.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


@jax.jit
def unstack(stacks: list[jax.Array], *numbers: jax.Array) -> list[jax.Array]:
    """This compiles quickly, because the outputs of one stack share a kernel."""
    return [jax.lax.dynamic_index_in_dim(s, n, keepdims=False) for n in numbers for s in stacks]


def rows(rounds: int) -> Iterator[Row]:
    jax.config.update("jax_platforms", "cpu")
    random = np.random.default_rng(0)
    sent = [
        {key: random.random(shape, np.float32) for key, shape in zip("abcd", SHAPES, strict=True)}
        for _ in range(LAYERS)
    ]
    arrays, structure = jax.tree.flatten(sent)
    flat = np.concatenate(arrays, axis=None).reshape(PARTS, -1)
    stacks = [np.stack(arrays[i :: len(SHAPES)]) for i in range(len(SHAPES))]
    numbers = jax.device_put(list(np.arange(LAYERS, dtype=np.uint32)))
    like = jax.device_put(jax.tree.map(np.zeros_like, sent))

    def split_flat() -> Any:
        leaves = [leaf for part in flat.copy() for leaf in split(part)]
        return jax.block_until_ready(structure.unflatten(leaves))

    def put_each() -> Any:
        return jax.block_until_ready(jax.device_put(jax.tree.map(np.copy, sent)))

    def split_like() -> Any:
        """Finds the types and placements that the result must have, as `read` does."""
        for leaf in jax.tree.leaves(like):
            _ = leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding, leaf.committed
        copies = list(map(np.copy, stacks))
        return jax.block_until_ready(structure.unflatten(unstack(copies, *numbers)))

    with channel(sent) as (_, subscriber):

        def read() -> Any:
            return jax.block_until_ready(subscriber.read(like))

        for way in read, split_flat, split_like:
            require_equal(way.__name__, map(np.asarray, jax.tree.leaves(way())), arrays)
        case, terms = "`read` of 1,000 JAX leaves", ("A flat copy and a jitted split", split_flat)
        yield compare(case, read, *terms, rounds, 1.5)
        limit = "The same without weightcast: a look at each leaf, stacks, and a jitted unstack"
        yield compare(limit, split_like, *terms, rounds)
        case = "`read` of those leaves"
        yield compare(case, read, "A copy of each leaf, and `device_put`", put_each, rounds)
