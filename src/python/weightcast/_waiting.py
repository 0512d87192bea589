"""How long to wait for an object to exist, and the warnings that waits give."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from ._errors import Error
from ._imports import importing
from ._native import ls

if TYPE_CHECKING:
    from ._inspect import Stats

EXISTENCE_TIMEOUT = 600.0  # seconds
WARN_AFTER = 10.0  # seconds

_MOST_NAMES = 20


def warn(message: str) -> None:
    """Logs a warning, of the package's or of the library's, without importing `logging`.

    A program that has not imported it has set no handler, so the message would only be printed.
    """
    if get_logger := getattr(sys.modules.get("logging"), "getLogger", None):
        get_logger("weightcast").warning("%s", message)
    elif sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # it is broken or closed
            print(message, file=sys.stderr, flush=True)


def _stats_of(name: str) -> "Stats | None":
    with importing:
        from ._inspect import stat

    try:
        return stat(name)
    except Error:  # gone since it was listed, or not this release's
        return None


def _is_live(name: str) -> bool:
    return (stats := _stats_of(name)) is not None and stats.participants > 0


def _has_no_tensors(name: str) -> bool:
    """Whether it is a channel that only a pusher or a fetcher holds."""
    if (stats := _stats_of(name)) is None:
        return False
    return stats.kind == "channel" and stats.channel is None and not stats.owner_alive


def warn_if_overdue(name: str, seconds: float) -> bool:
    """The extension module calls this throughout a wait for `name`, until it returns True."""
    if seconds < WARN_AFTER:
        return False
    live = [other for other in ls() if "@" not in other and _is_live(other)]
    if name not in live:  # an object that exists is only slow to open
        shown = ", ".join(map(repr, live[:_MOST_NAMES])) or "none"
        if len(live) > _MOST_NAMES:
            shown += f" and {len(live) - _MOST_NAMES} more"
        folder = os.environ.get("WEIGHTCAST_DIR") or "/dev/shm"
        warn(
            f"still waiting for {name!r} to be created in {folder}; names that exist there: {shown}"
        )
    elif _has_no_tensors(name):
        warn(f"still waiting for a learner to create {name!r}, on this host or in its remote")
    return True
