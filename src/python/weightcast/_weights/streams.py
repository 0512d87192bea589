"""Publishes tensors that are all at hand, or that come one at a time."""

import contextlib
from collections.abc import ItemsView, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._errors import Error, InvalidTypeError
from .flatten import tensors_of
from .names import Names

Pairs: TypeAlias = Iterable[tuple[str, Any]]
Source: TypeAlias = _native.Tensors | Iterator[_native.Tensors]

_SEQUENCES = tuple, list


class Terms(NamedTuple):
    """The arguments of the extension's `publish` that follow the tensors."""

    only: tuple[str, ...] | None
    step: int
    keep: bool
    timeout: float | None
    meta: str | None


def _is_pair(item: object) -> bool:
    return isinstance(item, _SEQUENCES) and len(item) == 2 and isinstance(item[0], str)


def are_pairs(weights: object) -> bool:
    if isinstance(weights, (list, tuple)):
        return bool(weights) and _is_pair(weights[0])
    return isinstance(weights, (Iterator, ItemsView))


def one_by_one(pairs: Pairs, names: Names) -> Iterator[_native.Tensors]:
    """Holds no tensor while the next is being made.

    Flattening takes longer than copying a small tensor. So once it has given a value back as it
    was, further values of that type only need their names.
    """
    plain_types: set[type] = set()
    for pair in pairs:
        if not _is_pair(pair):
            raise InvalidTypeError(f"expected a pair (name, tensor), not a {type(pair).__name__}")
        key, value = pair
        if type(value) not in plain_types:
            tensors = tensors_of({key: value}, names)
            if len(tensors.values) == 1 and tensors.values[0] is value:
                plain_types.add(type(value))
            if tensors.names:  # else it is left out
                yield tensors
            del tensors
        elif (name := names.find(key)) is not None:
            yield _native.Tensors((name,), (value,), None, False)
        del pair, value


@contextlib.contextmanager
def withdrawing(handle: _native.Publisher) -> Iterator[None]:
    """An error in this block ends the publish, and reaches the other ranks if there are any."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Error):
            handle.withdraw(ascii(error))
        raise


def send(handle: _native.Publisher, source: Source, terms: Terms) -> int:
    if isinstance(source, _native.Tensors):
        return handle.publish(source, *terms, None)
    try:
        handle.publish(None, *terms, None)
        with withdrawing(handle):
            for tensors in source:
                handle.write(tensors)
                del tensors
        return handle.commit()
    except BaseException as error:  # Ctrl-C between two calls must leave no slot claimed
        if not isinstance(error, Error):  # else it has ended, or it never began
            with contextlib.suppress(Error):
                handle.cancel()
        raise
