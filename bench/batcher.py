"""Counts the rows per second that a batcher serves to Python client processes.

The baseline is the usual one: a multiprocessing.Queue of requests and one of replies for each
client. The model only sums each row, so that the batching is what is timed. Contenders take turns,
and a ratio is the median of the rounds' ratios. Clients check every reply. The CPU time of all
processes together is the steadier figure on a machine that has other work.
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import time

import numpy as np

import weightcast

FEATURES = 128
BASELINE = "multiprocessing.Queue"

context = multiprocessing.get_context("fork")


class Queues:
    def __init__(self, clients):
        self.requests = context.Queue()
        self.replies = [context.Queue() for _ in range(clients)]

    def ask(self, client, observation):
        self.requests.put((client, observation))
        return self.replies[client].get()

    def serve(self):
        clients, rows = zip(*[self.requests.get() for _ in self.replies], strict=True)
        for client, value in zip(clients, np.stack(rows).sum(1, keepdims=True), strict=True):
            self.replies[client].put(value)


class Batcher:
    def __init__(self, clients):
        inputs, replies = {"observation": (FEATURES, "float32")}, {"value": (1, "float32")}
        label = weightcast.Label(inputs, replies, batch_size=clients, deadline=None)
        self.batcher = weightcast.Batcher(f"bench-batcher-{os.getpid()}", {"act": label})

    def ask(self, _client, observation):
        return self.batcher.submit("act", {"observation": observation})["value"]

    def serve(self):
        with self.batcher.next(timeout=60) as batch:
            rows = np.from_dlpack(batch.inputs["observation"])
            batch.reply({"value": rows.sum(1, keepdims=True)})


def charge(total, start):
    with total.get_lock():
        total.value += time.process_time() - start


def play(client, contenders, rounds, batches, spent):
    observation = np.zeros(FEATURES, np.float32)
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.process_time()
            for step in range(batches + 1):
                observation[0] = expected = step * 1000 + client
                if contender.ask(client, observation)[0] != expected:
                    raise SystemExit(f"{name} gave a wrong reply")
            charge(spent[name], start)


def measure(contender, clients, batches):
    """Rows per second. The first batch, for which the clients change over, is not timed."""
    contender.serve()
    start = time.perf_counter()
    for _ in range(batches):
        contender.serve()
    return clients * batches / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--batches", type=int, default=300, help="in each round")
    options = parser.parse_args()
    contenders = {BASELINE: Queues(options.clients), "weightcast.Batcher": Batcher(options.clients)}
    spent = {name: context.Value("d") for name in contenders}
    shared = contenders, options.rounds, options.batches, spent
    clients = [
        context.Process(target=play, args=(client, *shared), daemon=True)
        for client in range(options.clients)
    ]
    for client in clients:
        client.start()
    rates = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            start = time.process_time()
            rates[name].append(measure(contender, options.clients, options.batches))
            charge(spent[name], start)
    for client in clients:
        client.join()
    if any(client.exitcode for client in clients):
        raise SystemExit("a client failed")

    cpus = len(os.sched_getaffinity(0))
    print(f"{platform.machine()}, {cpus} CPUs, {options.clients} clients, {options.rounds} rounds")
    print(f"{'':24}{'rows per second':>17}{'times as many':>15}{'CPU us per row':>16}")
    rows = options.clients * options.rounds * (options.batches + 1)
    for name, samples in rates.items():
        ratio = statistics.median(s / b for b, s in zip(rates[BASELINE], samples, strict=True))
        cost = spent[name].value / rows * 1e6
        print(f"{name:24}{statistics.median(samples):17,.0f}{ratio:15.1f}{cost:16.1f}")


if __name__ == "__main__":
    main()
