"""Meta travels with its version, `held` is that of the last pull, and roles are counted apart."""

import os

import numpy as np
import pytest
import torch

import weightcast
from support import Child, policy


def test_meta_comes_with_its_version_alone(name):
    sent = {"é\0": [1, 2.5, None, True], "n": np.int64(3), "x": torch.tensor(0.5), "t": (1,)}
    expected = {"é\0": [1, 2.5, None, True], "n": 3, "x": 0.5, "t": [1]}
    with (
        weightcast.Publisher(name, policy(0)) as pub,
        weightcast.Subscriber(name, policy(1)) as sub,
    ):
        pub.publish(meta=sent, step=4, keep=True)
        sub.pull()
        assert sub.held == (1, 4, expected)
        stats = weightcast.stat(name).channel
        assert (stats.meta, stats.kept) == (expected, [1])
        pub.publish()
        assert (sub.snapshot().meta, sub.snapshot(version=1).meta) == (None, expected)
        assert sub.held.meta == expected
        sub.pull()
        assert sub.held == (2, 0, None)


def held_in_child(subscriber):
    yield subscriber.held, subscriber.pull(), subscriber.held


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("way", ["direct", "load code", "no copy"])
def test_held_is_that_of_the_last_pull_into_any_weights(name, way):
    actor = policy(1)
    if way == "load code":
        actor.register_load_state_dict_post_hook(lambda *_: None)
    with (
        weightcast.Publisher(name, policy(0)) as pub,
        weightcast.Subscriber(name, actor, copy=way != "no copy") as sub,
    ):
        pub.publish(meta="old", step=1, keep=True)
        pub.publish(meta="new", step=2)
        old, new = (1, 1, "old"), (2, 2, "new")
        for _ in range(2):
            assert (sub.pull(), sub.held, sub.step) == (2, new, 2)
            assert (sub.pull(policy(2), version=1), sub.held, sub.step) == (1, old, 1)
        with Child(held_in_child, sub, method="fork") as child:
            assert child.step() == (old, 2, new)


def circular():
    meta = {"a": []}
    meta["a"].append(meta)
    return meta


@pytest.mark.parametrize(
    ("meta", "error", "message"),
    [
        ({"a": [0, float("nan")]}, weightcast.InvalidError, "meta['a'][1] is nan"),
        ({"a": np.float32("inf")}, weightcast.InvalidError, "meta['a'] is inf"),
        ({"a": {1: 2}}, weightcast.InvalidTypeError, "meta['a'] has the key 1"),
        ({"a": torch.ones(2)}, weightcast.InvalidTypeError, "meta['a'] is of type Tensor"),
        ({"a": {2}}, weightcast.InvalidTypeError, "meta['a'] is of type set"),
        ({"a": "\ud800"}, weightcast.InvalidError, "meta['a'] has a lone surrogate"),
        (circular(), weightcast.InvalidError, "meta['a'][0] holds itself"),
        ({"a": 1, "b": {"c": "x" * 65536}}, weightcast.LimitError, "meta['b']['c'] is too large"),
    ],
)
def test_wrong_meta_names_its_path_and_publishes_nothing(name, meta, error, message):
    with weightcast.Publisher(name, {"w": torch.ones(1)}) as publisher:
        with pytest.raises(error) as raised:
            publisher.publish(meta=meta)
        assert message in str(raised.value)
        assert publisher.publish(meta="x" * 65534) == 1


def test_the_learner_waits_for_one_role(name):
    with (
        weightcast.Publisher(name, policy(0)) as publisher,
        weightcast.Subscriber(name, policy(1), role="evaluator") as evaluator,
        weightcast.Subscriber(name, policy(1)) as actor,
    ):
        publisher.publish()
        evaluator.pull()
        publisher.wait_for_readers(1, 0, role="evaluator")
        with pytest.raises(weightcast.TimeoutError, match="0 of 1"):
            publisher.wait_for_readers(1, 0)
        actor.pull()
        publisher.wait_for_readers(1, 0)
        readers = weightcast.stat(name).channel.readers
        assert {(r.pid, r.role) for r in readers} == {
            (os.getpid(), "actor"),
            (os.getpid(), "evaluator"),
        }
