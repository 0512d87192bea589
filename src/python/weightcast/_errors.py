"""The exceptions. The extension module raises them by name."""

import builtins
from collections.abc import Iterable

from ._imports import importing


def nearest(name: object, names: Iterable[object]) -> str:
    """The end of a message about a name that is not among those."""
    with importing:
        import difflib

    found = difflib.get_close_matches(repr(name), [*map(repr, names)], n=1, cutoff=0)
    return f"; the nearest name is {found[0]}" if found else ""


class Error(Exception):
    """The base of every error that weightcast raises."""


class InvalidError(Error, ValueError):
    """A wrong argument, or a call out of order."""


class InvalidTypeError(InvalidError, TypeError):
    """An argument, or a value among the weights, is of the wrong type."""


class MismatchError(Error, ValueError):
    """A tensor's name, shape or dtype is not the object's. Nothing was written."""


class MissingKeyError(Error, KeyError):
    """There is no such tensor, parameter or gradient."""

    __str__ = Exception.__str__  # a KeyError's own would put the message in quotes


class LimitError(Error, ValueError):
    """Beyond a stated limit."""


class ClosedError(Error, ValueError):
    """The object was closed."""


class TimeoutError(Error, builtins.TimeoutError):
    """The wait ran out."""


class ExistsError(Error, FileExistsError):
    """The name has a live owner."""


class NotFoundError(Error, FileNotFoundError):
    """No live object has the name."""


class PeerLostError(Error):
    """The process that was waited for has died or closed.

    Attributes:
        finished: Whether it closed normally. If it did not, a successor may come.
    """

    finished: bool = False


class PublisherLostError(PeerLostError):
    """There is no newer version, and no publisher lives. The subscriber stays usable."""


class RejectedError(Error):
    """A batcher's server answered the request with a failure."""


class OutOfMemoryError(Error, MemoryError):
    """Out of private, shared or device memory."""


class RefusedError(Error):
    """A shared file is foreign, damaged, another user's or of another release's layout."""


class UnavailableError(Error):
    """This build or machine cannot do it, as without CUDA or its driver."""


class DeviceError(Error):
    """CUDA or one of its libraries failed."""
