"""Weights that are used in call after call, and flattened again only when their guard says so."""

from itertools import chain
from typing import Any

from .. import _native
from .._torch import modules
from .flatten import Flat, Weights, flatten
from .names import Names
from .trees import Leaves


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

    def watch(self, flat: Flat, module_keys: tuple[str, ...]) -> None:
        """Makes the guard compare with these flattened leaves from now on."""
        attributes = [*flat.attributes]
        watched: list[Any] = [
            (None, None, container) for container in self._leaves.containers or ()
        ]
        for tree in flat.trees:
            attributes += modules.scripted_attributes(tree)
            watched += [
                (o, key, o.get(key)) for o in map(vars, tree.modules) for key in module_keys
            ]
        records: list[Any] = []  # in the form that guard.c describes
        for owner, key, container in watched:
            if isinstance(container, dict):
                records += owner, key, container, *chain(*dict.items(container)), container
            elif isinstance(container, (list, set)):
                records += owner, key, container, *container, container
        self.guard.watch(tuple(records), tuple(attributes))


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
        flat = flatten(leaves, names)
        self._names, self.tensors, self.is_buffer = names, flat.tensors, flat.is_buffer
        self.is_steady = flat.is_plain and self.is_watched
        if flat.is_plain:  # or else each version needs a new state_dict()
            self.watch(flat, modules.SAVE_ATTRIBUTES)

    def current(self) -> _native.Tensors:
        if not self.is_watched:
            self.look()
        if self.guard.is_replaced():
            self.use(self._names)
        return self.tensors
