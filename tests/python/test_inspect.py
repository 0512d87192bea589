"""ls, stat and gc from Python, and the trace files as a JSON parser sees them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import weightcast
from support import PATIENCE, Child, until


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


def as_json(value):
    if hasattr(value, "_asdict"):
        return {key: as_json(field) for key, field in value._asdict().items()}
    return [as_json(item) for item in value] if isinstance(value, list) else value


def untimed(figures):
    return re.sub(r'_ns": \d+', "", json.dumps(figures, sort_keys=True))


def lines_about(name, kind):
    """Checks that `ls`, JSON and Python agree. Returns what `stat` prints, with single spaces."""
    stats, printed = weightcast.stat(name), json.loads(command("stat", name, "--json").stdout)
    assert stats.kind == printed["kind"] == kind
    for key in "reducer", "pool", "batcher":
        assert (printed[key] is not None) == (key == kind)
        assert untimed(printed[key]) == untimed(as_json(getattr(stats, key)))
    assert re.search(f"^{kind} .* {name}$", command("ls").stdout.decode(), re.MULTILINE)
    return [" ".join(line.split()) for line in command("stat", name).stdout.decode().splitlines()]


def contributor(name):
    state = weightcast.RunningState.attach(name)
    state.update(np.ones(2))
    yield os.getpid()


def test_a_reducer_shows_its_workers_and_what_is_pending(name):
    def figures():
        return weightcast.stat(name).reducer

    with weightcast.RunningState(name, np.zeros(2), workers=3) as state:
        owner, loads = (os.getpid(), False), figures().folds
        with Child(contributor, name) as child:
            pid = child.step()
            assert figures() == ("mean", 3, 1, loads, [owner, (pid, True)])
            lines = lines_about(name, "reducer")
        assert figures() == ("mean", 3, 1, loads, [owner])
        state.update(np.ones(2))
        assert figures() == ("mean", 3, 2, loads, [(os.getpid(), True)])
        state.sync()
        assert figures() == ("mean", 3, 0, loads + 1, [owner])
        assert weightcast.stat(name).channel.version == loads + 1
    assert lines[0] == f"reducer {name}"
    assert not [line for line in lines if line.startswith("learner")]
    assert "reduction mean, with room for 3 workers" in lines
    assert f"folds {loads}, and 1 contribution pending" in lines
    assert lines[-3:] == ["worker pending", f"{os.getpid()} no", f"{pid} yes"]


def test_each_reduction_has_its_name(name):
    with weightcast.RunningMeanStd(name) as moments, weightcast.RunningMeanStd.attach(name):
        folds = weightcast.stat(name).reducer.folds
        moments.update(np.ones(3))
        workers = [(os.getpid(), False)] * 2
        assert weightcast.stat(name).reducer == ("mean_std", 0, 0, folds + 1, workers)
    with weightcast.ParamServer(name, {(0, "w"): np.zeros(2, np.float32)}):
        reducers = (weightcast.stat(each).reducer for each in weightcast.ls() if name in each)
        assert [reducer.reduction for reducer in reducers if reducer] == ["sum"]


def holder(name, ticket):
    pool = weightcast.Pool.attach(name)
    held = pool.redeem(ticket), pool.acquire()
    yield os.getpid(), len(held)


def test_a_pool_shows_where_its_sets_are_and_who_holds_them(name):
    def figures():
        return weightcast.stat(name).pool

    with weightcast.Pool(name, {"x": ((2,), "float32")}, sets=10) as pool:
        assert figures() == (10, 10, 0, 0, 0, False, [])
        for _ in range(3):
            pool.acquire().put()
        with pool.acquire() as sent:
            sent.send()
        with pool.acquire() as shared, pool.redeem(shared.send()):
            ours = (os.getpid(), 1)
            with Child(holder, name, shared.send()) as child:
                theirs = child.step()
                assert figures() == (10, 4, 2, 1, 3, False, [ours, theirs])
                lines = lines_about(name, "pool")
            assert figures() == (10, 5, 1, 1, 3, False, [ours])
        with pool.get():
            pool.shutdown()
            assert figures() == (10, 6, 1, 1, 2, True, [ours])
    assert "sets 10: 4 free, 2 held, 1 sent as tickets, 3 queued" in lines
    assert lines[-3:] == ["holder sets", f"{os.getpid()} 1", f"{theirs[0]} 2"]


def client(name, label):
    batcher = weightcast.Batcher.attach(name)
    with contextlib.suppress(weightcast.PeerLostError):
        batcher.submit(label, {"x": np.zeros(1, np.float32)})
    yield


def test_a_batcher_shows_each_labels_requests(name):
    def requests():
        """The clients, and the waiting and served requests, of each label."""
        return [label[4:7] for label in weightcast.stat(name).batcher.labels]

    row = {"x": ((1,), "float32")}
    labels = {
        "act": weightcast.Label(row, row, batch_size=1, buffers=2),
        "two\nlines": weightcast.Label(row, row, batch_size=8, deadline=None),
    }
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(weightcast.Batcher(name, labels))
        stack.enter_context(weightcast.Batcher.attach(name))
        clients = [stack.enter_context(Child(client, name, key)) for key in (*labels, "two\nlines")]
        for child in clients:
            child.begin()
        batch = server.next(PATIENCE)
        until(lambda: requests() == [(1, 0, 1), (2, 2, 0)])
        until(lambda: weightcast.stat(name).batcher.labels[1].longest_wait_ns > 0)
        lines, figures = lines_about(name, "batcher"), weightcast.stat(name).batcher
        assert figures[:2] == (os.getpid(), 4)
        assert [label[:4] for label in figures.labels] == [
            ("act", 1, 2, 0),
            ("two\nlines", 8, 3, 0),
        ]
        batch.reply()
        clients[0].result()
        clients[1].kill()
        assert requests() == [(0, 0, 0), (1, 1, 0)]
        server.close()
        assert weightcast.stat(name).batcher[:2] == (0, 3)
    assert lines[3:5] == [f"server pid {os.getpid()}", "clients 4"]
    assert lines[-2] == "1 2 0 1 0 1 0 ns act"
    assert re.fullmatch(r"8 3 0 2 2 0 \S+ \w+ two\\x0alines", lines[-1])


def test_a_batcher_shows_the_spare_buffer_that_a_stopped_client_costs(name):
    def has_spare():
        with contextlib.suppress(weightcast.TimeoutError):
            server.next(0.01)
        return weightcast.stat(name).batcher.labels[0].spare_buffers == 1

    row = {"x": ((1,), "float32")}
    label = weightcast.Label(row, row, batch_size=1, buffers=1)
    with weightcast.Batcher(name, {"act": label}) as server, Child(client, name, "act") as child:
        child.begin()
        batch = server.next(PATIENCE)
        os.kill(child.process.pid, signal.SIGSTOP)
        until(lambda: Path(f"/proc/{child.process.pid}/stat").read_text().count(") T "))
        batch.reply()
        until(has_spare)
        assert weightcast.stat(name).batcher.labels == [("act", 1, 1, 1, 1, 0, 0, 0)]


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
