"""ls, stat and gc from Python, and the trace files as a JSON parser sees them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import weightcast
from support import PATIENCE


def test_stat_gives_the_figures(name):
    weights = {"w": np.zeros(64, np.float32)}
    with weightcast.Publisher(name, weights, slots=4) as pub, weightcast.Subscriber(name) as sub:
        pub.publish()
        with sub.snapshot():
            pub.publish(step=-7)
            stats = weightcast.stat(name)
        assert name in weightcast.ls()
        assert name not in weightcast.gc()
    assert stats[:4] == ("channel", 2, True, os.getpid())
    assert stats.channel[:7] == (2, -7, 1, 4, 256, None, 2)
    assert stats.channel.readers == [
        weightcast.ReaderStats(os.getpid(), "host", 1, 1, 1, 1, "actor")
    ]
    assert name not in weightcast.ls()
    with pytest.raises(weightcast.NotFoundError, match=name):
        weightcast.stat(name)


def command(*words):
    """Runs the command as `python -m weightcast` does, and returns the finished process."""
    words = [sys.executable, "-m", "weightcast", *words]
    return subprocess.run(words, capture_output=True, timeout=PATIENCE, check=False)


def test_python_dash_m_runs_the_command():
    assert command("--version").stdout.decode() == f"weightcast {weightcast.__version__}\n"
    wrong = command("no such")
    assert (wrong.returncode, wrong.stdout) == (2, b"")
    assert b'there is no command "no such"' in wrong.stderr


def test_stat_gives_the_run_and_how_the_learner_ended(name):
    def seen():
        """Python, JSON and the lines for people must agree."""
        channel = weightcast.stat(name).channel
        printed = json.loads(command("stat", name, "--json").stdout)["channel"]
        assert (printed["learner"], printed["run"]) == (channel.learner, str(channel.run))
        line = f"\nlearner     {channel.learner}, run {channel.run}\n"
        assert line in command("stat", name).stdout.decode()
        return channel.learner, channel.run

    weights = {"w": np.zeros(4, np.float32)}
    with weightcast.Publisher(name, weights) as pub, weightcast.Subscriber(name):
        state, run = seen()
        assert state == "running"
        pub.close()
        assert seen() == ("finished", run)
        with pytest.raises(ZeroDivisionError), weightcast.Publisher(name, weights):
            raise ZeroDivisionError
        assert seen() == ("lost", run)
    with weightcast.Publisher(name, weights):
        assert weightcast.stat(name).channel.run not in {0, run}


TRACED = """
import os, sys, numpy as np, weightcast
weights = {"w": np.zeros(4, np.float32)}
with weightcast.Publisher(sys.argv[1], weights) as pub:
    pub.publish()
    pub.publish()
    if os.fork() == 0:
        sub = weightcast.Subscriber(sys.argv[1], weights)
        sub.wait()
        sub.pull()
        os._exit(0)
    os.wait()
    pub.publish()
"""


def test_traces_are_whole_json_on_one_clock(tmp_path):
    name = 'poli"cy\\ é\x9b'
    environment = {**os.environ, "WEIGHTCAST_TRACE": str(tmp_path / "new")}
    subprocess.run([sys.executable, "-c", TRACED, name], env=environment, check=True)
    files = list((tmp_path / "new").glob("*.json"))
    assert len(files) == 2
    events = [event for file in files for event in json.loads(file.read_text())]
    assert sum(event["name"] == "thread_name" for event in events) == 2
    ranges = sorted((event for event in events if event["ph"] == "X"), key=lambda e: e["ts"])
    assert {event["args"]["object"] for event in ranges} == {name}
    published = [[(step, v) for step in ("publish", "flatten", "commit")] for v in (1, 2, 3)]
    expected = [*published[0], *published[1], ("wait", 1), ("pull", 2), *published[2]]
    assert [(event["name"], event["args"]["version"]) for event in ranges] == expected


def test_a_trace_that_cannot_be_written_is_an_error(name, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTCAST_TRACE", str(tmp_path / "no" / "such"))
    with pytest.raises(weightcast.Error, match="WEIGHTCAST_TRACE"):
        weightcast.Publisher(name, {"w": np.zeros(4)})
