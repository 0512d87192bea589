"""An actor's loop through every order of starts and ends, directly and behind a relay."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hosts
import weightcast
from support import PATIENCE, Child, interrupt_soon, policy, until
from weightcast import Publisher, PublisherLostError, Subscriber

NAME = "followed"


def weights(value):
    return {"w": np.full(3, value, np.float32)}


def learner_of(folder, run):
    """Its versions hold 10 * run + 1 and 10 * run + 2."""
    os.environ["WEIGHTCAST_DIR"] = folder
    with contextlib.suppress(ZeroDivisionError), Publisher(NAME, weights(0)) as publisher:
        while (event := (yield)) == "publish":
            publisher.publish(weights(10 * run + 1))
            publisher.publish(weights(10 * run + 2))
        if event == "exception":
            raise ZeroDivisionError
    yield


def actor_of(folder):
    """For each story: yields once it is open, and then what it acted on and how its loop ended."""
    os.environ["WEIGHTCAST_DIR"] = folder
    options = yield
    while True:
        model, seen, ending = weights(0), set(), "finished"
        with Subscriber(NAME, model, timeout=PATIENCE) as subscriber:
            yield
            try:
                for version in subscriber.follow(**options):
                    assert version == subscriber.held.number
                    seen.add(int(model["w"][0]))
                    time.sleep(0.001)
            except PublisherLostError:
                ending = "lost"
        options = yield ending, int(model["w"][0]), seen


def relay_of(host, meeting):
    host.enter()
    host.join(meeting)
    with weightcast.Relay(NAME, timeout=PATIENCE) as relay:
        relay.run()
    yield


def stories():
    """Lists of events. A learner's first life ends in any way, and a second one finishes."""
    for publishes, end, restarts in itertools.product(
        ([], ["publish"]), ("finish", "exception", "kill"), ([], ["start", "publish", "finish"])
    ):
        events = ["start", *publishes, end, *restarts]
        for position in range(len(events) + 1):
            yield [*events[:position], "actor", *events[position:]]


def foresee(story):
    """How the loop must end, the value held then, the runs it may see, and when it is over."""
    run, has_opened, is_alive, published, held, runs = 0, False, False, 0, 0, set()
    for index, event in enumerate(story):
        if event == "start":
            run, is_alive, published = run + 1, True, 0
        elif event == "publish":
            published = 10 * run + 2
        has_opened |= event == "actor"
        if has_opened and is_alive:
            runs.add(run)
            held = published or held
            if event == "finish":
                return "finished", held, runs, index
        is_alive &= event not in ("finish", "exception", "kill")
    return "lost", held, runs, len(story) - 1


def has_owner():
    with contextlib.suppress(weightcast.NotFoundError):
        return weightcast.stat(NAME).owner_alive
    return False


def newest_version():
    """A channel that is still being made has an owner, and no figures yet."""
    with contextlib.suppress(weightcast.NotFoundError):
        if channel := weightcast.stat(NAME).channel:
            return channel.version
    return 0


def play(story, actor, home, wait):
    """This process is in the actor's folder. A bystander there keeps the channel between runs."""
    ending, held, runs, last = foresee(story)
    options = {"wait": wait, "timeout": 0.05 if ending == "lost" else PATIENCE}
    with contextlib.ExitStack() as stack:
        run, is_opening = 0, False
        for event in story[: last + 1]:
            if event == "actor":
                actor.begin(options)
                is_opening = True
            elif event == "start":
                run += 1
                learner = stack.enter_context(Child(learner_of, home, run))
                learner.step()
                until(has_owner)
                stack.enter_context(Subscriber(NAME))
            elif event == "publish":
                learner.step(event)
            else:
                learner.kill() if event == "kill" else learner.step(event)
                until(lambda: not has_owner())
            if is_opening and run:
                is_opening = actor.result()
                actor.begin()
        got_ending, got_held, seen = actor.result()
    assert (got_ending, got_held) == (ending, held), story
    assert {value // 10 for value in seen} <= runs, story
    assert not held or held in seen, story


def play_all(home, far):
    with Child(actor_of, far) as actor:
        actor.step()
        for index, story in enumerate(stories()):
            play(story, actor, home, wait=index % 2 == 0)


def test_every_order_of_starts_and_ends(shared_folder):
    play_all(shared_folder, shared_folder)


@pytest.fixture
def relayed(tmp_path, monkeypatch):
    """The learner's folder and the actors', with relays between. This process is in the latter."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(hosts.cluster(2))
        for host in cluster:
            stack.enter_context(Child(relay_of, host, tmp_path / "meeting")).begin()
        monkeypatch.setenv("WEIGHTCAST_DIR", cluster[1].folder)
        yield cluster[0].folder, cluster[1].folder


def test_every_order_behind_a_relay(relayed):
    play_all(*relayed)


def test_behind_a_relay_a_new_run_does_not_start_from_the_last(relayed, monkeypatch):
    home, far = relayed
    monkeypatch.setenv("WEIGHTCAST_DIR", home)
    with Publisher(NAME, weights(1)) as first:
        first.publish()
        lingering = Subscriber(NAME)
    with lingering, Publisher(NAME, weights(2)) as second:
        monkeypatch.setenv("WEIGHTCAST_DIR", far)
        until(lambda: newest_version() == 1)
        with Subscriber(NAME, model := weights(0)) as actor:
            assert actor.version == 0
            second.publish()
            assert (actor.pull(), model["w"][0]) == (2, 2)


def test_behind_a_relay_a_count_that_starts_again_ends_a_wait(relayed):
    with Child(learner_of, relayed[0], 1) as first, Child(learner_of, relayed[0], 2) as second:
        first.step(), first.step("publish"), first.step("publish")
        with Subscriber(NAME, weights(0)) as actor:
            assert actor.wait(3, timeout=PATIENCE) == 4
            first.kill()
            until(lambda: not has_owner())
            second.step()
            until(has_owner)
            second.step("publish")
            assert actor.wait(4, timeout=PATIENCE) in (1, 2)


def test_an_exit_with_the_publisher_open_is_a_loss(name):
    program = f"""
import numpy, weightcast
publisher = weightcast.Publisher({name!r}, {{"w": numpy.ones(3, "f")}})
publisher.publish()
publisher.wait_for_readers(1)
"""
    with (
        subprocess.Popen([sys.executable, "-c", program]) as learner,
        Subscriber(name, weights(0)) as actor,
        pytest.raises(PublisherLostError, match="without finishing"),
    ):
        list(actor.follow(wait=True, timeout=0))
    assert learner.returncode == 0


@pytest.mark.parametrize("last", ["closes", "raises"])
def test_the_last_publisher_to_leave_decides(name, last):
    owner = Publisher(name, weights(1))
    with Subscriber(name, weights(0)) as actor:
        with contextlib.suppress(ZeroDivisionError), Publisher.attach(name) as other:
            owner.publish()
            owner.close()
            assert list(itertools.islice(actor.follow(timeout=0), 3)) == [1, 1, 1]
            other.publish(weights(2))
            if last == "raises":
                raise ZeroDivisionError
        loop = actor.follow(timeout=0)
        assert next(loop) == 2
        with pytest.raises(StopIteration if last == "closes" else PublisherLostError):
            next(loop)


def test_a_first_version_is_awaited_while_its_publisher_lives(name):
    with ThreadPoolExecutor() as threads:
        with Publisher(name, weights(1)), Subscriber(name, weights(0), timeout=0.01) as hasty:
            with pytest.raises(weightcast.TimeoutError):
                hasty.pull()
            patient = Subscriber(name, weights(0))
            pulling = threads.submit(patient.pull)
            with interrupt_soon(), pytest.raises(KeyboardInterrupt):
                next(hasty.follow())
            assert not pulling.done()
        with patient:
            assert isinstance(pulling.exception(PATIENCE), PublisherLostError)
            with pytest.raises(PublisherLostError, match="first version"):
                patient.snapshot()


def test_an_actor_that_opens_after_a_take_over_waits_for_the_new_owner(name):
    with Publisher(name, weights(1)) as first:
        first.publish()
        lingering = Subscriber(name)
    model = weights(0)
    with lingering, Publisher(name, weights(2)) as second, Subscriber(name, model) as actor:
        assert actor.version == 0
        threading.Timer(0.05, second.publish).start()
        assert (actor.pull(), model["w"][0]) == (2, 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("copy", [True, False])
def test_held_is_the_last_pull_and_not_the_last_snapshot(name, copy):
    with Publisher(name, policy(0)) as learner, Subscriber(name, policy(1), copy=copy) as actor:
        assert actor.held == (0, 0, None)
        learner.publish(step=7)
        actor.pull()
        learner.publish(step=8)
        actor.snapshot().close()
        assert (actor.held, actor.version) == (weightcast.Version(number=1, step=7), 2)
        with Child(held_by, actor, method="fork") as child:
            assert child.step() == (1, 7, None)
        assert actor.pull() == 2
        assert actor.held == (2, 8, None)


def held_by(actor):
    assert actor.version == 2
    yield actor.held
