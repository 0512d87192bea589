"""Every kind of object closes, prints itself and crosses a fork in the same way."""

import contextlib
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import PATIENCE, Child

WEIGHTS = {"x": np.ones(3, np.float32)}
LABELS = {"act": weightcast.Label(WEIGHTS, {}, batch_size=1)}

OWNERS = {
    "Publisher": lambda name: weightcast.Publisher(name, WEIGHTS),
    "Pool": lambda name: weightcast.Pool(name, WEIGHTS),
    "Batcher": lambda name: weightcast.Batcher(name, LABELS),
    "RunningState": lambda name: weightcast.RunningState(name, WEIGHTS),
    "ParamServer": lambda name: weightcast.ParamServer(name, {(0, "x"): WEIGHTS["x"]}),
}


@contextlib.contextmanager
def snapshot(name):
    with OWNERS["Publisher"](name) as publisher, weightcast.Subscriber(name) as subscriber:
        publisher.publish()
        yield subscriber.snapshot(), "Snapshot of version 1"


@contextlib.contextmanager
def buffer_set(name):
    with OWNERS["Pool"](name) as pool:
        yield pool.acquire(), "BufferSet 0"


@contextlib.contextmanager
def batch(name):
    with ThreadPoolExecutor(1) as thread, OWNERS["Batcher"](name) as batcher:
        thread.submit(batcher.submit, "act", WEIGHTS, timeout=PATIENCE)
        yield batcher.next(PATIENCE), "Batch of 1 rows for 'act'"


def assert_closes(closable, title):
    with closable:
        assert (closable.closed, repr(closable)) == (False, f"<weightcast.{title}>")
    assert (closable.closed, repr(closable)) == (True, f"<closed weightcast.{title}>")
    closable.close()
    with pytest.raises(weightcast.ClosedError), closable:
        pass


@pytest.mark.parametrize("kind", OWNERS)
def test_a_with_block_closes_an_owner(name, kind):
    assert_closes(OWNERS[kind](name), f"{kind} {name!r}")


@pytest.mark.parametrize("borrow", [snapshot, buffer_set, batch])
def test_borrowed_memory_closes_too_and_cannot_be_pickled(name, borrow):
    with borrow(name) as (borrowed, title):
        with pytest.raises(weightcast.InvalidTypeError, match="cannot be pickled"):
            pickle.dumps(borrowed)
        assert_closes(borrowed, title)


@pytest.mark.parametrize("kind", OWNERS)
def test_a_dropped_owner_closes_without_the_garbage_collector(name, kind):
    gc.disable()
    try:
        OWNERS[kind](name)
        assert name not in weightcast.ls()
    finally:
        gc.enable()


def close_and_then_use(pool):
    pool.close()
    with pytest.raises(weightcast.ClosedError):
        pool.acquire()
    yield weightcast.stat(pool.name)


def test_a_forked_child_closes_only_its_own_copy(name):
    with OWNERS["Pool"](name) as pool, Child(close_and_then_use, pool, method="fork") as child:
        stats = child.step()
        assert (stats.participants, stats.owner_pid) == (1, os.getpid())
        assert pool.acquire().index == 0
