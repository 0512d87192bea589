"""Fills a restarted learner's weights with the last version that its channel or its remote has."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

from .._errors import NotFoundError
from .._types import Location
from .._weights.flatten import Weights
from .._weights.names import Rename
from .subscriber import Subscriber
from .versions import Version

OnAllRanks: TypeAlias = Callable[[Callable[[], object]], list[Any]]


class _Resumer(Subscriber):
    _resumes = True


def resume(
    name: str,
    weights: Weights,
    rename: Rename | None,
    remote: Location | None,
    on_all_ranks: OnAllRanks,
    until_created: contextlib.ExitStack,
) -> Version | None:
    """The subscriber stays open until the publisher exists, so that the channel and its run last
    even if the last actor leaves meanwhile."""
    opened: list[Subscriber] = []

    def find() -> tuple[int, int] | None:
        try:
            subscriber = _Resumer(name, weights, rename=rename, role="resume", remote=remote)
        except NotFoundError:
            return None
        opened.append(until_created.enter_context(subscriber))
        return subscriber.status()[:2]

    found = on_all_ranks(find)
    if not any(found):
        return None
    if any(theirs != found[0] for theirs in found):
        raise NotFoundError(
            f"channel {name!r} cannot be resumed, since the ranks' hosts do not all have one "
            f"version; in the order of the ranks they have {[f and f[0] for f in found]}. Load a "
            "checkpoint, and leave out resume"
        )

    def fill() -> None:
        opened[0]._pull(None, None if len(found) == 1 else found[0][0], waits=True)

    on_all_ranks(fill)
    return opened[0].held
