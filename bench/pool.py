"""Times a pool between two processes: its queue against other ways to pass a set, and its cycle
against crumpets' SharedTensorManager.

The queue: a producer takes a free set of 1 MB, stamps it and passes it on, and a consumer makes a
tensor of it, checks the stamp and frees it. Nobody fills the megabyte, which would cost all alike.
The time is the wall time for each set of a stream. With one set the two processes take turns, so
every pass has to wake the other. torch.multiprocessing.Queue passes tensors that are already in
shared memory, and gets them back as one byte through a pipe.

A cycle: a worker takes a set, gets its buffers as arrays and makes a message; a consumer turns the
message into tensors and lets them go. The two take turns, a few sets at a time, and the messages
travel between turns, so no transport is timed. The time is both processes' CPU time within their
turns and until their background threads are idle again, since crumpets frees a set on one.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import platform
import statistics
import time

import numpy as np
import torch
import torch.multiprocessing
from crumpets.torch.shm import SharedTensorManager

import weightcast
from weightcast.compat import crumpets as compat

SETS, BATCH, TURNS = 32, 4, 20
SAMPLES = {"image": ((3, 32, 32), np.uint8), "label": ((), np.int64)}
BASELINE = "crumpets"
FLOATS, STREAM_SECONDS = 2**18, 0.1


class PoolQueue:
    def __init__(self, sets):
        name = f"bench-{type(self).__name__}-{sets}-{os.getpid()}"
        self.pool = weightcast.Pool(name, {"x": (FLOATS, "float32")}, sets=sets)

    def put(self, stamp):
        with self.pool.acquire() as buffers:
            np.from_dlpack(buffers["x"])[-1] = stamp
            buffers.put()

    def get(self):
        with self.pool.get() as buffers:
            return torch.from_dlpack(buffers["x"])[-1].item()


class TicketPipe(PoolQueue):
    """The cheapest way to send a ticket: eight bytes, with no pickling and no framing."""

    def __init__(self, sets):
        super().__init__(sets)
        self.reader, self.writer = os.pipe()

    def put(self, stamp):
        with self.pool.acquire() as buffers:
            np.from_dlpack(buffers["x"])[-1] = stamp
            ticket = buffers.send()
        os.write(self.writer, ticket.to_bytes(8, "little"))

    def get(self):
        with self.pool.redeem(int.from_bytes(os.read(self.reader, 8), "little")) as buffers:
            return torch.from_dlpack(buffers["x"])[-1].item()


class TorchQueue:
    def __init__(self, sets):
        self.tensors = [torch.zeros(FLOATS).share_memory_() for _ in range(sets)]
        self.queue = torch.multiprocessing.get_context("fork").Queue()
        self.reader, self.writer = os.pipe()
        os.write(self.writer, bytes(range(sets)))

    def put(self, stamp):
        (index,) = os.read(self.reader, 1)
        self.tensors[index].numpy()[-1] = stamp
        self.queue.put((index, self.tensors[index]))

    def get(self):
        index, tensor = self.queue.get()
        stamp = tensor[-1].item()
        os.write(self.writer, bytes([index]))
        return stamp


def put_streams(connection, contenders):
    while request := connection.recv():
        name, count = request
        for stamp in range(count):
            contenders[name].put(stamp)


def time_stream(connection, name, contender, count):
    """Seconds per set."""
    start = time.perf_counter()
    connection.send((name, count))
    for stamp in range(count):
        if contender.get() != stamp:
            raise SystemExit(f"{name} delivered a wrong set")
    return (time.perf_counter() - start) / count


@contextlib.contextmanager
def worker(function, contenders):
    """The connection to a forked process that runs the function."""
    context = multiprocessing.get_context("fork")
    connection, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, contenders), daemon=True)
    process.start()
    yield connection
    connection.send(None)
    process.join()


def median_ratio(numerators, denominators):
    return statistics.median(n / d for n, d in zip(numerators, denominators, strict=True))


def compare_queues(rounds, sets):
    contenders = {
        "put and get": PoolQueue(sets),
        "a ticket through a pipe": TicketPipe(sets),
        "torch.multiprocessing.Queue": TorchQueue(sets),
    }
    times = {name: [] for name in contenders}
    with worker(put_streams, contenders) as connection:
        for _ in range(rounds + 1):  # the first warms up, and is left out
            for name, contender in contenders.items():
                count = math.ceil(STREAM_SECONDS / times[name][-1]) if times[name] else 100
                times[name].append(time_stream(connection, name, contender, count))
    print(f"\n{f'1 MB sets, {sets} in use':28}{'us per set':>14}{'times as long':>14}")
    for name, samples in times.items():
        ratio = median_ratio(samples[1:], times["put and get"][1:])
        print(f"{name:28}{statistics.median(samples[1:]) * 1e6:14.1f}{ratio:14.2f}")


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


def compare_cycles(rounds):
    contenders = {
        BASELINE: Manager(SharedTensorManager),
        "weightcast.Pool": Pool(),
        "weightcast.compat.crumpets": Manager(compat.SharedTensorManager),
    }
    times = {name: [] for name in contenders}
    with worker(work, contenders) as connection:
        for _ in range(rounds):
            for name, contender in contenders.items():
                times[name].append(measure(connection, name, contender))
    print(f"\n{'A cycle':28}{'us per cycle':>14}{'times faster':>14}")
    for name, samples in times.items():
        ratio = median_ratio(times[BASELINE], samples)
        print(f"{name:28}{statistics.median(samples) * 1e6:14.1f}{ratio:14.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} CPUs, {rounds} rounds")
    for sets in 4, 1:
        compare_queues(rounds, sets)
    compare_cycles(rounds)


if __name__ == "__main__":
    main()
