"""How long to wait for an object to exist, and the warnings that waits give."""

import logging
import os

from ._errors import Error
from ._inspect import stat
from ._native import ls

EXISTENCE_TIMEOUT = 600.0  # seconds
WARN_AFTER = 10.0  # seconds

_MOST_NAMES = 20


def warn(message: str) -> None:
    """The extension module passes the library's warnings to this."""
    logging.getLogger("weightcast").warning("%s", message)


def _is_live(name: str) -> bool:
    try:
        return stat(name).participants > 0
    except Error:  # gone since it was listed, or not this release's
        return False


def _has_no_tensors(name: str) -> bool:
    """Whether it is a channel that only a pusher or a fetcher holds."""
    try:
        stats = stat(name)
    except Error:
        return False
    return stats.kind == "channel" and stats.channel is None and not stats.owner_alive


def warn_if_overdue(name: str, seconds: float) -> bool:
    """The extension module calls this throughout a wait for `name`, until it returns True."""
    if seconds < WARN_AFTER:
        return False
    live = [other for other in ls() if "@" not in other and _is_live(other)]
    if name not in live:  # an object that exists is only slow to open
        shown = ", ".join(map(repr, live[:_MOST_NAMES])) or "none"
        logging.getLogger("weightcast").warning(
            "still waiting for %r to be created in %s; names that exist there: %s%s",
            name,
            os.environ.get("WEIGHTCAST_DIR") or "/dev/shm",
            shown,
            f" and {len(live) - _MOST_NAMES} more" if len(live) > _MOST_NAMES else "",
        )
    elif _has_no_tensors(name):
        warn(f"still waiting for a learner to create {name!r}, on this host or in its remote")
    return True
