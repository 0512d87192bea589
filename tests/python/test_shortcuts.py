"""Calls that repeat skip work that an earlier one has done. They must miss no change by that."""

import operator
import os
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import weightcast
from weightcast import _native

HAS_WATCHERS = sys.version_info >= (3, 12) and sys.version_info[:3] != (3, 13, 0)

CHANGES = {
    "set": lambda held: held.__setitem__("a", 2),
    "add": lambda held: held.__setitem__("b", 2),
    "delete": lambda held: held.__delitem__("a"),
    "pop": lambda held: held.pop("a"),
    "popitem": lambda held: held.popitem(),
    "clear": lambda held: held.clear(),
    "update": lambda held: held.update(a=2),
    "merge": lambda held: operator.ior(held, {"a": 2}),
    "setdefault": lambda held: held.setdefault("b", 2),
}


def settled_guard(*tape):
    guard = _native.Guard()
    guard.watch(tape, (), len(tape))
    assert not guard.is_replaced() and not guard.is_replaced()
    return guard


@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize("change", CHANGES)
def test_the_guard_sees_every_change_to_a_dict_that_it_has_stopped_reading(kind, change):
    held = kind(a=1)
    guards = [settled_guard(None, None, held, "a", 1, held) for _ in range(2)]
    CHANGES[change](held)
    assert all(guard.is_replaced() for guard in guards)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "_buffers", {}),
        lambda module: delattr(module, "_buffers"),
        lambda module: vars(module).update({"".join(["_buf", "fers"]): {}}),
        lambda module: vars(module).clear(),
        lambda module: module._buffers.update({"first": None}),
        lambda module: module._non_persistent_buffers_set.add("first"),
    ],
)
def test_the_guard_sees_a_module_get_other_containers(change):
    module = nn.Module()
    owner, names = vars(module), module._non_persistent_buffers_set
    buffers = owner, "_buffers", module._buffers, module._buffers
    guard = settled_guard(*buffers, owner, "_non_persistent_buffers_set", names, names)
    change(module)
    assert guard.is_replaced()


def test_a_hook_is_seen_though_a_pull_with_nothing_new_has_passed_over_the_hooks(name):
    learner, actor, loads = nn.Linear(2, 2), nn.Linear(2, 2), []
    with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
        assert pub.publish() == sub.pull()
        actor.register_load_state_dict_post_hook(lambda *_: loads.append(None))
        sub.pull()
        assert pub.publish() == sub.pull()
        assert len(loads) == 1


def test_a_buffer_that_stops_being_saved_is_seen_though_no_dict_has_changed(name):
    learner = nn.BatchNorm1d(2)
    with weightcast.Publisher(name, learner) as pub:
        pub.publish()
        learner.register_buffer("running_mean", learner.running_mean, persistent=False)
        with pytest.raises(weightcast.MismatchError, match='"running_mean" is missing'):
            pub.publish()


@pytest.mark.skipif(not HAS_WATCHERS, reason="this Python has no dict watchers")
def test_the_guard_reads_dicts_only_after_a_change_that_may_matter():
    lookups = []

    class InTheWay:
        def __hash__(self):
            return hash("parts")

        def __eq__(self, other):
            lookups.append(other)
            return False

    owner = {InTheWay(): None, "parts": (parts := {})}
    guard = settled_guard(owner, "parts", parts, parts)
    owner["training"] = False
    lookups.clear()
    assert not guard.is_replaced() and not lookups
    parts["a"] = 1
    del parts["a"]
    assert not guard.is_replaced() and lookups


@pytest.mark.skipif(not HAS_WATCHERS, reason="this Python has no dict watchers")
def test_the_guard_reads_the_dicts_if_other_libraries_have_taken_every_watcher():
    program = """if True:
        import contextlib, ctypes
        from weightcast import _native
        callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        with contextlib.suppress(RuntimeError):
            while True:
                ctypes.pythonapi.PyDict_AddWatcher(callback)
        held, guard = {}, _native.Guard()
        guard.watch((None, None, held, held), (), 4)
        assert not guard.is_replaced() and not guard.is_replaced()
        held["a"] = 1
        assert guard.is_replaced()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


class Counted:
    """A tensor that counts how often it is asked where it lies."""

    def __init__(self, value):
        self.array, self.exports = np.full(3, value, np.float32), 0

    def __dlpack__(self, **options):
        self.exports += 1
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def newest(name):
    with weightcast.Subscriber(name) as sub, sub.snapshot() as snapshot:
        return {key: np.from_dlpack(view)[0].item() for key, view in snapshot.items()}


def test_only_looks_at_the_tensors_that_it_names(name):
    weights = {key: Counted(1) for key in "abc"}
    with weightcast.Publisher(name, weights) as pub:
        pub.publish(only=["a"])  # a first version has every tensor
        for tensor in weights.values():
            tensor.array[:], tensor.exports = 2, 0
        pub.publish(only=["b"])
        assert [tensor.exports for tensor in weights.values()] == [0, 1, 0]
        pub.publish(only=["a"])
        assert [tensor.exports for tensor in weights.values()] == [1, 1, 0]
        weights["b"] = Counted(3)
        pub.publish(only=["b"])
        weights["c"].array = np.full(3, 4, np.float32)
        pub.publish(only=["c"])
        assert newest(name) == {"a": 2, "b": 3, "c": 4}
        with pytest.raises(weightcast.MismatchError, match='"d", which is no tensor'):
            pub.publish(only=["d"])


@pytest.mark.parametrize("earlier", [0, 1])
def test_only_refuses_a_tie_that_has_come_apart(name, earlier):
    weights = {"a": torch.zeros(3), "c": torch.zeros(3)}
    weights["b"] = weights["a"].data
    with weightcast.Publisher(name, weights) as pub:
        pub.publish()
        for _ in range(earlier):
            pub.publish(only=["c"])
        weights["b"].data = torch.ones(3)
        for key in "abab":
            with pytest.raises(weightcast.MismatchError, match="tied at creation"):
                pub.publish(only=[key])


def test_only_brings_every_tensor_if_a_new_owner_needs_them(name):
    weights = {key: np.zeros(3, np.float32) for key in "ab"}
    with weightcast.Publisher(name, weights) as first:
        first.publish()
        with weightcast.Publisher.attach(name, weights) as pub:
            pub.publish(only=["a"])
            first.close()
            weights["b"][:] = 5
            with weightcast.Publisher(name, weights):
                pub.publish(only=["a"])
                assert newest(name) == {"a": 0, "b": 5}


def test_only_brings_every_tensor_if_a_failed_publish_has_spoilt_the_only_slot(name):
    weights = {key: np.zeros(3, np.float32) for key in "ab"}
    with weightcast.Publisher(name, weights, slots=1) as pub:
        pub.publish(only=["a"])
        with pytest.raises(weightcast.MismatchError, match="missing"):
            pub.publish(iter([("b", np.ones(3, np.float32))]))
        weights["b"][:] = 5
        pub.publish(only=["a"])
        assert newest(name) == {"a": 0, "b": 5}


def test_an_attached_only_refuses_tensors_that_a_new_owner_has_tied(name):
    weights = {"a": np.zeros(3, np.float32), "b": np.ones(3, np.float32)}
    with weightcast.Publisher(name, weights) as first:
        first.publish()
        with weightcast.Publisher.attach(name, weights) as pub:
            pub.publish(only=["a"])
            first.close()
            with weightcast.Publisher(name, dict.fromkeys("ab", weights["b"])) as second:
                second.publish()
                with pytest.raises(weightcast.MismatchError, match="tied at creation"):
                    pub.publish(only=["a"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_of_the_owner_looks_at_every_tensor_as_an_attached_publisher_does(name):
    weights = {key: Counted(1) for key in "ab"}
    with weightcast.Publisher(name, weights) as pub:
        pub.publish(only=["a"])
        weights["b"].exports = 0
        if (child := os.fork()) == 0:
            try:
                pub.publish(only=["a"])
            finally:
                os._exit(weights["b"].exports)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_one_of_two_tied_names_leaves_no_trace_for_the_next_publish(name):
    with weightcast.Publisher(name, dict.fromkeys("ab", np.zeros(3, np.float32))) as pub:
        pub.publish()
        values = [np.full(3, i, np.float32) for i in range(4)]
        for i, key in enumerate("bbab"):
            pub.publish({key: values[i]}, only=[key])
            assert newest(name) == {"a": i, "b": i}


def test_the_fast_methods_check_the_number_and_types_of_their_arguments(name):
    with weightcast.Publisher(name, {"a": np.zeros(3)}) as pub, weightcast.Subscriber(name) as sub:
        for method in pub._handle.publish, sub._handle.pull, sub._handle.wait:
            with pytest.raises(TypeError, match="arguments, not 1"):
                method(None)
        with pytest.raises(TypeError, match=r"expected a .*Guard"):
            sub._handle.pull(None, None, None)
        with pytest.raises(TypeError, match=r"expected a .*Tensors"):
            pub._handle.publish({}, None, 0, False, None, None, None)


@pytest.mark.parametrize("rename", [None, lambda key: None if key == "c" else key])
def test_later_pairs_of_a_stream_are_named_and_flattened_as_the_first_is(name, rename):
    keys = ["a", "b", "d.0", "e.0", "f"] + ["c"] * (rename is None)
    weights = {key: torch.zeros(3) for key in keys}
    one, two = torch.ones(3), torch.full((3,), 2.0)
    pairs = [("a", one), ("_orig_mod.b", two), ("c", one), ("d", [one]), ("e", [two])]
    with weightcast.Publisher(name, weights, rename=rename) as pub:
        pub.publish(iter([*pairs, ("f", np.ones(3, np.float32))]))
        assert newest(name) == dict.fromkeys(keys, 1) | {"b": 2, "e.0": 2}
        with pytest.raises(weightcast.MismatchError, match='"g"'):
            pub.publish(iter([("a", one), ("g", one)]))
