"""The search for a version that every rank of a reader can pin."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

Key: TypeAlias = tuple[int, int]  # a version's number and its run


class VersionSearch:
    """Decides which versions the ranks of one reader pin, until they all have the same one.

    On one host that takes two rounds, since any version that is pinned can be pinned by number. A
    rank behind a relay may lag or skip versions, so a few candidates stay pinned until it has got
    to one of them. The result is never older than a version that was pinned in the first round.

    The search does no I/O, so the ranks may talk in any way. Make one for each read, either in one
    place or on every rank. In each round the ranks act on its attributes, and it gets their
    reports in `advance`. A version is a pair of its number and its run, as in `Status`.

    Attributes:
        candidates: The versions that every rank pins by number if it can. It unpins all others.
        leader: The rank that then pins its newest version too, or None. Other ranks may do the
            same if they do not wait for it: a wait could be for a slot that the leader has pinned.
    """

    def __init__(self) -> None:
        self.candidates: list[Key] = []
        self.leader: int | None = 0
        self._oldest: Key = 0, 0  # that may be the result
        self._slowest = 0  # the lowest of the ranks' newest numbers in the last round

    def advance(
        self, pinned: Iterable[Iterable[Sequence[int]]], newest: Sequence[Sequence[int]]
    ) -> Key | None:
        """Returns the version that all ranks have pinned, or None if they need another round.

        Args:
            pinned: For each rank, the versions that it has pinned.
            newest: For each rank, what its newest version was before it tried to pin them.
        """
        pins = [{(number, run) for number, run in own} for own in pinned]
        if common := set.intersection(*pins):
            return max(common)
        offered = set.union(*pins)
        runs = {run for number, run in (*newest, *offered) if number}
        if len(runs) != 1:  # some mirror still has an earlier run, whose numbers mean nothing
            self.candidates, self.leader = [], None
            return None
        numbers, run = [number for number, _ in newest], runs.pop()
        if run != self._oldest[1]:
            self._oldest, self._slowest = max([*offered, (numbers[0], run)]), min(numbers)
        for own, number in zip(pins, numbers, strict=True):  # a rank cannot go back to these
            offered -= {key for key in self.candidates if key[0] <= number and key not in own}
        self.candidates = sorted(key for key in offered if key >= self._oldest)
        # A relay picks its next version as it delivers one, so that is the moment to pin another.
        needs_more = not self.candidates or min(numbers) != self._slowest
        self.leader = numbers.index(max(numbers)) if needs_more else None
        self._slowest = min(numbers)
        return None
