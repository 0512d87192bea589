"""Turns a version's meta into JSON and back, refusing what would not come back as it went."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import InvalidError, InvalidTypeError, LimitError
from ._imports import importing

_MAX_BYTES = 65536  # WCAST_MAX_META
_MAX_DEPTH = 128


@functools.cache
def _encoder_and_decoder() -> tuple[Callable[[Any], str], Callable[[str], Any]]:
    with importing:
        import json

    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
    return encoder.encode, json.loads


def _dump(plain: Any) -> str:
    return _encoder_and_decoder()[0](plain)


class Constant(dict[str, Any]):
    """A member of many versions' meta that never changes. It is checked and encoded only once."""

    def __init__(self, members: Mapping[str, Any], path: str) -> None:
        super().__init__(_plain(members, path, (id(self),)))  # it will lie one level deep
        self.text = _dump(self)


def _text(text: str, path: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidError(f"{path} has a lone surrogate, which UTF-8 cannot hold") from None
    return text


def _scalar(value: Any, path: str) -> Any:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()  # a scalar of NumPy, PyTorch or JAX
    if isinstance(value, str):
        return _text(value, path)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidError(f"{path} is {value}, which JSON cannot hold: pass None or a str")
    if isinstance(value, int) and value.bit_length() > 2000:  # Python may refuse to read it back
        raise LimitError(f"{path} is an integer of more than 600 digits")
    if value is None or isinstance(value, (int, float)):
        return value
    advice = ": put it among the weights, or pass its tolist()" if hasattr(value, "tolist") else ""
    raise InvalidTypeError(f"{path} is of type {type(value).__name__}, which is not JSON{advice}")


def _plain(value: Any, path: str, parents: tuple[int, ...]) -> Any:
    """A copy that has only JSON's own types. `parents` are the ids of the containers around it."""
    kind = type(value)
    if (kind is str and value.isascii()) or (kind is float and math.isfinite(value)):
        return value
    if kind is Constant and len(parents) == 1:
        return value
    if not isinstance(value, (dict, list, tuple, Mapping)):
        return _scalar(value, path)
    if id(value) in parents:
        raise InvalidError(f"{path} holds itself")
    if len(parents) == _MAX_DEPTH:
        raise LimitError(f"{path[:80]}... is nested more than {_MAX_DEPTH} deep")
    parents = (*parents, id(value))
    if isinstance(value, (list, tuple)):
        return [_plain(item, f"{path}[{i}]", parents) for i, item in enumerate(value)]
    for key in value:
        if not isinstance(key, str):
            raise InvalidTypeError(f"{path} has the key {key!r}, and JSON's keys must be str")
    return {_text(k, path): _plain(v, f"{path}[{k!r}]", parents) for k, v in value.items()}


def _json(plain: Any) -> str:
    if not isinstance(plain, dict) or Constant not in map(type, plain.values()):
        return _dump(plain)
    texts = (value.text if type(value) is Constant else _dump(value) for value in plain.values())
    return "{" + ",".join(map("{}:{}".format, map(_dump, plain), texts)) + "}"


def _size(plain: Any) -> int:
    return len(_dump(plain).encode())


def _largest_part(plain: Any, path: str) -> str:
    """The path of the innermost entry that is most of its container."""
    if isinstance(plain, (dict, list)) and plain:
        keys = plain if isinstance(plain, dict) else range(len(plain))
        size, key = max((_size(plain[key]), key) for key in keys)
        if 2 * size > _size(plain):
            return _largest_part(plain[key], f"{path}[{key!r}]")
    return path


def encode(meta: object) -> str | None:
    if meta is None:
        return None
    plain = _plain(meta, "meta", ())
    text = _json(plain)
    if (size := len(text.encode())) > _MAX_BYTES:
        raise LimitError(
            f"{_largest_part(plain, 'meta')} is too large: all of meta takes {size} bytes as JSON, "
            f"and the limit is {_MAX_BYTES}. Put arrays among the weights"
        )
    return text


def decode(text: str | None) -> Any:
    return None if text is None else _encoder_and_decoder()[1](text)
