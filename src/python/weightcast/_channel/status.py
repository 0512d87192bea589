"""What a subscriber can tell of its channel without reading a version."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .. import _native
from .._errors import PublisherLostError, TimeoutError


class Status(NamedTuple):
    """The state of a channel, as one subscriber sees it.

    Attributes:
        newest: The number of the version that a pull would bring; 0 if there is none.
        run: The random id of that version's run. A run is one unbroken numbering of versions, so
            two numbers compare only if their runs are the same.
        learner: "running" while more versions may come, "finished" once the learner has closed
            and `newest` is its last version, and otherwise "lost". A learner that had gone before
            the subscriber was opened counts as lost.
    """

    newest: int
    run: int
    learner: Literal["running", "finished", "lost"]


def status_of(handle: _native.Subscriber) -> Status:
    """Asks what `follow` would do next if it had just yielded the newest version."""
    learner: Literal["running", "finished", "lost"]
    try:
        learner = "running" if handle.follow(handle.newest(), False, 0, 0) else "finished"
    except TimeoutError:  # it would have waited for the learner's first version
        learner = "running"
    except PublisherLostError:
        learner = "lost"
    number, _, run = handle.newest()  # read last, since a learner that has ended adds none
    return Status(number, run, learner)
