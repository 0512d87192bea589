"""Wrong arguments, use after close, Ctrl-C, threads and forks: an exception, never a crash."""

import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightcast
from support import PATIENCE, Child, assert_same, interrupt_soon, policy
from weightcast import Publisher, Subscriber


def weights(value=0):
    return {"a": np.full(1000, value, np.float32), "b": np.full(1000, value, np.float32)}


@pytest.fixture
def pub(name):
    with Publisher(name, weights(1), slots=2) as publisher:
        yield publisher


@pytest.fixture
def sub(pub):
    with Subscriber(pub.name, weights(), timeout=None) as subscriber:
        yield subscriber


WRONG = {
    "Publisher(5, w)": "name must be a str",
    "Publisher('', w)": "name",
    "Publisher('../x', w)": "name",
    "Publisher('a\\0b', w)": "NUL",
    "Publisher('\\ud800', w)": "surrogate",
    "Publisher('x' * 1000, w)": "160",
    "Publisher('x', None)": "Module or a mapping",
    "Publisher('x', w['a'])": "Module or a mapping",
    "Publisher('x', {1.5: w['a']})": "name must be a str",
    "Publisher('x', w, memory='tpu')": "'tpu'",
    "Publisher('x', w, memory='cuda:99')": "(?i)cuda|gpu",
    "Publisher('x', w, dtype='float33')": "float33",
    "Publisher('x', w, dtype='int8')": "int8|float",
    "Publisher('x', w, slots=0)": "slots",
    "Publisher('x', w, slots=-1)": "slots",
    "Publisher('x', w, slots=2**32 + 2)": "slots",
    "Publisher('x', w, slots=2.5)": "slots",
    "Publisher.attach('x', timeout=0)": "x",
    "Subscriber('x', timeout=0.01)": "x",
    "Subscriber(pub.name, timeout=-1)": "timeout",
    "Subscriber(pub.name, timeout=float('nan'))": "timeout",
    "Subscriber(pub.name, timeout='1')": "timeout",
    "Subscriber(pub.name, prefix=None)": "must be a str",
    "Subscriber(pub.name, device=1)": "device",
    "Subscriber(pub.name).pull()": "no weights",
    "Subscriber(pub.name, timeout=0).pull(w)": "version|publish",
    "pub.publish({1.5: w['a']})": "name must be a str",
    "pub.publish(only='a')": "list of tensor names",
    "pub.publish(only=5)": "list of tensor names",
    "pub.publish(only=[5])": "name must be a str",
    "pub.publish(only=[['a']])": "name must be a str",
    "pub.publish(only=['absent'])": "absent",
    "pub.publish(step=2**63)": "int64",
    "pub.publish(step=1.5)": "integer",
    "pub.wait_for_readers(-1)": "at least 0",
    "sub.wait(-1)": "at least 0",
    "sub.wait(timeout=0)": "version|publish",
    "sub.pull(w['a'])": "Module or a mapping",
    "weightcast.set_threads(-1)": "at least 0",
}


@pytest.mark.parametrize(("call", "message"), WRONG.items(), ids=list(WRONG))
def test_a_wrong_call_says_why_and_harms_nothing(pub, sub, call, message):
    with pytest.raises(weightcast.Error, match=message) as caught:
        eval(call, globals(), {"pub": pub, "sub": sub, "w": weights()})
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type
    assert pub.publish() == sub.pull() == 1


@pytest.mark.parametrize(
    "use",
    """pub.publish() pub.publish(w) pub.flush() pub.wait_for_readers(0) pub.version pub.tensors
    pub.__enter__() pickle.dumps(pub) sub.pull() sub.pull(w) sub.wait() sub.snapshot() sub.version
    sub.step sub.tensors sub.transport sub.publisher_alive pickle.dumps(sub)""".split(),  # noqa: SIM905
)
def test_use_after_close(pub, sub, use):
    pub.publish()
    sub.pull()
    for end in (pub, sub, pub, sub):
        end.close()
    with pytest.raises(weightcast.ClosedError, match=f"{pub.name}' is closed"):
        eval(use, globals(), {"pub": pub, "sub": sub, "w": weights()})


def publish_with_no_free_slot(pub, sub):
    pub.publish()
    with sub.snapshot():
        pub.publish()
        pub.publish(timeout=None)


WAITS = {
    "wait": lambda pub, sub: sub.wait(),
    "pull": lambda pub, sub: sub.pull(),
    "snapshot": lambda pub, sub: sub.snapshot(),
    "publish": publish_with_no_free_slot,
    "wait_for_readers": lambda pub, sub: pub.wait_for_readers(9, timeout=None),
}
OPENS = {
    "subscribe": lambda pub, sub: Subscriber("absent", timeout=None),
    "attach": lambda pub, sub: Publisher.attach("absent", timeout=None),
}


@pytest.mark.parametrize("wait", (WAITS | OPENS).values(), ids=WAITS | OPENS)
def test_ctrl_c_ends_a_wait(pub, sub, wait):
    with pytest.raises(KeyboardInterrupt), interrupt_soon():
        wait(pub, sub)
    assert pub.publish() == sub.pull()


@pytest.mark.parametrize("kind", WAITS)
@pytest.mark.parametrize("closer", ["thread", "signal handler"])
def test_a_close_ends_a_wait(pub, sub, kind, closer):
    end = pub if kind in ("publish", "wait_for_readers") else sub
    if closer == "thread":
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(WAITS[kind], pub, sub)
            time.sleep(0.05)
            end.close()
            assert isinstance(waiting.exception(PATIENCE), weightcast.ClosedError)
    else:
        with pytest.raises(weightcast.ClosedError), interrupt_soon(lambda *_: end.close()):
            WAITS[kind](pub, sub)
    if end is pub:
        Publisher(pub.name, weights(), slots=2).close()


def test_a_signal_handler_may_use_other_objects(pub, sub):
    with interrupt_soon(lambda *_: pub.publish()):
        assert sub.wait() == 1


def test_a_signal_handler_that_reenters_gets_an_error_and_no_deadlock(sub):
    def handler(*_):
        sub.wait(timeout=0)

    with pytest.raises(weightcast.InvalidError, match="signal handler"), interrupt_soon(handler):
        sub.wait()


def test_other_threads_get_turns_during_a_wait(pub, sub):
    with ThreadPoolExecutor() as pool:
        waits = pool.submit(sub.wait, 0), pool.submit(pub.wait_for_readers, 1, None)
        time.sleep(0.05)
        assert sub.version == 0
        assert pub.publish() == sub.pull() == 1
        assert [wait.result(PATIENCE) for wait in waits] == [1, None]


def test_threads_may_share_both_ends(pub, sub):
    start = threading.Barrier(4)

    def work(value):
        start.wait()
        mine, versions = weights(), []
        for _ in range(50):
            versions.append(pub.publish(weights(value)))
            sub.pull(mine)
            sub.pull()
            assert len({*mine["a"], *mine["b"]}) == 1
        return versions

    with ThreadPoolExecutor(4) as pool:
        versions = [version for part in pool.map(work, range(4)) for version in part]
    assert sorted(versions) == list(range(1, 201))


def forked_user(pub, sub, actor):
    yield sub.pull()
    assert_same(actor, policy(0))
    yield pub.publish(policy(2)), sub.pull()
    assert_same(actor, policy(2))
    pub.close()
    sub.close()
    assert_same(actor, policy(2))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("copy", [True, False])
def test_a_forked_child_attaches_anew(name, copy):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=copy) as sub:
        pub.publish()
        sub.pull()
        with Child(forked_user, pub, sub, actor, method="fork") as child:
            assert child.step() == 1
            pub.wait_for_readers(2)
            assert child.step() == (2, 2)
            child.finish()
        assert_same(actor, policy(0))
        assert (sub.publisher_alive, pub.publish(), sub.pull()) == (True, 3, 3)


def idle(closes):
    yield
    for end in closes:
        end.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_do_not_decide_whether_the_learner_lives(pub, sub):
    with Child(idle, [pub, sub], method="fork") as worker:
        worker.step()
        worker.finish()
    assert sub.publisher_alive
    with Child(idle, [], method="fork") as worker:
        worker.step()
        pub.close()
        assert not sub.publisher_alive


def test_a_program_may_end_with_everything_open(name):
    program = f"""
import threading, time, numpy as np, weightcast
pub = weightcast.Publisher({name!r}, {{"w": np.ones(4)}})
pub.publish()
sub = weightcast.Subscriber({name!r})
view = np.from_dlpack(sub.snapshot()["w"])
threading.Thread(target=sub.wait, daemon=True).start()
time.sleep(0.05)
"""
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program], capture_output=True, check=True
    )
    assert not done.stderr
