"""How soon an asyncio task wakes for a version that another process publishes.

The learner pauses for 20 to 30 ms before each publish, and gives the time as the version's step.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np

import weightcast
from cases import Row

PATIENCE = 120  # seconds
WARM_UP = 2  # rounds, in which threads start


def learn(name: str, orders: Connection) -> None:
    with weightcast.Publisher(name, {"w": np.zeros(1)}) as publisher:
        while orders.recv():
            time.sleep(random.uniform(0.02, 0.03))
            publisher.publish(step=time.monotonic_ns())


async def measure(
    subscribers: list[weightcast.Subscriber], orders: Connection, rounds: int
) -> list[list[float]]:
    """For each way to wait, the seconds until the last subscriber's task is awake."""

    async def wake(wait: Callable[[], Awaitable[int]]) -> tuple[int, int]:
        return await wait(), time.monotonic_ns()

    ways = [
        [subscriber.wait_async for subscriber in subscribers],
        [functools.partial(asyncio.to_thread, subscriber.wait) for subscriber in subscribers],
    ]
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(subscribers)))
    times: list[list[float]] = [[], []]
    for _ in range(WARM_UP + rounds):
        for waits, seconds in zip(ways, times, strict=True):
            orders.send(True)
            woken = await asyncio.wait_for(asyncio.gather(*map(wake, waits)), PATIENCE)
            if [number for number, _ in woken] != [each.pull() for each in subscribers]:
                raise RuntimeError("a task woke for the wrong version")
            seconds.append((max(at_ns for _, at_ns in woken) - subscribers[0].step) / 1e9)
    return [seconds[WARM_UP:] for seconds in times]


def rows(rounds: int) -> Iterator[Row]:
    name = f"bench-waits-{os.getpid()}"
    orders, theirs = multiprocessing.Pipe()
    learner = multiprocessing.get_context("fork").Process(target=learn, args=(name, theirs))
    learner.start()
    try:
        for count, case in (1, "`wait_async`"), (32, "`wait_async` on 32 subscribers"):
            with contextlib.ExitStack() as stack:
                subscribers = [
                    stack.enter_context(weightcast.Subscriber(name, {"w": np.ones(1)}))
                    for _ in range(count)
                ]
                for subscriber in subscribers:
                    if subscriber.version:
                        subscriber.pull()
                own, threads = asyncio.run(measure(subscribers, orders, rounds))
            yield Row(case, own, "`asyncio.to_thread(wait)`", threads, 1)
    finally:
        orders.send(False)
        learner.join()
