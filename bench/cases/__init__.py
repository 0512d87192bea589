"""The cases of interfaces.py.

Each module has a function `rows(rounds)`, which yields a `Row` for each thing that it times. It
uses default options, and it raises if what it timed gave a wrong result.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """The seconds that weightcast and a reference took in the same rounds.

    Attributes:
        target: The most that the ratio of the two should be, if there is such a number.
    """

    case: str
    times: Sequence[float]
    reference: str
    reference_times: Sequence[float]
    target: float | None = None
