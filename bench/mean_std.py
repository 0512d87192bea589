"""Times `RunningMeanStd` against the NumPy class that Gymnasium and Stable-Baselines3 use, which
serves one process only.

The two take turns on the same batches. Each figure is the median of the rounds.
"""

import argparse
import os
import statistics
import time

import numpy as np

import weightcast

BATCHES = [
    (1, (4,), "float32"),
    (64, (17,), "float32"),
    (100_000, (), "float64"),
    (4096, (376,), "float32"),
    (128, (84, 84), "uint8"),
]


class Plain:
    def __init__(self, shape):
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def update(self, batch):
        rows, gap = len(batch), batch.mean(axis=0) - self.mean
        total = self.count + rows
        squares = self.var * self.count + batch.var(axis=0) * rows
        self.var = (squares + np.square(gap) * self.count * rows / total) / total
        self.mean, self.count = self.mean + gap * rows / total, total

    def normalize(self, x):
        return (x - self.mean) / np.sqrt(self.var + 1e-8)


def microseconds(function, batch):
    calls = max(1, 200_000 // (batch.size + 1000))
    start = time.perf_counter()
    for _ in range(calls):
        function(batch)
    return 1e6 * (time.perf_counter() - start) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds, random = parser.parse_args().rounds, np.random.default_rng(0)
    print(f"NumPy {np.__version__}, load {os.getloadavg()[0]:.1f}, microseconds for each call")
    print(f"{'batch':24}   update    NumPy normalize    NumPy")
    for rows, shape, dtype in BATCHES:
        batch, plain = random.uniform(0, 255, (rows, *shape)).astype(dtype), Plain(shape)
        with weightcast.RunningMeanStd(f"bench-mean-std-{os.getpid()}", shape) as ours:
            calls = ours.update, plain.update, ours.normalize, plain.normalize
            times = [[microseconds(call, batch) for call in calls] for _ in range(rounds)]
            np.testing.assert_allclose(ours.mean, plain.mean, rtol=1e-4)
        medians = "".join(f"{statistics.median(side):9.1f}" for side in zip(*times, strict=True))
        print(f"{f'{dtype}{list(batch.shape)}':24}{medians}")


if __name__ == "__main__":
    main()
