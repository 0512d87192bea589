"""How jobs end and begin again: daemon actors, finalizers, and notebook cells that run twice."""

import os
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import PATIENCE, Child

WEIGHTS = {"w": np.zeros(4, np.float32)}
MAKERS = {
    "publisher": lambda name: weightcast.Publisher(name, WEIGHTS),
    "pool": lambda name: weightcast.Pool(name, WEIGHTS),
    "running state": lambda name: weightcast.RunningState(name, WEIGHTS),
    "param server": lambda name: weightcast.ParamServer(name, {(0, "w"): WEIGHTS["w"]}),
}


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program],
        check=False,
        capture_output=True,
        text=True,
        timeout=PATIENCE / 4,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


DAEMON_ACTORS = """
import multiprocessing, os, time, numpy, weightcast

def act(name):
    with weightcast.Subscriber(name) as sub, sub.snapshot():
        time.sleep(60)

name = f"run-{os.getpid()}"
multiprocessing.get_context("fork").Process(target=act, args=(name,), daemon=True).start()
with weightcast.Publisher(name, {"w": numpy.zeros(4)}) as pub:
    pub.publish()
    pub.wait_for_readers(1)
"""


def test_jobs_that_end_with_daemon_actors_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_DIR", str(tmp_path))
    for _ in range(2):
        run(DAEMON_ACTORS)
        assert len(weightcast.ls()) == 1
    run("import weightcast; weightcast.Pool('later', {'w': (1, 'int8')}).close()")
    assert list(tmp_path.iterdir()) == []


def own(name):
    with MAKERS["publisher"](name):
        yield


@pytest.mark.parametrize("kind", MAKERS)
def test_a_cell_that_runs_twice_is_told_to_close_the_first_object(name, kind):
    with MAKERS[kind](name), pytest.raises(weightcast.ExistsError) as refusal:
        MAKERS[kind](name)
    assert f"this process (pid {os.getpid()}) already owns it; first close" in str(refusal.value)
    MAKERS[kind](name).close()


def test_another_process_is_not_taken_for_this_one(name):
    with Child(own, name) as owner:
        owner.step()
        with weightcast.Subscriber(name), pytest.raises(weightcast.ExistsError) as refusal:
            MAKERS["publisher"](name)
        owner.finish()
    assert f"its owner (pid {owner.process.pid}) lives" in str(refusal.value)
