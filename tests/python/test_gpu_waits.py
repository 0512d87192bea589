"""A subscriber's calls when a queued pull has failed, and when a mirror is slow to come."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import weightcast
from support import Child, interrupt_soon, until
from weightcast import Publisher, Subscriber


def failing_actor(name):
    """A device error lasts as long as its process."""
    import places

    mine = {"w": places.gpu().tensor(np.zeros(1000, np.uint8))}
    with Subscriber(name, mine) as actor:
        with places.simulated.held(None):
            assert actor.pull() == 1
            places.simulated.runtime.gpusim_set(b"DEVICE_ERROR", 1)
        until(lambda: not weightcast.stat(name).channel.readers[0].pins)
        with pytest.raises(weightcast.DeviceError):
            actor.pull()
        yield "raised"


def test_a_queued_pull_that_fails_is_reported_though_nothing_is_new(name, gpu, simulated):
    with Publisher(name, {"w": np.ones(1000, np.uint8)}) as learner:
        learner.publish()
        with Child(failing_actor, name) as actor:
            assert actor.step() == "raised"


def successor(name, memory):
    with Publisher(name, {"w": np.ones(4)}, memory=memory) as learner:
        yield learner.publish()


@pytest.fixture
def stranded(name, gpu_for_slots):
    """A subscriber on the host that needs a mirror from a new owner, who is stopped."""
    with Publisher(name, {"w": np.ones(4)}) as first:
        first.publish()
        actor = Subscriber(name, {"w": np.zeros(4)}, timeout=20)
        actor.pull()
    with actor, Child(successor, name, gpu_for_slots) as owner:
        owner.step()
        os.kill(owner.process.pid, signal.SIGSTOP)
        until(lambda: is_stopped(owner.process.pid))
        yield actor


def is_stopped(pid):
    tasks = (f"/proc/{pid}/task/{task}/stat" for task in os.listdir(f"/proc/{pid}/task"))
    return all(Path(task).read_text().rpartition(") ")[2][0] == "T" for task in tasks)


@pytest.mark.parametrize("call", [Subscriber.pull, Subscriber.version.fget])
def test_a_wait_for_a_mirror_lets_threads_run_and_answers_ctrl_c(stranded, call):
    """The signal comes from a thread, which needs the GIL to send it."""
    with interrupt_soon(), pytest.raises(KeyboardInterrupt):
        call(stranded)


def test_a_wait_for_a_mirror_has_the_calls_own_timeout(stranded):
    with pytest.raises(weightcast.TimeoutError, match=r"after 0\.05 s .* host mirror"):
        stranded.wait(timeout=0.05)
