"""The addresses of remotes, and the fetcher for a process that opens no subscriber with one."""

import os
import re

from .. import _native
from .._errors import InvalidError, InvalidTypeError
from .._lifetime import Closable
from .._types import Location
from .versions import VersionNumber, number_in_run

# The library takes this for an address and not for a folder, and refuses it if it knows no such.
_SCHEME = re.compile(rb"[^/]*:\d*(/|$)")


def encode_path(path: Location, what: str) -> bytes:
    """Messages leave the value out, since a remote's address may hold a password."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"{what} must be a str or a path, not {type(path)}")
    try:
        return os.fsencode(os.path.expanduser(path))
    except ValueError:
        raise InvalidError(f"{what} holds a character that no path can") from None


def address_of(remote: Location | None) -> bytes | None:
    """A folder is made absolute, so that it means the same after a chdir or in another process."""
    if remote is None:
        return None
    address = encode_path(remote, "remote")
    if not address or address.startswith((b"/", b"~")) or _SCHEME.match(address):
        return address
    return os.path.join(os.getcwdb(), address)


def keeps_all(history: object, remote: Location | None) -> bool:
    if history not in (None, "all"):
        raise InvalidError(f'history must be "all" or None, not {history!r}')
    if history and remote is None:
        raise InvalidError("history is for a remote's log, so it needs a remote")
    return history == "all"


class Fetcher(Closable):
    """Keeps a mirror of a remote's channel on this host, as `weightcast fetch` does.

    A `Subscriber` with `remote` does this by itself. A fetcher is for code that must not wait for
    the channel to exist, or that cannot name the remote.

    Raises:
        ExistsError: This host fetches that name from another remote.
    """

    def __init__(self, name: str, remote: Location) -> None:
        self._name, self._handle = name, _native.Fetcher.open(name, address_of(remote))

    def wait(self, timeout: float | None = None) -> VersionNumber:
        """Waits until the learner has finished, and returns its last version once that is here.

        It also logs the fetcher's warnings, and raises if the log cannot be read.
        """
        return number_in_run(*self._handle.wait(timeout))

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._handle.closed

    def close(self) -> None:
        """Stops fetching. The mirror lasts while any process has it open."""
        self._handle.close()

    def _detail(self) -> str:
        return repr(self._name)
