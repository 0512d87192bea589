"""What a fork costs a reader that holds snapshots."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import Child
from weightcast import Publisher, Subscriber

SIZE = 8 << 20


def private_bytes():
    """The process's anonymous memory, counted page by page."""
    report = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"^Anonymous: +(\d+) kB", report, re.MULTILINE)[1]) << 10


def read_then_drop(arrays):
    yield
    del arrays[1:]
    extremes, before = (arrays[0].min(), arrays[0].max()), private_bytes()
    arrays.clear()
    yield extremes, round((before - private_bytes()) / SIZE)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_fifty_snapshots_of_one_version_are_copied_once_for_all_children(name):
    weights = {"w": np.ones(SIZE, np.uint8)}
    with Publisher(name, weights, slots=2) as pub, Subscriber(name) as sub:
        pub.publish()
        arrays = [np.from_dlpack(sub.snapshot()["w"]) for _ in range(50)]
        before = private_bytes()
        with (
            Child(read_then_drop, arrays, method="fork") as first,
            Child(read_then_drop, arrays, method="fork") as second,
        ):
            first.step()
            second.step()
            assert round((private_bytes() - before) / SIZE) == 1
            arrays.clear()
            assert round((private_bytes() - before) / SIZE) == 0
            weights["w"][:] = 2
            for _ in range(2):  # into both slots
                pub.publish(timeout=0)
            assert first.step() == second.step() == ((1, 1), 1)
