"""Weights that are used in call after call, and flattened again only when their guard says so."""

import contextlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

from .. import _native
from .._errors import MismatchError
from .._torch import modules
from .flatten import Flat, Weights, flatten
from .names import Names
from .partial import Subsets
from .streams import Terms, send
from .trees import Leaves, Watched


def _record(watched: Iterable[Watched], records: list[Any]) -> None:
    """Adds each owner, key and container in the form that containers.h describes."""
    for owner, key, container in watched:
        if isinstance(container, dict):
            records += owner, key, container
            if container:  # a module has eight, and most are empty
                for item in dict.items(container):
                    records += item
            records.append(container)
        elif isinstance(container, (list, set)):
            records += owner, key, container, *container, container


class Guarded:
    """Weights and their guard.

    Attributes:
        is_watched: The guard sees every container. It cannot see into a function or a pytree, so
            for those each call must begin with `look`.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights, self.guard = weights, _native.Guard()
        self._adopt(Leaves(weights))

    def _adopt(self, leaves: Leaves) -> None:
        self.guard.note_replaced()
        self._leaves, self.is_watched = leaves, leaves.containers is not None

    def look(self) -> None:
        if not (leaves := Leaves(self.weights)).equals(self._leaves):
            self._adopt(leaves)

    def leaves(self) -> Leaves:
        """The leaves as they are now."""
        if self.is_watched and self.guard.is_replaced():
            self._adopt(Leaves(self.weights))
        return self._leaves

    def watch(self, flat: Flat, hooks: tuple[str, ...]) -> None:
        """Makes the guard compare with these flattened leaves from now on."""
        owners = [vars(module) for tree in flat.trees for module in tree.modules]
        records: list[Any] = []
        _record(self._leaves.containers or (), records)
        _record(((o, key, o.get(key)) for o in owners for key in modules.PARTS), records)
        hooks_at = len(records)
        _record(((o, key, o.get(key)) for o in owners for key in hooks), records)
        _record(modules.non_persistent_sets(owners), records)
        attributes = chain(flat.attributes, *map(modules.scripted_attributes, flat.trees))
        self.guard.watch(tuple(records), tuple(attributes), hooks_at)


class Binding(Guarded):
    """The weights that a publisher reads.

    Attributes:
        tensors, is_buffer: As they were last flattened.
        is_steady: Those stay right for as long as the guard finds nothing replaced.
    """

    def __init__(self, weights: Weights, names: Names) -> None:
        super().__init__(weights)
        self.use(names)

    def use(self, names: Names) -> None:
        """Flattens the weights, and names the tensors as that channel does from now on."""
        leaves = self.leaves()
        self.guard.note_replaced()
        self._subsets: Subsets | None = None
        flat = flatten(leaves, names)
        self._names, self.tensors, self.is_buffer = names, flat.tensors, flat.is_buffer
        self.is_steady = flat.is_plain and self.is_watched
        # Other modules need a new state_dict() for each version, and a new channel will call again.
        if flat.is_plain and names.is_open:
            self.watch(flat, modules.SAVE_HOOKS)

    def current(self) -> _native.Tensors:
        if not self.is_watched:
            self.look()
        if self.guard.is_replaced():
            self.use(self._names)
        return self.tensors

    def send_some(self, handle: _native.Publisher, only: tuple[str, ...], terms: Terms) -> int:
        """Publishes with `only`, after a call of `current`.

        The library may refuse a subset, for instance if a failed publish has spoilt the only slot.
        It has written nothing then, and gets all the tensors, to publish or to say what is wrong.
        """
        if self._subsets is not None:
            with contextlib.suppress(MismatchError):
                return send(handle, self._subsets.pick(only), terms)
        version = send(handle, self.tensors, terms)
        if self.is_steady and self._subsets is None:
            self._subsets = Subsets(self.tensors)
        return version
