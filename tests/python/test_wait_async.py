"""Tasks wait for a version without threads, and end as `wait` does."""

import asyncio
import gc
import os
import weakref

import pytest
import torch

import weightcast
from support import PATIENCE


@pytest.fixture
def ends(name):
    with (
        weightcast.Publisher(name, {"w": torch.ones(1)}) as publisher,
        weightcast.Subscriber(name, {"w": torch.ones(1)}) as subscriber,
    ):
        publisher.publish()
        subscriber.pull()
        yield publisher, subscriber


def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


async def waiting(subscriber, count, *arguments):
    tasks = [asyncio.create_task(subscriber.wait_async(*arguments)) for _ in range(count)]
    await asyncio.sleep(0.02)
    assert not any(task.done() for task in tasks)
    return tasks


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_a_hundred_tasks_use_no_thread_and_wake_for_a_publish(ends):
    publisher, subscriber = ends

    async def main():
        before = resources()
        tasks, later = await waiting(subscriber, 100), await waiting(subscriber, 1, 2)
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
        publisher.publish()
        subscriber.pull()  # they wait for what was new when they began
        assert await asyncio.gather(*tasks) == [2] * 100
        assert not later[0].done()
        publisher.publish()
        assert await later[0] == await subscriber.wait_async(timeout=0) == 3

    run(main())


def test_cancelled_tasks_leave_nothing_behind(ends):
    publisher, subscriber = ends

    async def main():
        loop = asyncio.get_running_loop()
        tasks = await waiting(subscriber, 100)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert all(timer.cancelled() for timer in loop._scheduled)
        return weakref.ref(loop)

    loop = asyncio.run(main())
    gc.collect()
    assert loop() is None
    publisher.publish()
    assert run(subscriber.wait_async()) == 2


@pytest.mark.parametrize(
    ("end", "error"), [(0, weightcast.PublisherLostError), (1, weightcast.ClosedError)]
)
def test_closing_either_end_ends_every_wait(ends, end, error):
    async def main():
        tasks = await waiting(ends[1], 3)
        ends[end].close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert list(map(type, run(main()))) == [error] * 3


def test_timeouts_and_wrong_arguments_are_those_of_wait(ends):
    for timeout in 0, 0.01:
        with pytest.raises(weightcast.TimeoutError, match="a newer version"):
            run(ends[1].wait_async(timeout=timeout))
    for arguments in (-1, None), ("1", None), (None, -1), (None, "soon"):
        with pytest.raises(weightcast.InvalidError):
            run(ends[1].wait_async(*arguments))
