"""Python numbers and lists of them, as arrays for a batcher's fields."""

import contextlib
import functools
import reprlib
from typing import Any

from .._errors import InvalidTypeError, MismatchError, UnavailableError

NUMBERS = (int, float, list, tuple)

# How many significant bits an integer may have in the dtype, and how many bits in all.
_FLOAT_BITS = {
    "float64": (53, 1024),
    "float32": (24, 128),
    "float16": (11, 16),
    "bfloat16": (8, 128),
    "complex128": (53, 1024),
    "complex64": (24, 128),
}


def as_array(field: str, value: Any, dtype: str | None) -> Any:
    """An array that the library takes for a field of that dtype, which is None for no field.

    For a floating-point field it holds floats, which the library rounds as it does any tensor's.
    """
    try:
        import numpy
    except ImportError:
        raise UnavailableError(
            f"input {field!r} is a Python {type(value).__name__}, which needs NumPy: install that, "
            "or pass a tensor"
        ) from None
    if dtype is None:  # the library names the unknown label or field
        return numpy.zeros(())
    try:
        if not isinstance(value, (int, float)):
            with contextlib.suppress(ValueError, TypeError):  # the check of each item says why
                if _fits_whole(whole := numpy.asarray(value), dtype):
                    return _for_field(whole, dtype)
        given = numpy.array(value, object)
    except ValueError:  # it holds arrays of different shapes
        raise _not_numbers(field, value) from None
    items = given.ravel().tolist()
    kinds = set(map(type, items))
    if not kinds <= {bool, int, float}:
        items = [_plain(field, item) for item in items]
    if "float" not in dtype or kinds != {float}:
        for number in set(items):
            _require_fit(field, number, dtype)
    return _for_field(given, dtype)


@functools.lru_cache(64)
def _name_of(dtype: Any) -> str:
    """NumPy takes longer to name a dtype than to convert a short list."""
    return str(dtype.name)


def _fits_whole(array: Any, dtype: str) -> bool:
    """Whether its extremes show that it fits, which spares a long list the check of each item."""
    if _name_of(array.dtype) == dtype != "float64":  # a float64 array may have rounded an integer
        return True
    if array.size == 0 or array.dtype.kind not in "biuf":
        return array.dtype.kind == "c" and "complex" in dtype
    least, most = array.min().item(), array.max().item()
    if dtype in _FLOAT_BITS:
        limit = 1 << _FLOAT_BITS[dtype][0]  # the field holds every smaller integer
        return bool(-limit < least and most < limit)
    if array.dtype.kind == "f" or "float" in dtype:
        return False
    return least in _integers(dtype) and most in _integers(dtype)


def _for_field(array: Any, dtype: str) -> Any:
    is_cast_later = "float" in dtype and _name_of(array.dtype) != dtype
    return array.astype("float64" if is_cast_later else dtype)


def _integers(dtype: str) -> range:
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    least = -(1 << bits - 1) if dtype.startswith("int") else 0
    return range(least, least + (1 << bits))


def _not_numbers(field: str, part: object) -> InvalidTypeError:
    return InvalidTypeError(
        f"input {field!r} must be a tensor, a number, or lists of numbers that are equally long, "
        f"but it has {reprlib.repr(part)}"
    )


def _plain(field: str, item: Any) -> float:
    number = item.item() if getattr(item, "ndim", None) == 0 else item
    if not isinstance(number, (int, float)):
        raise _not_numbers(field, item)
    return number


def _require_fit(field: str, number: float, dtype: str) -> None:
    if dtype == "bool" or "int" in dtype:
        held = _integers(dtype)
        fits = held.start <= number < held.stop and number == int(number)
        remedy = f"pass an integer from {held.start} to {held.stop - 1}"
    else:
        precision, size = _FLOAT_BITS.get(dtype, (1, 1))
        digits = "" if isinstance(number, float) else f"{abs(number):b}"
        fits = len(digits) <= size and len(digits.rstrip("0")) <= precision
        remedy = "pass it as a float to have it rounded"
    if not fits:
        raise MismatchError(
            f"input {field!r} is {dtype}, which cannot hold {reprlib.repr(number)}: {remedy}, or "
            "give the field another dtype"
        )
