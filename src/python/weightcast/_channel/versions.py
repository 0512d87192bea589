"""The values that identify a version.

A run is one unbroken numbering of versions, with a random id. Two numbers compare only within one
run, and a run and a number identify the same weights on every host.
"""

from typing import Any, Literal, NamedTuple


class VersionNumber(int):
    """The `int` that `publish` returns. It remembers its run, also when it is pickled.

    Attributes:
        run: The id of its run.
    """

    run: int = 0


def number_in_run(number: int, run: int) -> VersionNumber:
    numbered = VersionNumber(number)
    numbered.run = run
    return numbered


def run_of(number: int) -> int:
    """0, which stands for any run, if it is a plain number."""
    return number.run if isinstance(number, VersionNumber) else 0


class _Fields(NamedTuple):
    number: int
    step: int
    meta: Any = None


class Version(_Fields):
    """One version of a channel. It unpacks into its number, step and meta.

    Attributes:
        number: From 1; 0 stands for none.
        step: The tag that it was published with.
        meta: The JSON value that it was published with, or None.
        run: The id of its run; 0 for none.
    """

    run: int = 0


class Status(NamedTuple):
    """The state of a channel, as one subscriber sees it.

    Attributes:
        newest: The number of the version that a pull would bring; 0 if there is none.
        run: The id of that version's run; 0 if there is none.
        learner: "running" while more versions may come, "finished" once the learner has closed
            normally, "lost" after any other end, and "unreachable" behind a silent relay or
            remote.
        age: The seconds since the newest version reached this host; None if there is none.
    """

    newest: int
    run: int
    learner: Literal["running", "finished", "lost", "unreachable"]
    age: float | None
