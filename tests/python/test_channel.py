"""Publisher and Subscriber, on the host and on a GPU."""

import contextlib
import gc
import os
import pickle
import sys

import numpy as np
import pytest
import torch

import weightcast
from support import Child
from weightcast import Publisher, Subscriber


def weights(place, a, b=None):
    return {
        "a": place.tensor(np.full((3, 5), a, np.float32)),
        "b": place.tensor(np.array(a if b is None else b, np.int64)),
    }


def values(place, tensors):
    """Each tensor's one value."""
    return [np.unique(place.read(tensor)).item() for tensor in tensors.values()]


def test_weights_a_then_b_then_a(name, place):
    mine = weights(place, 0)
    with Publisher(name, weights(place, 0)) as pub, Subscriber(name, mine) as sub:
        assert (pub.version, sub.version, sub.step) == (0, 0, 0)
        for version, value in enumerate([1, 2, 1], start=1):
            assert pub.publish(weights(place, value), step=-value) == version
            pub.flush()
            assert (pub.version, sub.version, sub.wait()) == (version,) * 3
            assert (sub.pull(), sub.step) == (version, -value)
            assert values(place, mine) == [value, value]


def test_a_pull_copies_only_what_changed_unless_it_is_given_weights(name, place):
    mine = weights(place, 0)
    with Publisher(name, weights(place, 1)) as pub, Subscriber(name, mine) as sub:
        pub.publish()
        pub.flush()
        sub.pull()
        place.fill(mine["a"].data if torch.is_tensor(mine["a"]) else mine["a"], 0)  # off the record
        assert sub.pull() == 1
        pub.publish(weights(place, 9, 2), only=["b"])
        pub.flush()
        assert sub.pull() == 2
        assert values(place, mine) == [0, 2]
        assert sub.pull(mine) == 2
        assert values(place, mine) == [1, 2]


def test_a_replaced_destination_gets_a_full_copy(name, place):
    mine = weights(place, 0)
    with Publisher(name, weights(place, 1)) as pub, Subscriber(name, mine) as sub:
        pub.publish()
        pub.flush()
        sub.pull()
        mine.update(weights(place, 7))
        pub.publish({"b": weights(place, 2)["b"]}, only={"b"})
        pub.flush()
        sub.pull()
        assert values(place, mine) == [1, 2]


def test_prefix_and_subset(name, place):
    both = {f"actor.{key}": value for key, value in weights(place, 1).items()}
    both["critic.a"] = weights(place, 2)["a"]
    with Publisher(name, both) as pub:
        pub.publish()
        mine = weights(place, 0)
        with Subscriber(name, mine, prefix="actor.") as sub:
            sub.pull()
            assert sub.tensors == {"a": ((3, 5), "float32"), "b": ((), "int64")}
            assert values(place, mine) == [1, 1]
        mine = {"critic.a": mine["a"]}
        with pytest.raises(weightcast.MismatchError, match=r"actor\."):
            Subscriber(name, mine)
        with Subscriber(name, mine, subset=True) as sub:
            sub.pull()
            assert values(place, mine) == [2]


def test_snapshot(name, place):
    with Publisher(name, weights(place, 1)) as pub, Subscriber(name) as sub:
        pub.publish(step=5)
        with sub.snapshot() as snapshot:
            for value in range(2, 40):
                pub.publish(weights(place, value))
            assert (snapshot.version, snapshot.step, sub.step) == (1, 5, 5)
            assert values(place, snapshot) == [1, 1]
            view = snapshot["a"]
            assert (view.shape, view.dtype, view.device) == ((3, 5), "float32", place.device)
            assert sub.transport.device == place.device
            assert "c" not in snapshot
        with pytest.raises(weightcast.ClosedError):
            snapshot["a"]


def test_a_view_keeps_its_slot_until_it_is_gone(name, place):
    with Publisher(name, weights(place, 1), slots=2) as pub:
        pub.publish()
        with Subscriber(name) as sub, sub.snapshot() as snapshot:
            view = snapshot["a"]
        del sub, snapshot
        pub.publish(weights(place, 2))
        with pytest.raises(TimeoutError):
            pub.publish(weights(place, 3), timeout=0.02)
        assert (place.read(view) == 1).all()
        del view
        assert pub.publish(weights(place, 3)) == 3


def test_attached_publishers_take_turns(name, place):
    mine = weights(place, 0)
    with Publisher(name, mine) as owner, Publisher.attach(name, weights(place, 5)) as other:
        assert other.tensors == owner.tensors
        assert [other.publish(), owner.publish(), other.publish()] == [1, 2, 3]
        other.flush()
        with Subscriber(name, mine) as sub:
            assert sub.pull() == 3
        assert values(place, mine) == [5, 5]


def test_wait_for_readers(name, place):
    with Publisher(name, weights(place, 1)) as pub, Subscriber(name, weights(place, 0)) as sub:
        pub.publish()
        with pytest.raises(weightcast.TimeoutError):
            pub.wait_for_readers(1, timeout=0.01)
        sub.pull()
        pub.wait_for_readers(1)


def actor(subscriber, place):
    mine = weights(place, 0)
    while True:
        subscriber.wait()
        yield subscriber.pull(mine), values(place, mine)


def test_a_subscriber_can_be_handed_to_another_process(name, place):
    with (
        Publisher(name, weights(place, 0)) as pub,
        Subscriber(name) as sub,
        Child(actor, sub, place) as child,
    ):
        for version in (1, 2):
            child.begin()
            pub.publish(weights(place, version * 10))
            assert child.result() == (version, [version * 10] * 2)


def learner(name, place, value):
    with Publisher(name, weights(place, value)) as pub:
        pub.publish()
        pub.flush()
        yield


def test_a_subscriber_is_told_of_a_killed_learner_and_follows_the_next(name, place):
    mine = weights(place, 0)
    with Child(learner, name, place, 1) as first:
        first.begin()
        sub = Subscriber(name, mine)
        first.result()
        assert (sub.pull(), values(place, mine), sub.publisher_alive) == (1, [1, 1], True)
    with sub:
        with pytest.raises(weightcast.PublisherLostError):
            sub.wait()
        assert (sub.pull(), values(place, mine), sub.publisher_alive) == (1, [1, 1], False)
        with Child(learner, name, place, 2) as second:
            second.step()
            assert (sub.wait(), sub.pull(), values(place, mine)) == (2, 2, [2, 2])


def test_a_second_owner_is_refused(name, place):
    with Publisher(name, weights(place, 1)) as pub:
        with pytest.raises(weightcast.ExistsError, match=name):
            Publisher(name, weights(place, 2))
        assert pub.publish() == 1


def test_a_pickle_has_options_but_neither_weights_nor_ownership(name, place):
    large = {"x.a": place.tensor(np.ones(10_000, np.float32)), "y": weights(place, 0)["b"]}
    with Publisher(name, large) as pub, Subscriber(name, prefix="x.") as sub:
        pickled = pickle.dumps((pub, sub))
        assert len(pickled) < 1000
        pub_copy, sub_copy = pickle.loads(pickled)
        with pub_copy, sub_copy:
            assert list(sub_copy.tensors) == ["a"]
            with pytest.raises(weightcast.InvalidError, match="no weights"):
                pub_copy.publish()
            assert pub_copy.publish(large) == 1
        with pytest.raises(weightcast.ExistsError):
            Publisher(name, large)


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "collected"])
def test_opening_again_and_again_leaves_nothing(name, shared_folder, closes):
    def cycle():
        tensors = {"a": np.ones(100)}
        pub, sub = Publisher(name, tensors), Subscriber(name, tensors)
        pub.publish()
        sub.pull()
        np.from_dlpack(sub.snapshot()["a"])
        if closes:
            pub.close()
            sub.close()

    def usage():
        with open("/proc/self/maps") as maps:
            mappings = sum(shared_folder in line for line in maps)
        return len(os.listdir("/proc/self/fd")), mappings, os.listdir(shared_folder)

    cycle()
    gc.collect()
    before = usage()
    for _ in range(200):
        cycle()
    assert usage() == before


def test_thousands_of_calls_leak_no_object(name):
    bound, passed = {"a": torch.ones(4)}, {"a": np.ones(4, np.float32)}

    def cycles(count):
        for _ in range(count):
            pub.publish()
            pub.publish(passed, only=["a"])
            sub.pull()
            sub.pull(passed)
            np.from_dlpack(sub.snapshot()["a"])
            sub.snapshot()["a"].__dlpack__()
            assert sub.tensors and sub.transport
            with contextlib.suppress(weightcast.Error):
                sub.pull({"a": None})
        gc.collect()
        return sys.getallocatedblocks(), [sys.getrefcount(w["a"]) for w in (bound, passed)]

    with Publisher(name, bound) as pub, Subscriber(name, bound) as sub:
        blocks_before, references_before = cycles(100)
        blocks, references = cycles(5000)
    assert blocks - blocks_before < 1000
    assert references == references_before
