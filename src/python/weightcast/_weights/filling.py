"""Fills weights in place, with the effect that `load_state_dict` has on each module among them."""

from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from .._errors import InvalidError
from .flatten import Flat, Weights, flatten
from .names import Names
from .staging import list_destination
from .trees import Leaves

T = TypeVar("T")


def flatten_destination(leaves: Leaves, names: Names) -> Flat:
    """The tensors that a pull must write, some of which may be temporary ones."""
    if leaves.computed is not None:
        raise InvalidError(
            f"{leaves.computed!r} is a lazy stack, whose tensors are made when asked for, "
            "so it cannot be filled in place: use its contiguous(), or read()"
        )
    flat = flatten(leaves, names, list_destination, writable=True)
    if not flat.tensors.names:
        raise InvalidError(
            "the weights have no tensor to fill: a frozen module has none, and rename may have "
            "left out all that there are"
        )
    return flat


def flatten_own(leaves: Leaves, names: Names, flat: Flat) -> Flat:
    """The tensors that the weights themselves hold, whatever `flatten_destination` made of them."""
    if flat.is_direct:
        return flat
    # `rename` knows the keys of a `state_dict()`, which need not be those tensors' names.
    names = names if flat.is_plain else Names()
    return flatten(leaves, names, lambda _prefix, own, _names: own, writable=True)


def _first_moved(own: Flat, other: Flat) -> str | None:
    """The name of a tensor that lies elsewhere in the other listing."""
    theirs = dict(zip(other.tensors.names, other.tensors.values, strict=True))
    pairs = zip(own.tensors.names, own.tensors.values, strict=True)
    differing = {name: value for name, value in pairs if theirs.get(name, value) is not value}
    here, there = (
        _native.Tensors(tuple(differing), values, None, True).addresses()
        for values in (tuple(differing.values()), tuple(theirs[name] for name in differing))
    )
    return next((n for n, a, b in zip(differing, here, there, strict=True) if a != b), None)


def require_lasting(weights: Weights, names: Names, own: Flat, before: Flat | None = None) -> None:
    """Refuses a function or mapping that makes new tensors whenever it is asked for them.

    It asks once more, unless the tensors lie where those of an earlier listing do.
    """
    if before and before.tensors.names == own.tensors.names and not _first_moved(own, before):
        return
    leaves = Leaves(weights)
    again = flatten_own(leaves, names, flatten_destination(leaves, names))
    if (name := _first_moved(own, again)) is not None:
        raise InvalidError(
            f"tensor {name!r} is a new copy each time that the weights are asked for it, so a pull "
            "would fill only that copy: give the tensor itself, or use read()"
        )


def write_and_load(flat: Flat, write: Callable[[_native.Tensors], T]) -> T:
    """Has `write` fill the tensors of `flatten_destination`, and then runs the load code."""
    for loader in (loaders := flat.loaders):
        loader.prepare()
    result = write(flat.tensors)
    for loader in loaders:
        loader.run()
    return result


def fill(weights: Any, names: Names, write: Callable[[_native.Tensors], T]) -> T:
    """Has `write` fill weights that are passed to one call."""
    leaves = Leaves(weights)
    flat = flatten_destination(leaves, names)
    if leaves.containers is None:
        require_lasting(weights, names, flatten_own(leaves, names, flat))
    return write_and_load(flat, write)
