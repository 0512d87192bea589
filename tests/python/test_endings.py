"""How jobs begin and end: late owners, notebook cells, daemon actors and finalizers."""

import os
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import PATIENCE, Child

WEIGHTS = {"w": np.zeros(4, np.float32)}
MAKERS = {
    "publisher": lambda name: weightcast.Publisher(name, WEIGHTS),
    "pool": lambda name: weightcast.Pool(name, WEIGHTS),
    "batcher": lambda name: weightcast.Batcher(name, {"act": weightcast.Label(WEIGHTS, {}, 1)}),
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


CLOSE_AT_EXIT = """
import os, threading, time, numpy, weightcast
{setup}
pub = weightcast.Publisher("c", weights)
sub = weightcast.Subscriber("c", weights, copy={copy})
threading.Thread(target=sub.{call}, daemon=True).start()
time.sleep(0.3)

class Actor:
    def __init__(self):
        self.sub, self.write = sub, os.write

    def __del__(self):
        try:
            self.sub.version
        except Exception:
            pass
        self.sub.close()
        self.write(1, b"closed")

actor = Actor()
"""


@pytest.mark.parametrize(
    ("setup", "copy", "call"),
    [
        ("weights = {'w': numpy.zeros(4)}", True, "wait"),
        ("import torch; weights = torch.nn.Linear(2, 2)", False, "pull"),
    ],
    ids=["wait", "pull without a copy"],
)
def test_a_finalizer_may_close_what_a_daemon_thread_waits_on(
    tmp_path, monkeypatch, setup, copy, call
):
    monkeypatch.setenv("WEIGHTCAST_DIR", str(tmp_path))
    assert run(CLOSE_AT_EXIT.format(setup=setup, copy=copy, call=call)) == "closed"


ATTACHERS = {
    "subscriber": (weightcast.Subscriber, MAKERS["publisher"]),
    "publisher": (weightcast.Publisher.attach, MAKERS["publisher"]),
    "pool": (weightcast.Pool.attach, MAKERS["pool"]),
    "batcher": (weightcast.Batcher.attach, MAKERS["batcher"]),
    "running state": (weightcast.RunningState.attach, MAKERS["running state"]),
    "param server": (weightcast.ParamServer.attach, MAKERS["param server"]),
}


@pytest.mark.parametrize("kind", ATTACHERS)
def test_a_long_wait_for_a_name_warns_once_and_goes_on(kind, tmp_path, monkeypatch, caplog):
    attach, make = ATTACHERS[kind]
    monkeypatch.setenv("WEIGHTCAST_DIR", str(tmp_path))
    monkeypatch.setattr("weightcast._waiting.WARN_AFTER", 0.05)
    with MAKERS["pool"]("polciy"), ThreadPoolExecutor(1) as thread:
        attaching = thread.submit(attach, "policy", timeout=PATIENCE)
        while not caplog.records and not attaching.done():
            time.sleep(0.01)
        time.sleep(0.25)  # in which it would warn again
        with make("policy"), attaching.result() as attached:
            assert attached.name == "policy"
    about_it = [message for message in caplog.messages if "for 'policy' " in message]
    assert about_it == [
        f"still waiting for 'policy' to be created in {tmp_path}; names that exist there: 'polciy'"
    ]


@pytest.mark.parametrize("kind", ATTACHERS)
def test_the_default_wait_for_a_name_is_ten_minutes(kind, monkeypatch):
    def give_up(_name, *arguments):
        raise weightcast.Error(*arguments)

    for native in ("Subscriber", "Publisher", "Pool", "Batcher", "Reducer"):
        stand_in = types.SimpleNamespace(open=give_up, attach=give_up)
        monkeypatch.setattr(weightcast._native, native, stand_in)
    with pytest.raises(weightcast.Error) as refusal:
        ATTACHERS[kind][0]("policy")
    assert 600 in refusal.value.args
