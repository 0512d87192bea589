"""Times a pool cycle between two processes, against crumpets' SharedTensorManager.

A cycle: a worker takes a set, gets its buffers as arrays and makes a message; a consumer turns the
message into tensors and lets them go. The two take turns, a few sets at a time, and the messages
travel between turns, so no transport is timed. The time is both processes' CPU time within their
turns and until their background threads are idle again, since crumpets frees a set on one.
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import time

import numpy as np
import torch
from crumpets.torch.shm import SharedTensorManager

import weightcast
from weightcast.compat import crumpets as compat

SETS, BATCH, TURNS = 32, 4, 20
SAMPLES = {"image": ((3, 32, 32), np.uint8), "label": ((), np.int64)}
BASELINE = "crumpets"


class Manager:
    def __init__(self, kind):
        self.manager = kind(SETS, BATCH, SAMPLES, device="cpu")

    def produce(self):
        return self.manager.pack(self.manager.next())

    def consume(self, message):
        return self.manager.unpack(message)

    def produce_with(self, label):
        arrays = self.manager.next()
        arrays["label"][:] = label
        return self.manager.pack(arrays)


class Pool:
    def __init__(self):
        spec = {key: ((BATCH, *shape), dtype) for key, (shape, dtype) in SAMPLES.items()}
        self.pool = weightcast.Pool(f"bench-pool-{os.getpid()}", spec, sets=SETS)

    def produce(self):
        buffers = self.pool.acquire()
        _arrays = {key: np.from_dlpack(buffers[key]) for key in SAMPLES}
        return buffers.send()

    def consume(self, ticket):
        buffers = self.pool.redeem(ticket)
        return {key: torch.from_dlpack(buffers[key]) for key in SAMPLES}

    def produce_with(self, label):
        buffers = self.pool.acquire()
        np.from_dlpack(buffers["label"])[:] = label
        return buffers.send()


def timed(action):
    """The result, and this process's CPU time less the cost of the pause itself."""
    start = time.process_time()
    result = action()
    time.sleep(0.002)
    middle = time.process_time()
    time.sleep(0.002)
    return result, (middle - start) - (time.process_time() - middle)


def work(connection, contenders):
    while name := connection.recv():
        contender = contenders[name]
        connection.send(contender.produce_with(len(name)))
        for _ in range(TURNS):
            connection.recv()
            connection.send(timed(lambda c=contender: [c.produce() for _ in range(SETS)]))


def consume_all(contender, messages):
    for message in messages:
        contender.consume(message)


def measure(connection, name, contender):
    """Seconds per cycle."""
    connection.send(name)
    if contender.consume(connection.recv())["label"].tolist() != [len(name)] * BATCH:
        raise SystemExit(f"{name} delivered a wrong batch")
    turns = []
    for _ in range(TURNS):
        connection.send(True)
        messages, produced = connection.recv()
        turns.append(produced + timed(lambda m=messages: consume_all(contender, m))[1])
    return statistics.median(turns) / SETS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    contenders = {
        BASELINE: Manager(SharedTensorManager),
        "weightcast.Pool": Pool(),
        "weightcast.compat.crumpets": Manager(compat.SharedTensorManager),
    }
    context = multiprocessing.get_context("fork")
    connection, theirs = context.Pipe()
    worker = context.Process(target=work, args=(theirs, contenders), daemon=True)
    worker.start()
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(measure(connection, name, contender))
    connection.send(None)
    worker.join()

    print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, {rounds} rounds")
    print(f"{'':28}{'us per cycle':>14}{'times faster':>14}")
    for name, samples in times.items():
        ratio = statistics.median(b / s for b, s in zip(times[BASELINE], samples, strict=True))
        print(f"{name:28}{statistics.median(samples) * 1e6:14.1f}{ratio:14.1f}")


if __name__ == "__main__":
    main()
