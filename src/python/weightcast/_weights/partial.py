"""Picks the tensors that a publish with `only` reads, so that it need not look at the others."""

from collections import defaultdict

from .. import _native


class Subsets:
    """Subsets of tensors that the library has just accepted all together.

    A subset includes the tensors that are tied to its own, so that the library can still refuse a
    tie that has come apart. Every tie was intact just now, so the addresses show them all.
    """

    def __init__(self, tensors: _native.Tensors) -> None:
        self._tensors = tensors
        at_address: defaultdict[int, list[int]] = defaultdict(list)
        self._indices: dict[str, list[int]] = {}
        for i, (name, address) in enumerate(zip(tensors.names, tensors.addresses(), strict=True)):
            self._indices[name] = tied = at_address[address] if address else []
            tied.append(i)
        self._last: tuple[tuple[str, ...], _native.Tensors] = (), tensors

    def pick(self, only: tuple[str, ...]) -> _native.Tensors:
        """A name that the tensors lack is left for the library to report."""
        if only != self._last[0]:
            indices = sorted({i for name in only for i in self._indices.get(name, ())})
            names = tuple(map(self._tensors.names.__getitem__, indices))
            values = tuple(map(self._tensors.values.__getitem__, indices))
            self._last = only, _native.Tensors(names, values, None, False)
        return self._last[1]
