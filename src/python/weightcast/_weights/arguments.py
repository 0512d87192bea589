"""Turns arguments such as `memory`, `dtype` and `slots` into what the library takes."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from .._errors import InvalidError, InvalidTypeError
from .._torch.tensors import current_gpu

# The library's wcast_device: a GPU is its ordinal plus one.
AUTO = -1
HOST = 0


def at_least(least: int, value: object, what: str, absent: int) -> int:
    """An optional integer argument. `absent` is what the library takes for None."""
    if value is None:
        return absent
    if not (isinstance(value, Integral) and int(value) >= least):
        raise InvalidError(f"{what} must be an integer of at least {least}, or None, not {value!r}")
    return int(value)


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
        return near if near > HOST else current_gpu() + 1
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", text):
        return int(match[1]) + 1
    raise InvalidError(
        f'a device must be "auto", "host", "cpu", "cuda" or "cuda:N", not {str(device)!r}'
    )
