"""The commands push, fetch, log and `save --remote`, through a folder."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess

import pytest

import weightcast
from other_hosts import actor, await_push, finish, learner, slow_bucket, weights_at
from support import PATIENCE, until


def is_listed(host, name):
    return name in [each["name"] for each in host.json("ls")]


def test_push_and_fetch_serve_programs_that_name_no_remote(name, remote, new_host):
    near, far = new_host(), new_host()
    fetch = far.start("fetch", name, remote, "--timeout", "inf")
    push = near.start("push", name, remote, "--json")
    for host in near, far:
        until(lambda host=host: is_listed(host, name))
        assert re.search(rf"^channel +\w+ +\d+ +- .* {name}$", host.run("ls")[0], re.MULTILINE)
        assert "\nversion     none, and no tensors yet\n" in host.run("stat", name)[0]
    source, reader = near.child(learner, name, None), far.child(actor, name, None)
    source.step(), source.step(1), reader.step()
    assert reader.step(source.step(2)) == (2, 2)

    def hosts():
        return near.json("stat", name)["channel"]["hosts"]

    until(
        lambda: [(host["readers"], host["version"], host["lag"]) for host in hosts()] == [(1, 2, 0)]
    )
    shown = near.run("stat", name)[0]
    assert "\npushed      version 2\n" in shown
    assert re.search(rf"^ +1 +2 +0  alive .*s  {socket.gethostname()}$", shown, re.MULTILINE)
    assert re.search(f"^hosts .* {name}@hosts$", near.run("ls")[0], re.MULTILINE)
    assert "pushed" not in far.run("stat", name)[0]
    last = source.step(3)
    source.step()
    printed, warnings = finish(push)
    assert json.loads(printed) == {"channel": name, "run": str(last.run), "version": 3, "step": 3}
    line = f'fetched "{name}" up to version 3, step 3; the learner has finished\n'
    assert (finish(fetch), warnings) == ((line, ""), "")
    assert reader.step(last) == (3, 3)


def write_log(name, remote, steps, size=4096):
    with weightcast.Publisher(name, weights_at(0, size), remote=remote, history="all") as pub:
        for step in range(1, steps + 1):
            version = pub.publish(weights_at(step, size), step=10 * step, keep=step == 2)
            await_push(name, version)
    return version


def test_fetch_stays_for_the_first_subscriber_of_a_finished_learner(name, remote, new_host):
    write_log(name, remote, 2)
    host = new_host()
    host.run("fetch", name, remote, "--timeout", "0")
    assert not os.listdir(host.folder)
    fetch = host.start("fetch", name, remote, "--timeout", "inf")
    assert "up to version 2" in fetch.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):
        fetch.wait(0.2)
    reader = host.child(actor, name, None)
    reader.step()
    finish(fetch)
    assert reader.step(2) == (2, 2)


@pytest.mark.parametrize("command", ["push", "fetch"])
def test_a_signal_stops_the_command_and_leaves_nothing(name, remote, new_host, command):
    host = new_host()
    process = host.start(command, name, remote)
    until(lambda: is_listed(host, name))
    process.terminate()
    assert finish(process, -signal.SIGTERM) == ("", "")
    assert not os.listdir(host.folder)


@pytest.mark.heavy
def test_a_long_wait_for_a_first_version_warns(name, remote, new_host):
    fetch = new_host().start("fetch", name, remote)
    assert select.select([fetch.stderr], [], [], PATIENCE)[0]
    assert f'still waiting for a first version of "{name}"' in fetch.stderr.readline()


@pytest.mark.heavy
def test_a_second_push_is_refused(name, remote, new_host):
    with weightcast.Publisher(name, weights_at(0), remote=remote):
        assert "writer" in new_host().run("push", name, remote, status=1)[1]


def test_push_warns_while_it_fails_and_gives_up_once_the_learner_has_finished(name, new_host):
    with slow_bucket() as bucket:
        bucket.may_go_on.set()
        host = new_host()
        push, source = host.start("push", name, bucket.remote), host.child(learner, name, None)
        source.step(), source.step(1)
        until(lambda: host.json("stat", name)["channel"]["pushed_version"] == 1)
        bucket.refuses = True
        source.step(2)
        assert re.match("weightcast: warning: .*403", push.stderr.readline())
        source.step()
        printed, error = finish(push, 1)
    assert not printed and "could not be stored" in error


def test_log_lists_each_version_and_how_it_is_stored(name, remote, new_host):
    host = new_host()
    assert name in host.run("log", name, remote, status=1)[1]
    run = write_log(name, remote, 3).run
    log = host.json("log", name, remote)
    assert (log["channel"], log["learner"], log["keeps_all"]) == (name, "finished", True)
    assert [
        (v["run"], v["version"], v["step"], v["is_kept"], v["check"]) for v in log["versions"]
    ] == [(str(run), number, 10 * number, number == 2, None) for number in (1, 2, 3)]
    first, *_, last = log["versions"]
    assert first["keyframe_bytes"] > 4 * 4096 > last["patch_bytes"] > first["patch_bytes"] == 0
    printed, warnings = host.run("log", name, remote, "--verify")
    assert re.search(rf"^{run} +1 +10 +1\d\.\d kB +- +no  whole$", printed, re.MULTILINE)
    assert re.search(rf"^{run} +2 +20 .* B +yes  whole$", printed, re.MULTILINE)
    assert not warnings and not os.listdir(host.folder)


def test_push_can_keep_the_whole_history(name, remote, new_host):
    host = new_host()
    push = host.start("push", name, remote, "--history", "all")
    until(lambda: is_listed(host, f"{name}@hosts"))
    source = host.child(learner, name, None)
    source.step(), source.step(1), source.step()
    finish(push)
    assert host.json("log", name, remote)["keeps_all"]


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_last_byte, os.unlink])
def test_verify_reports_every_damaged_version_and_goes_on(name, remote, new_host, damage):
    write_log(name, remote, 2)
    largest = max((remote / name).iterdir(), key=lambda file: file.stat().st_size)
    write_log(name, remote, 1, size=100)
    damage(largest)
    printed, warnings = new_host().run("log", name, remote, "--verify", "--json", status=1)
    checks = [version["check"] for version in json.loads(printed)["versions"]]
    assert checks == ["damaged", "damaged", "whole"]
    assert re.findall(r"^weightcast: version (\d)", warnings, re.MULTILINE) == ["1", "2"]
    assert warnings.endswith("2 of 3 versions cannot be rebuilt\n")


def test_a_save_from_the_remote_is_the_save_from_the_channel(name, remote, new_host, tmp_path):
    near, far = new_host(), new_host()
    source = near.child(keeping_learner, name, remote)
    source.step()
    choices = [[], ["--version", "1"], ["--prefix", "actor."]]
    expected = []
    for words in choices:
        summary = near.json("save", name, tmp_path / "saved", *words)
        expected.append((summary, (tmp_path / "saved").read_bytes()))
    assert [summary["version"] for summary, _ in expected] == [2, 1, 2]
    source.step()
    os.rmdir(far.folder)  # it needs no shared memory
    for words, (summary, data) in zip(choices, expected, strict=True):
        assert far.json("save", name, tmp_path / "saved", "--remote", remote, *words) == summary
        assert (tmp_path / "saved").read_bytes() == data


def keeping_learner(name, remote):
    weights = weights_at(1)
    weights["tied"] = weights["actor.body"]
    with weightcast.Publisher(name, weights, remote=remote) as pub:
        pub.publish(keep=True, step=10, meta={"elo": 1200})
        weights["tied"][7] = -1
        yield pub.publish(step=20, meta=["any", "JSON"])
    yield


@pytest.mark.parametrize("command", ["push", "fetch", "log", "save"])
def test_no_command_prints_a_password(name, new_host, tmp_path, command):
    for address in "ftp://me:secret@host/run7", "https://me:secret@/run7":
        words = [tmp_path / "saved", "--remote", address] if command == "save" else [address]
        printed, error = new_host().run(command, name, *words, status=1)
        assert error and "secret" not in printed + error


class Terminal(contextlib.AbstractContextManager):
    """`descriptor` is for a command's standard error."""

    def __init__(self):
        self._screen, self.descriptor = pty.openpty()
        self._shown = ""

    def shows(self, pattern):
        while select.select([self._screen], [], [], 0)[0]:
            self._shown += os.read(self._screen, 4096).decode()
        return re.search(pattern, self._shown)

    def __exit__(self, *_):
        os.close(self._screen), os.close(self.descriptor)


def test_long_transfers_show_progress_on_a_terminal_only(name, new_host, tmp_path):
    @contextlib.contextmanager
    def held_up(host, verb, *words):
        bucket.may_go_on.clear()
        with Terminal() as terminal:
            process = host.start(*words, stderr=terminal.descriptor)
            until(lambda: terminal.shows(verb))
            yield
            bucket.may_go_on.set()
            finish(process)
            assert terminal.shows(rf"(?s){verb}: \d+% of 1\d.\d kB.*\r\x1b\[K$")

    with slow_bucket() as bucket:
        near, remote = new_host(), bucket.remote
        source = near.child(learner, name, None)
        source.step(), source.step(1)
        with held_up(near, "pushing", "push", name, remote):
            source.step()
        for verb, *words in (
            ("fetching", "fetch", name, remote, "--timeout", "0"),
            ("verifying 1 of 1", "log", name, remote, "--verify"),
            ("fetching", "save", name, tmp_path / "saved", "--remote", remote),
        ):
            with held_up(new_host(), verb, *words):
                pass
        bucket.may_go_on.clear()
        piped = new_host().start("fetch", name, remote, "--timeout", "0")
        with pytest.raises(subprocess.TimeoutExpired):
            piped.wait(0.3)
        bucket.may_go_on.set()
        assert finish(piped)[1] == ""


def test_a_version_that_is_pruned_during_verify_is_no_damage(name, new_host):
    """The bucket holds up the command's request for the keyframe until a writer has removed it."""
    with slow_bucket() as bucket:
        bucket.may_go_on.set()
        with weightcast.Publisher(name, weights_at(0), remote=bucket.remote) as pub:
            pub.publish()
        keyframe = max(bucket.objects, key=lambda key: len(bucket.objects[key]))
        bucket.may_go_on.clear()
        before = bucket.large_requests
        verify = new_host().start("log", name, bucket.remote, "--verify", "--json")
        until(lambda: bucket.large_requests > before)
        for size in range(10, 14):  # other tensors need a keyframe of their own
            with weightcast.Publisher(name, weights_at(0, size), remote=bucket.remote) as pub:
                pub.publish()
        assert keyframe not in bucket.objects
        bucket.may_go_on.set()
        assert [each["check"] for each in json.loads(finish(verify)[0])["versions"]] == ["pruned"]
