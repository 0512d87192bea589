"""Times a fold of eight contributions against `torch.stack(contributions).mean(0)`.

The two take turns on the same number of threads. A ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import os
import statistics
import time

import torch

import weightcast

WORKERS = 8


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def race(workers, contributions, rounds):
    """Each round's seconds: ours, and PyTorch's."""
    for _ in range(rounds):
        for worker, contribution in zip(workers, contributions, strict=True):
            worker.update(contribution)
        ours, _ = timed(workers[0].sync)
        theirs, mean = timed(lambda: torch.stack(contributions).mean(0))
        yield ours, theirs
    torch.testing.assert_close(workers[0].value(), mean)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100, help="in each contribution")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    contributions = [torch.randn(int(options.megabytes * 250_000)) for _ in range(WORKERS)]
    load = os.getloadavg()[0]
    print(f"PyTorch {torch.__version__}, {weightcast.host_isa()} kernels, load {load:.1f}")
    print("threads  fold ms  stack and mean ms  ratio")
    with contextlib.ExitStack() as stack:
        name = f"bench-fold-{os.getpid()}"
        workers = [stack.enter_context(weightcast.RunningState(name, contributions[0], rank=0))]
        for rank in range(1, WORKERS):
            workers.append(stack.enter_context(weightcast.RunningState.attach(name, rank)))
        for threads in sorted({1, weightcast.threads()}):
            weightcast.set_threads(threads)
            torch.set_num_threads(threads)
            times = list(race(workers, contributions, options.rounds))
            ours, theirs = (1e3 * statistics.median(side) for side in zip(*times, strict=True))
            ratio = statistics.median(b / a for a, b in times)
            print(f"{threads:7} {ours:8.2f} {theirs:18.2f} {ratio:6.1f}")


if __name__ == "__main__":
    main()
