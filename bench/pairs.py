"""Times weightcast and one reference in turn, each after a step that is not timed."""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import weightcast
from cases import Row
from turns import Action, measure


class Stopwatch:
    """A clock that stands still during `prepare`."""

    def __init__(self, prepare: Action | None) -> None:
        self._prepare, self._paused = prepare, 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self._paused

    def run(self, action: Action) -> None:
        if self._prepare is not None:
            start = time.perf_counter()
            self._prepare()
            self._paused += time.perf_counter() - start
        action()


def compare(
    case: str,
    action: Action,
    reference: str,
    reference_action: Action,
    rounds: int,
    target: float | None = None,
    *,
    prepare: Action | None = None,
) -> Row:
    """`prepare` comes before every call of either action, so both find the cache as it left it."""
    clock = Stopwatch(prepare)
    actions = {case: action, reference: reference_action}
    timed: dict[str, Action] = {k: functools.partial(clock.run, a) for k, a in actions.items()}
    samples = measure(timed, rounds, clock)
    return Row(case, samples[case], reference, samples[reference], target)


@contextmanager
def channel(
    learner: Any, actor: Any = None, **options: Any
) -> Iterator[tuple[weightcast.Publisher, weightcast.Subscriber]]:
    """Both ends of a new channel that has a version. The options are the subscriber's."""
    with (
        weightcast.Publisher(f"bench-pair-{os.getpid()}", learner) as publisher,
        weightcast.Subscriber(publisher.name, actor, **options) as subscriber,
    ):
        publisher.publish()
        yield publisher, subscriber


def require_equal(case: str, got: Any, expected: Any) -> None:
    """For two sequences of tensors of one framework."""
    if not all((a == b).all() for a, b in zip(got, expected, strict=True)):
        raise RuntimeError(f"{case} delivered wrong weights")
