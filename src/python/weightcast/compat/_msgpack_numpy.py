"""NumPy values in msgpack, in the format of the msgpack-numpy package. Nothing is unpickled."""

from __future__ import annotations

from typing import Any

import numpy as np

from weightcast import InvalidError


def encode(value: object) -> dict[bytes, Any]:
    """For msgpack's `default`."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        is_record = value.dtype.kind == "V"
        return {
            b"nd": True,
            b"type": value.dtype.descr if is_record else value.dtype.str,
            b"kind": b"V" if is_record else b"",
            b"shape": value.shape,
            b"data": value.tobytes(),
        }
    if isinstance(value, (np.bool_, np.number)):
        return {b"nd": False, b"type": value.dtype.str, b"data": value.tobytes()}
    if isinstance(value, complex):
        return {b"complex": True, b"data": repr(value)}
    raise TypeError(f"cannot pack a {type(value).__name__} with msgpack")


def _dtype(description: Any) -> Any:
    if isinstance(description, list):
        description = [(name, _dtype(kind), *shape) for name, kind, *shape in description]
    dtype = np.dtype(description)
    if dtype.hasobject:
        raise InvalidError("the message has an array of Python objects, which is not unpickled")
    return dtype


def decode(fields: dict[Any, Any]) -> Any:
    """For msgpack's `object_hook`. An array is a read-only view of its bytes."""
    if b"data" not in fields:
        return fields
    if b"nd" in fields and b"type" in fields:
        values = np.frombuffer(fields[b"data"], _dtype(fields[b"type"]))
        return values.reshape(fields[b"shape"]) if fields[b"nd"] else values[0]
    return complex(fields[b"data"]) if b"complex" in fields else fields
