"""What actors and a restarted learner see around a restart: states, runs, waits and resuming."""

import asyncio
import contextlib
import copy
import itertools
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import weightcast
from support import PATIENCE, Child, assert_same, policy, until
from weightcast import Publisher, PublisherLostError, Subscriber

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def weights(value):
    return {"w": np.full(3, value, np.float32)}


def crash(publisher):
    with contextlib.suppress(ZeroDivisionError), publisher:
        raise ZeroDivisionError


def take(loop, count):
    return list(itertools.islice(loop, count))


def learner(name, seed, **options):
    publisher = Publisher(name, policy(seed), **options)
    yield publisher.publish(step=seed, meta={"seed": seed})


# The loop


@pytest.mark.parametrize("kind", ["copy", "copy=False", "numbers"])
def test_the_loop_goes_on_through_a_kill_with_one_warning_for_each(name, kind, caplog):
    model = None if kind == "numbers" else policy(0)
    with Child(learner, name, 1) as first, Child(learner, name, 2) as second:
        first.step()
        with Subscriber(name, model, copy=kind != "copy=False") as actor:
            loop = actor.follow()
            for number, child in enumerate((first, second), start=1):
                assert take(loop, 2) == [number] * 2
                assert len(caplog.messages) == number - 1
                child.kill()
                assert take(loop, 50) == [number] * 50
                assert len(caplog.messages) == number
                assert f"going on with version {number}" in caplog.messages[-1]
                if model:
                    assert_same(model, policy(number))
                if child is first:
                    second.step()


def test_the_loop_raises_once_the_learner_has_been_lost_for_its_timeout(name):
    publisher = Publisher(name, weights(1))
    publisher.publish()
    with Subscriber(name, weights(0)) as actor:
        loop = actor.follow(timeout=0.05)
        next(loop), crash(publisher), next(loop)
        time.sleep(0.06)
        with pytest.raises(PublisherLostError, match=r"within 0\.05 s") as caught:
            next(loop)
        assert not caught.value.finished


def test_each_loss_has_a_timeout_of_its_own_even_if_no_turn_saw_the_learner_between(name):
    publisher = Publisher(name, weights(1))
    publisher.publish()
    with Subscriber(name, weights(0)) as actor:
        loop = actor.follow(timeout=0.05)
        crash(publisher), take(loop, 2)
        time.sleep(0.06)
        crash(Publisher(name, weights(1)))
        assert next(loop) == 1


def test_a_loop_that_waits_warns_and_sleeps_until_a_successor_publishes(name, caplog):
    publisher = Publisher(name, weights(1))
    publisher.publish()
    with ThreadPoolExecutor() as threads, Subscriber(name, weights(0)) as actor:
        loop = threads.submit(list, actor.follow(wait=True))
        publisher.wait_for_readers(1), crash(publisher)
        until(lambda: caplog.messages)
        with Publisher(name, weights(2)) as successor:
            successor.publish()
        assert loop.result(PATIENCE) == [1, 2]
    assert len(caplog.messages) == 1


def test_a_loop_over_snapshots_does_not_repeat_a_version_that_its_body_has_had(name):
    with Publisher(name, weights(1)) as publisher, Subscriber(name) as actor:
        publisher.publish()
        seen = []
        for number in actor.follow(wait=True):
            if number == 1:
                publisher.publish()
            with actor.snapshot() as snapshot:
                seen.append((number, snapshot.version))
            publisher.close()
        assert (seen, actor.held.number) == ([(1, 2)], 0)


@pytest.mark.parametrize("has_weights", [True, False])
def test_only_a_copy_outlives_the_learners_gpu_memory(name, gpu_for_slots, has_weights):
    publisher = Publisher(name, weights(1), memory=gpu_for_slots)
    publisher.publish(), publisher.flush()
    with Subscriber(name, weights(0) if has_weights else None, device=gpu_for_slots) as actor:
        loop = actor.follow(timeout=0.3)
        assert take(loop, 2) == [1, 1]
        crash(publisher)
        with contextlib.nullcontext() if has_weights else pytest.raises(PublisherLostError):
            assert next(loop) == 1


def tear_the_only_slot(publisher):
    def pairs():
        raise ZeroDivisionError
        yield

    with contextlib.suppress(ZeroDivisionError), publisher:
        publisher.publish(pairs())


def test_only_a_copy_counts_once_the_version_can_no_longer_be_read(name, caplog):
    publisher = Publisher(name, weights(1), slots=1)
    publisher.publish()
    with Subscriber(name, weights(0)) as copying, Subscriber(name) as viewing:
        loop = viewing.follow(timeout=0.01)
        assert next(loop) == viewing.snapshot().version == copying.pull() == 1
        tear_the_only_slot(publisher)
        assert copying.pull(at_least=1, timeout=0) == next(copying.follow()) == 1
        with pytest.raises(weightcast.TimeoutError):
            viewing.snapshot(at_least=1, timeout=0.01)
        with pytest.raises(PublisherLostError, match="no other came"):
            next(loop)
        with Publisher(name, weights(2), slots=1, resume=True) as successor:
            assert successor.resumed is None
        assert "nothing to resume from, since version 1" in caplog.messages[-1]


def take_turns(actor):
    yield take(actor.follow(), 3)


@forks
def test_an_actor_that_is_forked_while_the_learner_is_lost_goes_on_too(name):
    publisher = Publisher(name, weights(1))
    publisher.publish()
    with Subscriber(name, weights(0)) as actor:
        actor.pull(), crash(publisher)
        with Child(take_turns, actor, method="fork") as child:
            assert child.step() == [1, 1, 1]


# How a learner ends


@pytest.mark.parametrize(
    ("code", "state"), [(0, "finished"), (None, "finished"), (1, "lost"), ("why", "lost")]
)
def test_an_exit_with_a_status_of_0_is_a_finish(name, code, state):
    with pytest.raises(SystemExit), Publisher(name, weights(1)) as publisher:
        publisher.publish()
        actor = Subscriber(name)
        sys.exit(code)
    with actor, pytest.raises(PublisherLostError) as caught:
        assert actor.status().learner == state
        actor.wait(1)
    assert caught.value.finished == (state == "finished")
    assert pickle.loads(pickle.dumps(caught.value)).finished == caught.value.finished


def look_at(publisher):
    yield publisher.version, publisher.kept, publisher.flush()
    yield publisher.publish(weights(7))


@forks
@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("state", ["finished", "lost"])
def test_a_copy_of_a_publisher_is_an_observer_until_it_publishes(name, method, state):
    publisher = Publisher(name, weights(1))
    publisher.publish()
    with (
        Subscriber(name) as actor,
        Child(look_at, publisher, method=method) as idle,
        Child(look_at, publisher, method=method) as busy,
    ):
        assert idle.step() == busy.step() == (1, [], None)
        publisher.close() if state == "finished" else crash(publisher)
        assert (actor.status().learner, actor.publisher_alive) == (state, False)
        idle.kill()
        assert actor.status().learner == state
        assert busy.step() == 2
        assert actor.status().learner == "running"
        busy.kill()
        assert actor.status().learner == "lost"


def test_an_observer_that_closes_does_not_finish_a_lost_learner(name):
    publisher = Publisher(name, weights(1))
    with Subscriber(name) as actor, pickle.loads(pickle.dumps(publisher)) as observer:
        crash(publisher)
        with pytest.raises(weightcast.MismatchError):
            observer.publish({"other": np.zeros(3)})
        observer.close()
        assert actor.status().learner == "lost"


# Status and runs


def test_the_status_follows_the_learner_and_the_run_follows_the_channel(name):
    first = Publisher(name, weights(1))
    with Subscriber(name, weights(0)) as actor:
        assert actor.status() == (0, 0, "running", None)
        before = time.monotonic()
        run = first.publish().run
        time.sleep(0.02)
        status = actor.status()
        assert status[:3] == (1, run, "running")
        assert 0.02 <= status.age <= time.monotonic() - before
        assert (actor.held.run, actor.pull(), actor.held.run) == (0, 1, run)
        crash(first)
        assert actor.status()[:3] == (1, run, "lost")
        with Publisher(name, weights(2)) as second:
            assert (second.publish(), second.version.run, actor.snapshot().run) == (2, run, run)
        with Subscriber(name) as late:
            assert actor.status()[:3] == late.status()[:3] == (2, run, "finished")
    with Publisher(name, weights(3)) as fresh:
        assert fresh.publish().run not in (0, run)


def test_numbers_and_versions_keep_their_runs_and_are_otherwise_plain(name):
    with Publisher(name, weights(1)) as publisher, Subscriber(name, weights(0)) as actor:
        number = publisher.publish(step=5)
        actor.pull()
        held = actor.held
    assert (isinstance(number, int), repr(number), {1: "a"}[number]) == (True, "1", "a")
    assert tuple(held) == (1, 5, None)
    for value, protocol in itertools.product((number, held), range(pickle.HIGHEST_PROTOCOL + 1)):
        for twin in (pickle.loads(pickle.dumps(value, protocol)), copy.deepcopy(value)):
            assert (twin, twin.run) == (value, number.run)


READS = {
    "pull": lambda actor, **options: actor.pull(**options),
    "pull(weights)": lambda actor, **options: actor.pull(weights(0), **options),
    "read": lambda actor, **options: int(actor.read(weights(0), **options)["w"][0]),
    "snapshot": lambda actor, **options: actor.snapshot(**options).version,
}
every_read = pytest.mark.parametrize("read", READS.values(), ids=READS)


@every_read
def test_at_least_waits_through_a_restart_and_then_reads_the_newest(name, read):
    first = Publisher(name, weights(1))
    first.publish()
    with ThreadPoolExecutor() as threads, Subscriber(name, weights(0)) as actor:
        assert read(actor, at_least=0) == read(actor, at_least=np.int64(1)) == 1
        crash(first)
        with pytest.raises(weightcast.TimeoutError, match=r"version 3; the newest is 1, .* lost"):
            read(actor, at_least=3, timeout=0.01)
        reading = threads.submit(read, actor, at_least=3)
        with Publisher(name, weights(0)) as second:
            second.publish(weights(2)), second.publish(weights(3))
            assert reading.result(PATIENCE) == 3
            number = second.publish(weights(4))
            second.publish(weights(5))
            assert read(actor, at_least=number, timeout=0) == 5
        with pytest.raises(PublisherLostError, match="version 6 will not come") as caught:
            read(actor, at_least=6)
        assert caught.value.finished


@every_read
def test_only_its_own_run_satisfies_a_number_from_publish(name, read):
    with Publisher(name, weights(9)) as earlier:
        number = pickle.loads(pickle.dumps(earlier.publish()))
    with Publisher(name, weights(1)) as publisher, Subscriber(name, weights(0)) as actor:
        publisher.publish()
        with pytest.raises(weightcast.TimeoutError, match="1 of another run"):
            read(actor, at_least=number, timeout=0.01)
        with pytest.raises(weightcast.NotFoundError, match="another run"):
            read(actor, version=number)
        assert actor.held.number == 0
        assert read(actor, at_least=int(number)) == read(actor, version=publisher.version) == 1


@every_read
def test_a_timeout_alone_bounds_the_wait_for_a_first_version(name, read):
    with Publisher(name, weights(1)), Subscriber(name, weights(0)) as actor:
        with pytest.raises(weightcast.TimeoutError):
            read(actor, timeout=0.01)
        with pytest.raises(weightcast.InvalidError, match="not both"):
            read(actor, version=1, at_least=1)
        with pytest.raises(weightcast.InvalidTypeError, match=r"at_least must be .* not 1\.5"):
            read(actor, at_least=1.5)


def test_seconds_in_the_place_of_a_version_are_named(name):
    with Publisher(name, weights(1)), Subscriber(name) as actor:
        for wait in (actor.wait, lambda seconds: asyncio.run(actor.wait_async(seconds))):
            with pytest.raises(weightcast.InvalidTypeError, match=r"newer_than .* 0\.5.*timeout="):
                wait(0.5)


# When a reader counts


def has_reader(publisher):
    """`stat` and `wait_for_readers` must agree."""
    lags = [reader.lag for reader in weightcast.stat(publisher.name).channel.readers]
    try:
        publisher.wait_for_readers(1, timeout=0)
    except weightcast.TimeoutError:
        assert 0 not in lags
        return False
    assert 0 in lags
    return True


def test_a_snapshot_can_count_later_than_it_pins(name):
    with Publisher(name, weights(1)) as publisher, Subscriber(name) as actor:
        publisher.publish()
        with actor.snapshot(used=False) as first:
            assert not has_reader(publisher)
        publisher.publish()
        with actor.snapshot(used=False) as second:
            assert not has_reader(publisher)
        second.mark_used(), first.mark_used()
        assert has_reader(publisher)
        publisher.publish()
        late = actor.snapshot(used=False)
        actor.snapshot().close()
        assert has_reader(publisher)
    late.mark_used()


def test_a_pull_counts_once_the_modules_load_code_has_taken_it(name):
    model, counted = nn.Linear(2, 2), []

    def load(*_):
        counted.append(has_reader(publisher))
        if len(counted) == 1:
            raise ZeroDivisionError

    model.register_load_state_dict_post_hook(load)
    with Publisher(name, nn.Linear(2, 2)) as publisher, Subscriber(name, model) as actor:
        publisher.publish()
        with pytest.raises(ZeroDivisionError):
            actor.pull()
        actor.pull()
        assert (counted, has_reader(publisher)) == ([False, False], True)


def test_a_version_that_copy_false_refuses_does_not_count(name):
    with (
        Publisher(name, nn.Linear(2, 2), dtype=torch.bfloat16) as publisher,
        Subscriber(name, nn.Linear(2, 2), copy=False) as actor,
    ):
        publisher.publish()
        with pytest.raises(weightcast.MismatchError):
            actor.pull()
        assert not has_reader(publisher)


# Resuming


@pytest.mark.parametrize("options", [{}, {"slots": 3}], ids=["same slots", "other slots"])
def test_a_killed_learners_successor_resumes_its_weights_and_its_run(name, options):
    with Child(learner, name, 1) as first:
        number = first.step()
        with Subscriber(name, theirs := policy(0)) as actor:
            first.kill()
            with Publisher(name, model := policy(2), resume=True, **options) as publisher:
                assert publisher.resumed == (1, 1, {"seed": 1})
                assert_same(model, policy(1))
                assert len(weightcast.stat(name).channel.readers) == 1
                with torch.no_grad():
                    model[0].bias += 1
                assert publisher.publish(only=["0.bias"]) == 2
                assert publisher.resumed.run == publisher.version.run == number.run
                actor.pull()
                assert_same(theirs, model)


def test_a_version_survives_successors_that_die_before_they_publish(name):
    with Publisher(name, weights(1)) as first:
        first.publish()
        bystander = Subscriber(name)
    with bystander:
        crash(Publisher(name, weights(2)))
        crash(Publisher(name, weights(3), resume=True))
        with Publisher(name, model := weights(4), resume=True) as last, Subscriber(name) as new:
            assert (last.resumed.number, model["w"][0]) == (1, 1)
            assert new.snapshot(timeout=0).version == 1


def test_with_nothing_to_resume_the_weights_stay(name):
    with Publisher(name, model := weights(1), resume=True) as first:
        assert (first.resumed, model["w"][0]) == (None, 1)
        bystander = Subscriber(name)
    with bystander, Publisher(name, model, resume=True) as second:
        assert (second.resumed, model["w"][0]) == (None, 1)


def test_resuming_takes_the_publishers_names_and_types(name):
    def rename(key):
        return None if key == "private" else f"policy.{key}"

    options = {"rename": rename, "dtype": "float16"}
    with Publisher(name, weights(1) | {"private": np.ones(1)}, **options) as first:
        first.publish()
        bystander = Subscriber(name)
    model = weights(0) | {"private": np.zeros(1)}
    with bystander, Publisher(name, model, resume=True, **options):
        assert (model["w"][0], model["private"][0]) == (1, 0)


def test_a_resume_that_is_refused_changes_nothing(name):
    model = weights(2)
    with Publisher(name, weights(1)) as first, Subscriber(name):
        first.publish()
        with pytest.raises(weightcast.ExistsError, match="live owner"):
            Publisher(name, model, resume=True)
        first.close()
        with pytest.raises(weightcast.MismatchError):
            Publisher(name, {"w": np.zeros(4, np.float32)}, resume=True)
        with pytest.raises(weightcast.InvalidError, match="ema_decay"):
            Publisher(name, model, resume=True, ema_decay=0.9)
        with pytest.raises(weightcast.InvalidError, match="TensorInfo"):
            Publisher(name, {"w": weightcast.TensorInfo((3,), "float32")}, resume=True)
        assert model["w"][0] == 2
        with Publisher(name, model, resume=True):
            assert model["w"][0] == 1


@pytest.mark.parametrize("reader", ["cpu", "gpu"])
def test_slots_on_a_gpu_are_resumed_from_the_host_mirror_if_there_is_one(
    name, gpu_for_slots, reader
):
    first = Publisher(name, weights(1), memory=gpu_for_slots)
    first.publish(), first.flush()
    with Subscriber(name, weights(0), device="cpu" if reader == "cpu" else gpu_for_slots) as actor:
        actor.read(weights(0)), crash(first)
        with Publisher(name, model := weights(2), memory=gpu_for_slots, resume=True) as second:
            expected = ((1, 0, None), 1) if reader == "cpu" else (None, 2)
            assert (second.resumed, model["w"][0]) == expected
            assert second.publish() == 2


def test_a_learner_that_waits_for_itself_is_told_to_resume(name, caplog):
    with Publisher(name, weights(1)) as first:
        first.publish()
        bystander = Subscriber(name)
    with bystander, Publisher(name, weights(2)) as second, Subscriber(name, weights(0)) as own:
        pulling = threading.Thread(target=own.pull)
        pulling.start()
        until(lambda: caplog.messages)
        second.publish(), pulling.join()
    assert len(caplog.messages) == 1 and "resume=True" in caplog.messages[0]
