"""`weightcast stat --prometheus`, as the parser of Prometheus's own client library reads it."""

import contextlib
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

import weightcast
from manual import PAGES
from other_hosts import actor, weights_at
from support import PATIENCE, until

COMMAND = Path(weightcast.cmake_prefix_path, "bin", "weightcast")
WEIGHTS = {"w": np.zeros(64, np.float32)}
LABEL = weightcast.Label(WEIGHTS, WEIGHTS, batch_size=4, deadline=None, buffers=2)
MAKERS = {
    "channel": lambda name: weightcast.Publisher(name, WEIGHTS),
    "reducer": lambda name: weightcast.RunningState(name, WEIGHTS, workers=2),
    "pool": lambda name: weightcast.Pool(name, WEIGHTS, sets=6),
    "batcher": lambda name: weightcast.Batcher(name, {"act": LABEL, 'a "b"\n\x1b': LABEL}),
}


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """A scan sees every object, so each test has a folder of its own."""
    with tempfile.TemporaryDirectory(dir=os.environ["WEIGHTCAST_DIR"]) as path:
        monkeypatch.setenv("WEIGHTCAST_DIR", path)
        yield Path(path)


def text_of(labels, key):
    """A label's value, by the rule that the manual gives."""
    exact = labels.get(f"{key}_hex")
    return os.fsdecode(bytes.fromhex(exact)) if exact else labels[key]


class Scan:
    """Runs the command, and checks those rules of the format that the parser does not."""

    def __init__(self, *names):
        words = [COMMAND, "stat", "--prometheus", *names]
        done = subprocess.run(words, capture_output=True, timeout=PATIENCE, check=True)
        self.text, self.warnings = done.stdout.decode(), done.stderr.decode()
        assert not self.text or self.text.endswith("\n")
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e]", self.text)
        families = list(text_string_to_metric_families(self.text))
        assert len({family.name for family in families}) == len(families)
        assert len(re.findall("^# ", self.text, re.MULTILINE)) == 2 * len(families)
        assert all(f.documentation and f.type in {"gauge", "counter"} for f in families)
        self.types = {sample.name: f.type for f in families for sample in f.samples}
        self.samples = [sample for family in families for sample in family.samples]
        series = {(sample.name, frozenset(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples)

    def by(self, key, metric, name=None):
        """The values of a metric, for all objects or one, under the values of one of its labels."""
        return {
            text_of(sample.labels, key): sample.value
            for sample in self.samples
            if sample.name == f"weightcast_{metric}"
            and name in {None, text_of(sample.labels, "name")}
        }

    def value(self, metric, name):
        return self.by("name", metric)[name]

    def state(self, metric, name):
        (state,) = (state for state, value in self.by("state", metric, name).items() if value)
        return state


def test_a_channel_has_its_figures_in_base_units_and_its_readers_by_role():
    with contextlib.ExitStack() as stack:
        pub = stack.enter_context(weightcast.Publisher("policy", WEIGHTS, slots=4))
        slow, fast, judge = (
            stack.enter_context(weightcast.Subscriber("policy", role=role))
            for role in ("actor", "actor", "judge")
        )
        assert not Scan().by("name", "channel_version_age_seconds")
        pub.publish()
        stack.enter_context(slow.snapshot())
        pub.publish()
        judge.read(WEIGHTS)
        pub.publish(step=2**53 - 1)
        stack.enter_context(fast.snapshot())
        earlier, scan, later = weightcast.stat("policy").channel, Scan(), weightcast.stat("policy")
        pub.close()
        assert Scan().state("channel_learner_state", "policy") == "finished"

    assert scan.by("kind", "object_info") == {"channel": 1}
    assert scan.by("run", "channel_info") == {str(earlier.run): 1}
    assert scan.state("object_state", "policy") == "live"
    assert scan.state("channel_learner_state", "policy") == "running"
    expected = {
        "object_handles": 4,
        "object_host_bytes": later.host_bytes,
        "channel_version": 3,
        "channel_step": 2**53 - 1,
        "channel_slots": 4,
        "channel_slot_bytes": 256,
        "channel_publishes_total": 3,
        "channel_publish_seconds_total": pytest.approx(earlier.publish_ns / 1e9),
    }
    assert {metric: scan.value(metric, "policy") for metric in expected} == expected
    age_ns = scan.value("channel_version_age_seconds", "policy") * 1e9
    assert earlier.age_ns < age_ns < later.channel.age_ns
    assert scan.by("role", "channel_readers") == {"actor": 2, "judge": 1}
    assert scan.by("role", "channel_reader_max_lag_versions") == {"actor": 2, "judge": 1}
    assert scan.by("role", "channel_reader_pins") == {"actor": 2, "judge": 0}
    assert all((kind == "counter") == name.endswith("_total") for name, kind in scan.types.items())


def test_each_other_kind_has_its_own_figures():
    def submit():
        with contextlib.suppress(weightcast.PeerLostError):
            client.submit("act", WEIGHTS)

    with contextlib.ExitStack() as stack:
        _, state, pool, server = (stack.enter_context(make(kind)) for kind, make in MAKERS.items())
        state.update(WEIGHTS)
        stack.enter_context(weightcast.RunningState.attach("reducer"))
        stack.enter_context(pool.acquire())
        pool.acquire().put(), pool.acquire().put()
        client = stack.enter_context(weightcast.Batcher.attach("batcher"))
        (thread := threading.Thread(target=submit)).start()
        stack.callback(thread.join)
        stack.callback(server.close)
        until(lambda: weightcast.stat("batcher").batcher.labels[0].longest_wait_ns)
        scan, waited = Scan(), weightcast.stat("batcher").batcher.labels[0].longest_wait_ns / 1e9

    assert all(scan.by("kind", "object_info", kind) == {kind: 1} for kind in MAKERS)
    assert scan.by("reduction", "reducer_info") == {"mean": 1}
    assert scan.by("name", "reducer_workers") == {"reducer": 2}
    assert scan.by("name", "reducer_pending_contributions") == {"reducer": 1}
    assert scan.by("state", "pool_sets") == {"free": 3, "held": 1, "sent": 0, "queued": 2}
    assert (scan.value("pool_holders", "pool"), scan.value("pool_shut_down", "pool")) == (1, 0)
    assert (
        scan.value("batcher_server_up", "batcher") == scan.value("batcher_clients", "batcher") == 1
    )
    assert scan.by("label", "batcher_label_buffers") == {"act": 2, 'a "b"\n\x1b': 2}
    assert 0 < scan.by("label", "batcher_label_longest_wait_seconds")["act"] < waited
    requests = [s.labels for s in scan.samples if s.name.endswith("_requests") and s.value]
    assert requests == [{"name": "batcher", "label": "act", "state": "waiting"}]


ODD_NAMES = ['say "hi"', "end\\", "\\n", 'a",b="c"} 1', " {é, 策略} ", "-x", "\x9b2J", "\u2028"]
NOT_UTF8 = ["a\udcff", "a\udcfe"]
LOOKALIKES = ["a\ufffd", "a\\xff"]  # of those, as one program or another would show them


def test_odd_names_come_back_as_they_were(tmp_path):
    """Python's names are always UTF-8, so the command makes the others."""
    save_file(WEIGHTS, tmp_path / "weights")
    names = ODD_NAMES + LOOKALIKES + NOT_UTF8
    with contextlib.ExitStack() as stack:
        for name in ODD_NAMES + LOOKALIKES:
            stack.enter_context(weightcast.Publisher(name, WEIGHTS))
        for name in NOT_UTF8:
            words = [COMMAND, "serve", name, tmp_path / "weights"]
            server = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            assert server.stdout.readline()
        scans = Scan(), Scan("--", *names)
    for scan in scans:
        assert set(scan.by("name", "channel_version")) == set(names)
        in_hex = {text_of(s.labels, "name") for s in scan.samples if "name_hex" in s.labels}
        assert in_hex == {"\x9b2J", "\u2028", *NOT_UTF8}


def test_odd_roles_come_back_as_they_were(folder):
    """The roles that only a C program could choose are written over placeholders in the file."""
    roles = [*ODD_NAMES, *LOOKALIKES, "two\nlines", "\n# TYPE x counter\n", "a # {b}", "\r\t\x1b[H"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(weightcast.Publisher("policy", WEIGHTS))
        for role in [*roles, *map(ascii, NOT_UTF8)] * 2:
            stack.enter_context(weightcast.Subscriber("policy", role=role))
        with (folder / "weightcast.policy").open("r+b") as file, mmap.mmap(file.fileno(), 0) as raw:
            for role in NOT_UTF8 * 2:
                raw.seek(raw.find(ascii(role).encode(), 0))
                raw.write(os.fsencode(role) + b"\0")
        assert Scan().by("role", "channel_readers") == dict.fromkeys(roles + NOT_UTF8, 2)


def test_only_the_named_objects_are_printed_and_each_once():
    assert Scan().text == ""
    with weightcast.Publisher("a", WEIGHTS), weightcast.Publisher("b", WEIGHTS):
        scan = Scan("b", "nothing", "b")
    assert set(scan.by("name", "object_state")) == {"b", "nothing"}
    assert scan.state("object_state", "nothing") == "absent"
    assert "nothing" in scan.warnings


KILLED = """
import os, numpy as np, weightcast
names = "dead", "other layout", "cut segment", "cut arena"
publishers = [weightcast.Publisher(name, {"w": np.zeros(4)}) for name in names]
os._exit(0)
"""


def test_dead_damaged_and_foreign_files_do_not_spoil_the_rest(folder):
    with weightcast.Publisher("policy", WEIGHTS):
        subprocess.run([sys.executable, "-c", KILLED], timeout=PATIENCE, check=True)
        with (folder / "weightcast.other layout").open("r+b") as segment:
            segment.seek(8)
            segment.write(b"\x01")
        os.truncate(folder / "weightcast.cut segment", 100)
        os.truncate(folder / "weightcast.cut arena#1", 100)
        (folder / "weightcast.foreign\n").write_text("not ours")
        (folder / "weightcast.folder").mkdir()
        (folder / "weightcast.being made").touch()
        scan = Scan()
    unreadable = ["other layout", "cut segment", "cut arena", "foreign\n", "folder"]
    states = {name: scan.state("object_state", name) for name in scan.by("name", "object_state")}
    assert states == {"policy": "live", "dead": "dead"} | dict.fromkeys(unreadable, "unreadable")
    assert scan.state("channel_learner_state", "dead") == "lost"
    assert len(scan.warnings.splitlines()) == len(unreadable)


def test_objects_that_come_and_go_during_a_scan_are_not_called_unreadable():
    def churn():
        while not done.is_set():
            for make in MAKERS.values():
                make("fleeting").close()

    done = threading.Event()
    with weightcast.Publisher("steady", WEIGHTS):
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            scans = [Scan() for _ in range(40)]
        finally:
            done.set()
            thread.join()
    assert all(scan.value("object_handles", "steady") == 1 for scan in scans)
    assert [scan.warnings for scan in scans if scan.warnings] == []


@pytest.mark.heavy
def test_hosts_of_one_name_share_a_series_with_the_worst_figures(remote, new_host):
    with weightcast.Publisher("policy", weights_at(0), remote=remote) as pub:
        slow, fast = (new_host().child(actor, "policy", remote) for _ in range(2))
        first = pub.publish()
        for each in slow, fast:
            each.step(), each.step(first)
        pub.wait_for_readers(2, PATIENCE)
        pub.publish(weights_at(1))
        fast.step(pub.publish(weights_at(2)))
        until(lambda: [host.version for host in weightcast.stat("policy").channel.hosts] == [3, 3])
        scan, host = Scan("policy"), socket.gethostname()
    assert scan.value("channel_pushed", "policy") == 1
    assert scan.value("channel_pushed_version", "policy") == 3
    for metric, value in {"up": 1, "version": 3, "readers": 2, "lag_versions": 2}.items():
        assert scan.by("host", f"channel_host_{metric}") == {host: value}


def test_the_manual_lists_every_metric_and_no_other(remote, new_host):
    with contextlib.ExitStack() as stack:
        pushed = stack.enter_context(weightcast.Publisher("pushed", WEIGHTS, remote=remote))
        pushed.publish()
        new_host().start("fetch", "pushed", remote)
        until(lambda: weightcast.stat("pushed").channel.hosts)
        for kind, make in MAKERS.items():
            stack.enter_context(make(kind))
        stack.enter_context(weightcast.Subscriber("reducer"))
        printed = set(Scan().types)
    assert set(re.findall(r"weightcast_\w+", PAGES["docs/reference/cli.md"])) == printed
    assert set(re.findall(r"weightcast_\w+", PAGES["docs/guides/monitoring.md"])) <= printed
