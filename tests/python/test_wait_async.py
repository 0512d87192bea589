"""Tasks wait for a version on one thread for each channel, and end as `wait` does."""

import asyncio
import contextlib
import contextvars
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import weightcast
from support import PATIENCE, Child, until


@pytest.fixture
def ends(name):
    with (
        weightcast.Publisher(name, {"w": torch.ones(1)}) as publisher,
        weightcast.Subscriber(name, {"w": torch.ones(1)}) as subscriber,
    ):
        publisher.publish()
        subscriber.pull()
        yield publisher, subscriber


def watcher_threads():
    count = 0
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has ended
            count += path.read_text() == "wcast-watcher\n"
    return count


async def waiting(subscriber, count, *arguments):
    tasks = [asyncio.create_task(subscriber.wait_async(*arguments)) for _ in range(count)]
    await asyncio.sleep(0.02)
    assert not any(task.done() for task in tasks)
    return tasks


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_a_hundred_tasks_wake_for_a_publish(ends):
    publisher, subscriber = ends

    async def main():
        tasks, later = await waiting(subscriber, 100), await waiting(subscriber, 1, 2)
        publisher.publish()
        subscriber.pull()  # they wait for what was new when they began
        assert await asyncio.gather(*tasks) == [2] * 100
        assert not later[0].done()
        publisher.publish()
        assert await later[0] == await subscriber.wait_async(timeout=0) == 3

    run(main())


def test_the_subscribers_of_a_channel_share_one_thread(ends, name):
    async def main(subscribers):
        tasks = [asyncio.create_task(each.wait_async(1)) for each in subscribers]
        await asyncio.sleep(0)
        until(lambda: watcher_threads() == 1)  # those of earlier loops are ending
        subscribers[0].close()
        ends[0].publish()
        closed, *woken = await asyncio.gather(*tasks, return_exceptions=True)
        assert isinstance(closed, weightcast.ClosedError)
        assert woken == [2] * 19

    with contextlib.ExitStack() as stack:
        run(main([stack.enter_context(weightcast.Subscriber(name)) for _ in range(20)]))


def test_a_version_that_comes_just_before_the_arming_needs_no_key(ends, monkeypatch):
    publisher, subscriber = ends
    arm = weightcast._native.Watcher.arm

    def publish_and_arm(watcher, handle):
        publisher.publish()
        return arm(watcher, handle)

    async def main():
        with pytest.raises(StopIteration, match="2"):
            subscriber.wait_async().send(None)

    monkeypatch.setattr(weightcast._native.Watcher, "arm", publish_and_arm)
    run(main())


def test_a_loop_that_runs_on_after_ctrl_c_has_lost_no_wait(ends, name, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with (
        contextlib.closing(asyncio.new_event_loop()) as loop,
        weightcast.Subscriber(name) as other,
    ):
        tasks = [loop.run_until_complete(waiting(each, 1, 1))[0] for each in (ends[1], other)]
        monkeypatch.setattr(weightcast._native.Subscriber, "newest", interrupt)
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
        ends[0].publish()
        assert loop.run_until_complete(asyncio.wait_for(asyncio.gather(*tasks), PATIENCE)) == [2, 2]


def test_the_loop_does_not_keep_the_context_of_its_first_wait(ends):
    async def request():
        contextvars.ContextVar("request").set(value := torch.ones(1))
        with contextlib.suppress(weightcast.TimeoutError):
            await ends[1].wait_async(timeout=0)
        return weakref.ref(value)

    async def main():
        value = await asyncio.create_task(request())
        await asyncio.sleep(0)
        gc.collect()
        assert value() is None

    run(main())


def test_cancelled_tasks_leave_nothing_behind(ends):
    publisher, subscriber = ends

    async def main():
        loop = asyncio.get_running_loop()
        tasks = await waiting(subscriber, 100, None, PATIENCE)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert all(timer.cancelled() for timer in loop._scheduled)
        return weakref.ref(loop)

    descriptors = len(os.listdir("/proc/self/fd"))
    loop = asyncio.run(main())
    gc.collect()
    assert loop() is None
    until(lambda: not watcher_threads() and len(os.listdir("/proc/self/fd")) <= descriptors)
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

    errors = run(main())
    assert list(map(type, errors)) == [error] * 3
    assert end == 1 or all(each.finished for each in errors)


def learn_nothing(name):
    with weightcast.Publisher(name, {"w": torch.ones(1)}):
        yield


def test_a_killed_learner_ends_the_wait(name):
    async def main():
        (task,) = await waiting(subscriber, 1)
        learner.kill()
        await task

    with Child(learn_nothing, name) as learner:
        learner.step()
        with (
            weightcast.Subscriber(name) as subscriber,
            pytest.raises(weightcast.PublisherLostError),
        ):
            run(main())


def wait_in_a_loop_of_its_own(subscriber):
    loop = asyncio.new_event_loop()
    (task,) = loop.run_until_complete(waiting(subscriber, 1, 1))
    yield
    yield loop.run_until_complete(task)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_child_that_is_forked_during_a_wait_has_waits_of_its_own(ends):
    publisher, subscriber = ends

    async def main():
        (task,) = await waiting(subscriber, 1)
        with Child(wait_in_a_loop_of_its_own, subscriber, method="fork") as child:
            child.step()
            publisher.publish()
            assert child.step() == await task == 2

    run(main())


LEAVES_A_TASK_WAITING = """
import asyncio, sys, weightcast
subscriber, loop = weightcast.Subscriber(sys.argv[1]), asyncio.new_event_loop()
loop.set_exception_handler(lambda *_: None)  # asyncio reports any task that is left pending
task = loop.create_task(subscriber.wait_async(1))
loop.run_until_complete(asyncio.sleep(0))
assert not task.done()
"""


def test_a_process_exits_cleanly_during_a_wait(ends, name):
    words = sys.executable, "-c", LEAVES_A_TASK_WAITING, name
    ended = subprocess.run(words, capture_output=True, timeout=PATIENCE, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_timeouts_and_wrong_arguments_are_those_of_wait(ends):
    for timeout in 0, 0.01:
        with pytest.raises(weightcast.TimeoutError, match="a newer version"):
            run(ends[1].wait_async(timeout=timeout))
    for arguments in (-1, None), ("1", None), (None, -1), (None, "soon"):
        with pytest.raises(weightcast.InvalidError):
            run(ends[1].wait_async(*arguments))
