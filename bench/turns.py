"""Times calls that take turns in one process, so that a busy machine slows all of them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

SAMPLE_SECONDS = 0.01

Action = Callable[[], object]
Clock = Callable[[], float]


def time_calls(action: Action, count: int, clock: Clock) -> float:
    start = clock()
    for _ in range(count):
        action()
    return (clock() - start) / count


def measure(
    actions: Mapping[str, Action], rounds: int, clock: Clock = time.perf_counter
) -> dict[str, list[float]]:
    """Each action's seconds per call, in each round."""
    counts = {
        label: max(1, round(SAMPLE_SECONDS / min(time_calls(action, n, clock) for n in (1, 2))))
        for label, action in actions.items()
    }
    samples: dict[str, list[float]] = {label: [] for label in actions}
    gc.collect()
    gc.freeze()  # or a collection would charge one contender for everybody's objects
    for _ in range(rounds):
        for label, action in actions.items():
            # Brings back to the cache what the others pushed out. Their writes to a shared actor
            # also count as local ones, from which a subscriber takes two pulls to settle.
            action()
            action()
            samples[label].append(time_calls(action, counts[label], clock))
    gc.unfreeze()
    return samples


def median_of(function: Callable[..., float], *columns: Sequence[float]) -> float:
    return statistics.median(map(function, *columns))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median of the rounds' ratios."""
    return median_of(lambda a, b: a / b, numerators, denominators)
