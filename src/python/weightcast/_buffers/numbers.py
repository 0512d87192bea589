"""Python numbers and lists of them, as arrays for a batcher's fields."""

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

    For a floating-point field it is float64, which the library rounds as it does any float tensor.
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
    return given.astype("float64" if "float" in dtype else dtype)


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
        bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
        least = -(1 << bits - 1) if dtype.startswith("int") else 0
        fits = least <= number < least + (1 << bits) and number == int(number)
        remedy = f"pass an integer from {least} to {least + (1 << bits) - 1}"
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
