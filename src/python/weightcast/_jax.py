"""What JAX's arrays and pytrees need. JAX is never imported here."""

from __future__ import annotations

import sys
from typing import Any


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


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
