"""`remote=` on both ends of a channel. test_remote_commands.py has the commands."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import weightcast
from other_hosts import actor, await_push, learner, slow_bucket, step_in, weights_at
from support import PATIENCE, Child, assert_same, interrupt_soon, until


def hosts_of(name):
    return weightcast.stat(name).channel.hosts


def test_an_actor_follows_a_learner_on_another_host_to_its_end(name, remote, new_host):
    far, weights, seen = new_host().child(learner, name, remote), weights_at(0), []
    far.step()
    first = far.step(10)
    with weightcast.Subscriber(name, weights, remote=remote, timeout=PATIENCE) as sub:
        for version in sub.follow(wait=True, timeout=PATIENCE):
            seen.append((version, sub.held.step, step_in(weights)))
            assert sub.held.run == first.run
            far.step(10 + version if version < 3 else None)
        assert sub.status().learner == "finished"
    assert seen == [(1, 10, 10), (2, 11, 11), (3, 12, 12)]
    assert not [each for each in weightcast.ls() if each.split("@")[0] == name]


def test_at_least_waits_for_a_version_from_another_host(name, remote, new_host):
    far, weights = new_host().child(learner, name, remote), weights_at(0)
    far.step(), far.step(1)
    with weightcast.Subscriber(name, weights, remote=remote, timeout=PATIENCE) as sub:
        assert sub.pull() == 1
        with pytest.raises(weightcast.TimeoutError):
            sub.pull(at_least=2, timeout=0.05)
        for step in range(2, 6):
            assert sub.pull(at_least=far.step(step), timeout=PATIENCE) == step_in(weights) == step


def test_the_learner_counts_and_lists_the_readers_of_other_hosts(name, remote, new_host):
    with weightcast.Publisher(name, weights_at(0), remote=remote) as pub:
        one, other = new_host(), new_host()
        actors = [host.child(actor, name, remote) for host in (one, one, other)]
        judge = other.child(actor, name, remote, "judge")
        for each in (*actors, judge):
            each.begin()
        pub.wait_for_readers(3, PATIENCE)  # before any publish, this counts those that are open
        pub.wait_for_readers(1, PATIENCE, role="judge")
        version = pub.publish(weights_at(1))
        for each in (*actors, judge):
            each.result()
        for each in (*actors[:2], judge):
            assert each.step(version) == (1, 1)
        pub.wait_for_readers(2, PATIENCE)
        pub.wait_for_readers(1, PATIENCE, role="judge")
        with pytest.raises(weightcast.TimeoutError):
            pub.wait_for_readers(3, 0.3)
        stats = weightcast.stat(name).channel
        assert (stats.is_pushed, stats.pushed_version) == (True, 1)
        here = socket.gethostname()
        assert sorted(h[:5] for h in stats.hosts) == [(here, 1, 2, lag, True) for lag in (0, 1)]
        actors[2].step(version)
        pub.wait_for_readers(3, PATIENCE)
        assert [host.lag for host in hosts_of(name)] == [0, 0]


def resumed_learner(name, remote):
    weights = weights_at(0)
    with weightcast.Publisher(name, weights, remote=remote, resume=True) as pub:
        step = step_in(weights)
        version = pub.publish(weights_at(step + 1), step=step + 1)
    yield pub.resumed and tuple(pub.resumed), step, version


@pytest.mark.parametrize("end", ["finished", pytest.param("killed", marks=pytest.mark.heavy)])
def test_a_learner_resumes_on_another_host_after_the_whole_job_has_gone(
    name, remote, new_host, end
):
    host = new_host()
    first = host.child(learner, name, remote)
    first.step(), first.step(5), first.step(6), first.step(7)
    if end == "finished":
        first.step()
    first.kill()
    for file in Path(host.folder).iterdir():
        file.unlink()
    assert new_host().child(resumed_learner, name, remote).step() == ((3, 7, None), 7, 4)
    with weightcast.Subscriber(name, weights := weights_at(0), remote=remote) as sub:
        assert (sub.pull(timeout=PATIENCE), step_in(weights)) == (4, 8)


def test_there_is_nothing_to_resume_from_an_empty_remote(name, remote, new_host):
    assert new_host().child(resumed_learner, name, remote).step() == (None, 0, 1)


def test_a_second_writer_is_refused_and_the_first_goes_on(name, remote, new_host, tmp_path):
    first = new_host().child(learner, name, remote)
    first.step(), first.step(1)
    for resume in False, True:
        with pytest.raises(weightcast.ExistsError, match=name):
            weightcast.Publisher(name, weights := weights_at(0), remote=remote, resume=resume)
        assert step_in(weights) == 0 and name not in weightcast.ls()
    assert first.step(2) == weightcast.save(name, tmp_path / "saved", remote=remote) == 2


def test_a_learner_starts_on_a_host_that_has_a_mirror(name, remote, new_host):
    first, weights = new_host().child(learner, name, remote), weights_at(0)
    far = new_host().child(actor, name, remote)
    first.step(), first.step(1), far.step()
    with weightcast.Subscriber(name, weights, remote=remote, timeout=PATIENCE) as sub:
        assert sub.pull() == 1
        first.step()
        with weightcast.Publisher(name, weights_at(0), remote=remote) as pub:
            version = pub.publish(weights_at(9))
            assert (sub.pull(at_least=version, timeout=PATIENCE), step_in(weights)) == (2, 9)
            assert far.step(version) == (2, 9)


def test_another_process_fetches_once_the_one_that_did_is_killed(name, remote, new_host):
    with weightcast.Publisher(name, weights_at(0), remote=remote) as pub:
        host, version = new_host(), pub.publish(weights_at(1))
        actors = [host.child(actor, name, remote) for _ in range(2)]
        for each in actors:
            each.step()
            assert each.step(version) == (1, 1)
        assert host.json("stat", name)["owner_pid"] == actors[0].process.pid
        actors[0].kill()
        assert actors[1].step(pub.publish(weights_at(2))) == (2, 2)
        pub.wait_for_readers(1, PATIENCE)


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50, bias=False))
    model[2].weight = model[0].weight
    return model.requires_grad_(False)


def league_learner(name, remote):
    with weightcast.Publisher(name, model := tied(1), remote=remote) as pub:
        pub.publish(keep=True, meta={"elo": 1200})
        for seed in range(2, 12):
            pub.publish(tied(seed))
        model.load_state_dict(tied(11).state_dict())
        model[1].bias += 1
        model[1].weight += 1
        yield pub.publish(only=["1.bias"], meta={"elo": 1500})
        pub.release(1)
        yield pub.publish()


def test_kept_versions_only_meta_and_ties_cross(name, remote, new_host):
    far, model, expected = new_host().child(league_learner, name, remote), tied(0), tied(11)
    expected[1].bias += 1
    last = far.step()
    with weightcast.Subscriber(name, model, remote=remote, timeout=PATIENCE) as sub:
        assert sub.pull(at_least=last) == 12 and sub.held.meta == {"elo": 1500}
        assert_same(model, expected)
        until(lambda: sub.kept == [1])
        assert sub.pull(version=1) == 1 and sub.held.meta == {"elo": 1200}
        assert_same(model, tied(1))
        with sub.snapshot() as snapshot:
            first, second = (np.asarray(snapshot[f"{layer}.weight"]) for layer in (0, 2))
            assert np.shares_memory(first, second)
        assert sub.pull(at_least=far.step()) == 13 and sub.held.meta is None
        until(lambda: sub.kept == [])


def unpickled_actor(pickled):
    with pickle.loads(pickled) as sub:
        yield step_in(sub.read(weights_at(0), timeout=PATIENCE))


def test_a_relative_folder_survives_chdir_and_pickling(name, tmp_path, monkeypatch, new_host):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with (
        weightcast.Publisher(name, weights_at(3), remote="~/run 7") as pub,
        weightcast.Subscriber(name, remote=Path("run 7")) as sub,
    ):
        monkeypatch.chdir("/")
        pub.publish()
        assert new_host().child(unpickled_actor, pickle.dumps(sub)).step() == 3
    assert os.listdir(tmp_path) == ["run 7"]


def pull_in_fork(sub, weights):
    version = yield
    yield sub.pull(at_least=version, timeout=PATIENCE), step_in(weights)


def test_a_forked_subscriber_fetches_after_its_parent_has_closed(name, remote, new_host):
    far, weights = new_host().child(learner, name, remote), weights_at(0)
    far.step(), far.step(1)
    with weightcast.Subscriber(name, weights, remote=remote, timeout=PATIENCE) as sub:
        sub.pull()
        child = Child(pull_in_fork, sub, weights, method="fork")
    with child:
        child.step()
        assert child.step(far.step(2)) == (2, 2)


def publish_and_close(pub, step):
    with pub:
        version = pub.publish(weights_at(step))
    yield version


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_copy_of_a_publisher_leaves_the_pushing_to_the_owner(name, remote, new_host, method):
    with weightcast.Publisher(name, weights_at(0), remote=remote) as pub:
        with Child(publish_and_close, pub, 4, method=method) as child:
            await_push(name, child.step())
        assert new_host().json("log", name, remote)["learner"] == "running"
        pub.publish(weights_at(5))
    log = new_host().json("log", name, remote)
    assert (log["learner"], log["versions"][-1]["version"]) == ("finished", 2)


def test_close_raises_if_the_last_version_cannot_be_stored(name):
    with slow_bucket() as bucket:
        pub = weightcast.Publisher(name, weights_at(0, size=10), remote=bucket.remote)
        bucket.refuses = True
        assert pub.publish() == 1
        with pytest.raises(weightcast.InvalidError, match=r"could not be stored.*403"):
            pub.close()
    assert pub.closed and name not in weightcast.ls()
    pub.close()


def test_close_waits_for_the_last_version_while_other_threads_run(name, tmp_path):
    with slow_bucket() as bucket, ThreadPoolExecutor() as threads:
        pub = weightcast.Publisher(name, weights_at(3), remote=bucket.remote)
        pub.publish()
        closing = threads.submit(pub.close)
        until(lambda: pub.closed and bucket.large_requests)
        assert not closing.done()
        bucket.may_go_on.set()
        closing.result(PATIENCE)
        assert weightcast.save(name, tmp_path / "saved", remote=bucket.remote) == 1


@pytest.mark.parametrize("closes_again", [False, True])
def test_ctrl_c_ends_a_close_that_waits_for_the_remote(name, new_host, closes_again):
    def handler(*arguments):
        if closes_again:
            pub.close()
        signal.default_int_handler(*arguments)

    with slow_bucket() as bucket:
        pub = weightcast.Publisher(name, weights_at(3), remote=bucket.remote)
        pub.publish()
        with pytest.raises(KeyboardInterrupt), interrupt_soon(handler):
            pub.close()
        assert pub.closed and name not in weightcast.ls()
        assert new_host().json("log", name, bucket.remote)["learner"] == "lost"


@pytest.mark.parametrize("ending", ["", "raise SystemExit(0)", "pub.close()"])
def test_python_exits_quietly_with_both_ends_open(name, remote, new_host, ending):
    program = f"""
import sys, numpy, weightcast
pub = weightcast.Publisher(sys.argv[1], {{"w": numpy.ones(1 << 18)}}, remote=sys.argv[2])
sub = weightcast.Subscriber(sys.argv[1], remote=sys.argv[2])
pub.publish()
{ending}
"""
    words = [sys.executable, "-c", program, name, remote]
    done = subprocess.run(words, capture_output=True, timeout=PATIENCE, check=True)
    assert done.stderr == b"" and name not in weightcast.ls()
    is_finished = new_host().json("log", name, remote)["learner"] == "finished"
    assert is_finished == (ending == "pub.close()")


def test_wrong_addresses_fail_at_creation_and_show_no_password(name, remote, tmp_path):
    def fetch(address):
        with weightcast.Fetcher(name, address) as fetcher:
            fetcher.wait(PATIENCE)

    (tmp_path / "file").touch()
    for address, error, text in (
        ("ftp://me:secret@host/run7", weightcast.InvalidError, 'begins with "ftp:"'),
        (Path("https://me:secret@host/run7"), weightcast.InvalidError, 'begins with "https:"'),
        ("", weightcast.InvalidError, "empty"),
        ("secret\0", weightcast.InvalidError, "NUL"),
        (b"secret", weightcast.InvalidTypeError, "a str or a path"),
        (tmp_path / "file", weightcast.Error, "file"),
    ):
        for make in (
            lambda address: weightcast.Publisher(name, weights_at(0), remote=address),
            lambda address: weightcast.Subscriber(name, remote=address, timeout=PATIENCE),
            fetch,
            lambda address: weightcast.save(name, tmp_path / "saved", remote=address),
        ):
            with pytest.raises(error, match=text) as caught:
                make(address)
            assert "secret" not in str(caught.value) and name not in weightcast.ls()
    for options in {"history": "all"}, {"history": 10, "remote": remote}:
        with pytest.raises(weightcast.InvalidError, match="history"):
            weightcast.Publisher(name, weights_at(0), **options)
    assert os.listdir(tmp_path) == ["file"]


def test_a_long_wait_for_an_empty_remote_warns_and_then_names_it(name, remote, monkeypatch, caplog):
    monkeypatch.setattr("weightcast._waiting.WARN_AFTER", 0.05)
    with pytest.raises(weightcast.TimeoutError, match=f"no learner has pushed to {remote}"):
        weightcast.Subscriber(name, remote=remote, timeout=0.5)
    assert caplog.messages == [
        f"still waiting for a learner to create {name!r}, on this host or in its remote"
    ]


def test_a_fetcher_serves_subscribers_that_name_no_remote(name, remote, new_host):
    with weightcast.Fetcher(name, remote) as fetcher:
        assert weightcast.stat(name).channel is None
        with pytest.raises(weightcast.ExistsError):
            weightcast.Fetcher(name, remote / "other")
        with pytest.raises(KeyboardInterrupt), interrupt_soon():
            fetcher.wait()
        far = new_host().child(learner, name, remote)
        far.step()
        last = far.step(4)
        far.step()
        fetched = fetcher.wait(PATIENCE)
        assert (fetched, fetched.run) == (last, last.run)
        with weightcast.Subscriber(name) as sub:
            assert step_in(sub.read(weights_at(0))) == 4
    assert fetcher.closed and name not in weightcast.ls()


def test_save_takes_a_version_by_number_and_run(name, remote, tmp_path):
    path = tmp_path / "saved"
    with weightcast.Publisher(name, weights_at(0)) as earlier:
        foreign = earlier.publish()
    with weightcast.Publisher(name, weights_at(0), remote=remote) as pub:
        kept = pub.publish(weights_at(1), keep=True)
        pub.publish(weights_at(2))
        await_push(name, 2)
        for source in None, remote:
            assert weightcast.save(name, path, remote=source).run == kept.run
            assert step_in(load_file(path)) == 2
            assert weightcast.save(name, path, remote=source, version=kept) == 1
            for missing in 3, foreign:
                with pytest.raises(weightcast.NotFoundError):
                    weightcast.save(name, path, remote=source, version=missing)
            with pytest.raises(weightcast.MismatchError, match='begins with "x"'):
                weightcast.save(name, path, remote=source, prefix="x")
            assert step_in(load_file(path)) == 1
            weightcast.save(name, tmp_path, remote=source, prefix="actor.")
            assert load_file(tmp_path / "model.safetensors").keys() == {"body", "steps"}


def test_ctrl_c_ends_a_save_that_waits(name, tmp_path):
    with pytest.raises(KeyboardInterrupt), interrupt_soon():
        weightcast.save(name, tmp_path / "saved", timeout=None)
    assert not os.listdir(tmp_path)
