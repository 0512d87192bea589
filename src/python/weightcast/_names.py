"""Matches tensor names across the wrappers of torch.compile, DDP, FSDP and checkpointing."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ._errors import InvalidTypeError

# Children that wrappers leave out of the keys of state_dict(), though not of named_parameters().
HIDDEN_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")

_CERTAIN = "|".join(("_orig_mod", *HIDDEN_CHILDREN))
_CERTAIN_WRAPPERS = re.compile(rf"(?<![^.])(?:{_CERTAIN})\.")
_WRAPPERS = re.compile(rf"(?<![^.])(?:{_CERTAIN}|module)\.")


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def _require_texts(keys: tuple[object, ...]) -> None:
    for key in keys:
        if not isinstance(key, str):
            raise InvalidTypeError(f"a tensor's name must be a str, not {key!r}")


def unwrapped(keys: tuple[str, ...]) -> tuple[str, ...]:
    """The names to store for a mapping's keys.

    Models have submodules called `module` of their own, so that goes only where it leads them all.
    """
    _require_texts(keys)
    names = tuple(_CERTAIN_WRAPPERS.sub("", key) for key in keys)
    while names and all(name.startswith("module.") for name in names):
        names = tuple(name.removeprefix("module.") for name in names)
    return names if len(set(names)) == len(names) else keys


class Names:
    """A channel's tensor names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._last: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())

    def match(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """The channel's name for each key. One with none stays, for the library to report."""
        last_keys, names = self._last
        if keys != last_keys:
            names = self._match(keys)
            self._last = keys, names
        return names

    def select(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """As `match`, but the key of a tensor subclass gives the names of its inner tensors."""
        names = self._match(keys)
        if self._names.issuperset(names):
            return names
        inner = defaultdict(list)
        for name in self._names:
            parts = _WRAPPERS.sub("", name).split(".")
            for length in range(1, len(parts)):
                inner[".".join(parts[:length])].append(name)
        return tuple(
            found
            for name in names
            for found in (name not in self._names and inner[_WRAPPERS.sub("", name)]) or (name,)
        )

    def _match(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        _require_texts(keys)
        if self._names.issuperset(keys):
            return keys
        if self._names.issuperset(names := unwrapped(keys)):
            return names
        free = [(_WRAPPERS.sub("", name), name) for name in self._names.difference(keys)]
        counts = Counter(bare for bare, _ in free)
        unique = {bare: name for bare, name in free if counts[bare] == 1}
        return tuple(
            key if key in self._names else unique.pop(_WRAPPERS.sub("", key), key) for key in keys
        )
