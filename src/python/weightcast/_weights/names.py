"""Finds the channel's name for a tensor: by the caller's `rename`, and across the wrappers of
torch.compile, DDP, FSDP and checkpointing."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

from .._errors import InvalidError, InvalidTypeError, MismatchError
from .._torch.modules import WRAPPED_CHILDREN
from .trees import TensorInfo

Rename: TypeAlias = Callable[[str], "str | None"]

_CERTAIN = "|".join(WRAPPED_CHILDREN)
_CERTAIN_WRAPPERS = re.compile(rf"(?<![^.])(?:{_CERTAIN})\.")
_WRAPPERS = re.compile(rf"(?<![^.])(?:{_CERTAIN}|module)\.")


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


def _match(keys: tuple[str, ...], known: frozenset[str]) -> tuple[str, ...]:
    """The known name for each key, across wrappers. A key that has none stays as it is."""
    _require_texts(keys)
    if known.issuperset(keys):
        return keys
    if known.issuperset(names := unwrapped(keys)):
        return names
    free = [(_WRAPPERS.sub("", name), name) for name in known.difference(keys)]
    counts = Counter(bare for bare, _ in free)
    unique = {bare: name for bare, name in free if counts[bare] == 1}
    return tuple(key if key in known else unique.pop(_WRAPPERS.sub("", key), key) for key in keys)


class Names:
    """The names of a channel's tensors, or with None of a channel that is yet to be made or met.

    Attributes:
        is_open: Whether there is a channel.
        stored: The channel's tensors.
        rename: The caller's function. It is asked once about each name.
        is_subset: Whether weights may lack some of the channel's tensors.
    """

    def __init__(
        self, stored: Mapping[str, TensorInfo] | None = None, rename: Rename | None = None
    ) -> None:
        if rename is not None and not callable(rename):
            raise InvalidTypeError(
                f"rename must be a function, such as a dict's get, not a {type(rename).__name__}"
            )
        self.is_open, self.rename = stored is not None, rename
        self.stored, self.is_subset = stored or {}, False
        self._names = frozenset(self.stored)
        self._renamed: dict[str, str | None] = {}
        self._last: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
        self._last_renamed: tuple[tuple[str, ...], tuple[str | None, ...]] = ((), ())

    def within(self, stored: Mapping[str, TensorInfo], *, is_subset: bool = False) -> Names:
        """The same `rename`, for a channel that has these tensors."""
        opened = Names(stored, self.rename)
        opened._renamed, opened.is_subset = self._renamed, is_subset
        return opened

    def renamed(self, keys: tuple[str, ...]) -> list[str | None]:
        """What `rename` makes of each key."""
        if self.rename is None:
            return list(keys)
        last_keys, names = self._last_renamed
        if keys != last_keys:
            names = self._rename_all(self.rename, keys)
            self._last_renamed = keys, names
        return list(names)

    def _rename_all(self, rename: Rename, keys: tuple[str, ...]) -> tuple[str | None, ...]:
        _require_texts(keys)
        sources: dict[str, str] = {}
        for key in keys:
            if key not in self._renamed:
                if not isinstance(answer := rename(key), str | None):
                    raise InvalidTypeError(f"rename({key!r}) gave {answer!r}, not a str or None")
                self._renamed[key] = answer
            if (name := self._renamed[key]) is not None and sources.setdefault(name, key) != key:
                raise InvalidError(f"rename gives {name!r} for both {sources[name]!r} and {key!r}")
        return tuple(map(self._renamed.__getitem__, keys))

    def match(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """The channel's name for each renamed key. One with none stays, for C to report."""
        if not self.is_open:
            return keys
        last_keys, names = self._last
        if keys != last_keys:
            names = _match(keys, self._names)
            self._last = keys, names
        return names

    def find(self, key: str) -> str | None:
        """What `renamed` and `match` make of one key."""
        if self.rename is None and key in self._names:
            return key
        name = self.renamed((key,))[0]
        return None if name is None else _match((name,), self._names)[0]

    def select(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """The channel's names for `only`. A tensor subclass gives those of its inner tensors."""
        renamed = keys if self.rename is None else self._select_renamed(self.rename, keys)
        names = _match(renamed, self._names)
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

    def _select_renamed(self, rename: Rename, keys: tuple[str, ...]) -> tuple[str, ...]:
        """A key that `rename` leaves out is dropped only if some weights have had it."""
        names = []
        for key in _match(keys, frozenset(self._renamed)):
            is_known = key in self._renamed
            if (name := self._rename_all(rename, (key,))[0]) is not None:
                names.append(name)
            elif not is_known:
                del self._renamed[key]
                raise MismatchError(
                    f"only names {key!r}, which is not one of the weights' own names"
                )
        if not names:
            raise InvalidError("only names no tensor but those that rename leaves out")
        return tuple(names)
