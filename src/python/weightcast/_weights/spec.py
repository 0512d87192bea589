"""Specs of shapes and dtypes, and the plain mappings of tensors that pools and batchers take."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from .. import _native
from .._errors import InvalidTypeError
from .arguments import dtype_name

Spec: TypeAlias = Mapping[str, Any]
"""Maps each name to `(shape, dtype)`, or to a tensor that has them."""


def _shape_and_dtype(name: str, entry: Any) -> tuple[tuple[int, ...], str | None]:
    try:
        shape, dtype = (entry.shape, entry.dtype) if hasattr(entry, "dtype") else entry
        return (shape,) if isinstance(shape, int) else tuple(shape), dtype_name(dtype)
    except (AttributeError, TypeError, ValueError):
        raise InvalidTypeError(
            f"{name!r} must be described by (shape, dtype) or by a tensor, not by {entry!r}"
        ) from None


def require_mapping(value: object) -> None:
    if not isinstance(value, (dict, Mapping)):
        raise InvalidTypeError(f"expected a mapping by name, not a {type(value).__name__}")


def without_data(spec: Spec) -> _native.Tensors:
    require_mapping(spec)
    entries = tuple(_shape_and_dtype(*item) for item in spec.items())
    return _native.Tensors(tuple(spec), entries, None, False, (), b"", True)


def listed(tensors: Mapping[str, Any], *, writable: bool) -> _native.Tensors:
    """For one call. The names are taken as they are."""
    if type(tensors) is not dict:
        require_mapping(tensors)
    return _native.Tensors(tuple(tensors), tuple(tensors.values()), None, writable)
