"""A channel with 2,000 subscribers.

Linux searches all of a file's locks in every call on one of them, and each subscriber holds two.
The bare limits make the same calls on a file that has as many.
"""

import contextlib
import fcntl
import os
import resource
import struct
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

import weightcast
from cases import Row
from turns import measure

COUNT = 2000
OPENS_PER_ROUND = 10


def request(kind: int, byte: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0)


def take_locks(path: str, number: int) -> int:
    """Opens the file, and locks one byte that all share and one of its own."""
    descriptor = os.open(path, os.O_RDWR)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request(fcntl.F_RDLCK, 0))
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request(fcntl.F_WRLCK, 2 + number))
    return descriptor


def time_opening(open_one: Callable[[], Callable[[], object]]) -> float:
    """`open_one` returns what closes it again, which is not timed."""
    spent = 0.0
    for _ in range(OPENS_PER_ROUND):
        start = time.perf_counter()
        close = open_one()
        spent += time.perf_counter() - start
        close()
    return spent / OPENS_PER_ROUND


def rows(rounds: int) -> Iterator[Row]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    crowded, empty = (f"bench-{label}-{os.getpid()}" for label in ("crowded", "empty"))
    sent, got = {"w": np.ones(1000, np.float32)}, {"w": np.zeros(1000, np.float32)}
    with contextlib.ExitStack() as stack:
        learner = stack.enter_context(weightcast.Publisher(crowded, sent))
        stack.enter_context(weightcast.Publisher(empty, sent)).publish()
        learner.publish()
        file = stack.enter_context(tempfile.NamedTemporaryFile())
        for _ in range(COUNT - 1):
            stack.enter_context(weightcast.Subscriber(crowded, got)).pull()
        for number in range(COUNT):
            stack.callback(os.close, take_locks(file.name, number))

        def open_first() -> Callable[[], object]:
            return weightcast.Subscriber(empty, got).close

        def open_first_and_lock() -> Callable[[], object]:
            close, descriptor = open_first(), take_locks(file.name, COUNT)

            def close_both() -> None:
                close()
                os.close(descriptor)

            return close_both

        ways = (lambda: weightcast.Subscriber(crowded, got).close, open_first, open_first_and_lock)
        last, first, bare = zip(*(map(time_opening, ways) for _ in range(rounds)), strict=True)
        case = "Opening the 2,000th subscriber"
        yield Row(case, last, "Opening the first", first, 2)
        yield Row(case, last, "Opening the first, and taking two locks beside 4,000", bare)

        stack.enter_context(weightcast.Subscriber(crowded, got)).pull()
        np.testing.assert_array_equal(got["w"], sent["w"])
        probes = [request(fcntl.F_WRLCK, 2 + number) for number in range(COUNT)]
        actions = {
            "wait": lambda: learner.wait_for_readers(COUNT, timeout=0),
            "probe": lambda: [fcntl.fcntl(file, fcntl.F_OFD_GETLK, probe) for probe in probes],
        }
        times = measure(actions, rounds)
        case = "`wait_for_readers` with 2,000 that have read"
        yield Row(case, times["wait"], "Probing 2,000 locks", times["probe"])
