"""Trees of modules and tensors travel whole, into weights in place or into new tensors."""

import collections
import os
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import weightcast
from support import assert_same, policy

Moments = collections.namedtuple("Moments", "mean count")


def agent(seed, device="cpu"):
    return {
        "nets": [policy(seed).to(device), (policy(seed + 1).to(device), None)],
        "stats": Moments(np.full(3, seed / 3), torch.tensor(seed)),
        7: collections.OrderedDict(scale=torch.full((2,), seed / 7).to(device)),
    }


def flat(tree):
    first, (second, _) = tree["nets"]
    return {
        **first.state_dict(prefix="nets.0."),
        **second.state_dict(prefix="nets.1.0."),
        "stats.mean": torch.from_numpy(tree["stats"].mean),
        "stats.count": tree["stats"].count,
        "7.scale": tree[7]["scale"],
    }


def pins(name):
    return sum(reader.pins for reader in weightcast.stat(name).channel.readers)


def test_a_tree_arrives_under_dotted_names(name, place):
    learner, actor = agent(1, place.device), agent(5, place.device)
    with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
        assert list(pub.tensors) == list(flat(learner))
        for change in (
            lambda: None,
            lambda: learner["nets"].__setitem__(0, policy(8).to(place.device)),
            lambda: actor["nets"].__setitem__(1, (policy(9).to(place.device), None)),
            lambda: learner[7].update(scale=torch.ones(2).to(place.device)),
        ):
            change()
            pub.publish()
            pub.flush()
            sub.pull()
            assert_same(flat(actor), flat(learner))


def test_read_gives_a_new_tree_and_holds_no_slot(name, place):
    like = agent(5, place.device)
    with weightcast.Publisher(name, agent(1)) as pub, weightcast.Subscriber(name) as sub:
        pub.publish(keep=True, meta=1)
        pub.publish(agent(2))
        new, old = sub.read(like), sub.read(like, version=1)
        assert (sub.held, pins(name)) == ((1, 0, 1), 0)
    for tree, seed in (like, 5), (new, 2), (old, 1):
        assert_same(flat(tree), flat(agent(seed)))
        assert [t.device for t in flat(tree).values()] == [t.device for t in flat(like).values()]
    assert (type(new["stats"]), type(new[7])) == (Moments, collections.OrderedDict)
    assert new["nets"][1][1] is None


def test_read_keeps_empty_containers_and_the_order_of_keys(name):
    def tree(x):
        return {"z": {}, "y": [None, x, (), {"b": x + 1, "a": [[], x + 2]}], 0: x + 3, "n": None}

    with weightcast.Publisher(name, tree(np.ones(1))) as pub, weightcast.Subscriber(name) as sub:
        pub.publish()
        assert repr(sub.read(tree(np.zeros(1)))) == repr(tree(np.ones(1)))


def test_read_casts_unties_and_keeps_what_is_left_out(name):
    one = torch.zeros(2, dtype=torch.float64)
    like = {"a": one, "b": one, "c": weightcast.TensorInfo((), "float32"), "own": "text"}
    sent = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "c": np.float32(3)}
    with (
        weightcast.Publisher(name, sent) as pub,
        weightcast.Subscriber(name, rename=lambda key: None if key == "own" else key) as sub,
    ):
        pub.publish()
        got = sub.read(like)
        assert (got["a"].tolist(), got["b"].tolist(), got["c"]) == ([1, 1], [2, 2], 3)
        assert (got["a"].dtype, got["own"]) == (torch.float64, "text")
        assert type(sub.read(sent)["c"]) is np.float32
        with pytest.raises(weightcast.InvalidError, match=r"'c' .*read-?only"):
            sub.pull(sent)


@pytest.mark.parametrize("wrap", [lambda tree: tree, lambda tree: lambda: tree])
def test_nested_modules_keep_hooks_ties_buffers_and_repairs(name, wrap):
    def nets(seed):
        tree = {"a": policy(seed), "b": policy(seed + 1)}
        tree["b"][0].weight = tree["a"][0].weight
        return tree

    learner, actor, loads = nets(1), nets(5), []
    actor["b"].register_load_state_dict_post_hook(lambda *_: loads.append(1))
    with (
        weightcast.Publisher(name, wrap(learner), dtype="float64") as pub,
        weightcast.Subscriber(name, wrap(actor)) as sub,
    ):
        assert pub.tensors["b.1.running_var"].dtype == "float32"
        pub.publish()
        with sub.snapshot() as snapshot:
            a, b = (np.asarray(snapshot[f"{key}.0.weight"]) for key in "ab")
            assert np.shares_memory(a, b)
        assert (sub.pull(), sub.pull(), len(loads)) == (1, 1, 1)
        nn.init.zeros_(actor["a"][3].weight)
        sub.pull()
        for key in "ab":
            assert_same(actor[key], learner[key])


def test_a_tree_of_modules_can_do_without_a_copy(name):
    learner, actor = [policy(1), policy(2)], [policy(3), policy(4)]
    with weightcast.Publisher(name, learner) as pub:
        with weightcast.Subscriber(name, actor, copy=False) as sub:
            pub.publish()
            sub.pull()
            assert pins(name) == 1
        assert_same(actor[1], learner[1])


def test_a_function_follows_arrays_that_are_rebound_on_both_ends(name):
    start = np.zeros(2)
    theirs = types.SimpleNamespace(mean=start, var=start)
    ours = types.SimpleNamespace(mean=np.ones(2), var=np.ones(2))
    calls = []

    def state():
        calls.append(1)
        return {"mean": theirs.mean, "var": theirs.var}

    with (
        weightcast.Publisher(name, state) as pub,
        weightcast.Subscriber(name, lambda: dict(vars(ours))) as sub,
    ):
        theirs.mean, theirs.var = start + 2, start + 3
        pub.publish()
        assert len(calls) == 2
        for _ in range(2):
            ours.mean = np.ones(2)
            sub.pull()
            assert (ours.mean.tolist(), ours.var.tolist()) == ([2, 2], [3, 3])


@pytest.mark.heavy  # an optimizer imports torch._dynamo, which takes seconds
def test_an_optimizers_tensors_travel(name):
    def trained(seed):
        model = policy(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(seed):
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    learner, actor = trained(3), trained(1)
    with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
    states = (list(end["optimizer"].state.values()) for end in (actor, learner))
    assert len(actor["optimizer"].state) == 6
    for got, expected in zip(*states, strict=True):
        assert_same(got, expected)


def circular():
    tree = {"a": {"b": [torch.ones(1)]}}
    tree["a"]["b"].append(tree["a"])
    return tree


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": {"b": [torch.ones(1)]}, "a.b": [torch.ones(1)]}, "have the name 'a.b.0'"),
        ({"a": nn.Linear(1, 1), "a.bias": torch.ones(1)}, "have the name 'a.bias'"),
        ({"a": {"b": [0.1]}}, "'a.b.0' is not a tensor but a value of type float"),
        ({"a": {(1, 2): torch.ones(1)}}, r"not \(1, 2\) in 'a'"),
        (circular(), "hold themselves: 'a.b.1'"),
    ],
)
def test_a_wrong_tree_names_its_path_and_publishes_nothing(name, tree, message):
    with pytest.raises(weightcast.InvalidError, match=message):
        weightcast.Publisher(name, tree)
    with weightcast.Publisher(name, {"a.b.0": torch.ones(1)}) as pub:
        with pytest.raises(weightcast.InvalidError, match=message):
            pub.publish(tree)
        assert pub.publish() == 1
        with (
            weightcast.Subscriber(name) as sub,
            pytest.raises(weightcast.InvalidError, match=message),
        ):
            sub.read(tree)


@pytest.mark.heavy
def test_a_tensordict_travels(name):
    import tensordict

    def make(seed):
        return tensordict.TensorDict.from_module(policy(seed)).lock_()

    learner, actor = make(1), make(2)
    with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        read = sub.read(make(3))
        with pytest.raises(weightcast.InvalidError, match="'x' is a lazy stack"):
            sub.pull({"x": tensordict.lazy_stack([make(1), make(2)])})
    for tree in actor, read:
        assert_same(dict(tree.flatten_keys().items()), policy(1))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "change",
    [
        lambda tree: tree.set(("a", "x"), torch.rand(2)),
        lambda tree: tree.set("a", {"x": torch.rand(2), "y": torch.rand(2)}),
        lambda tree: tree["a"].rename_key_("x", "z").rename_key_("y", "x").rename_key_("z", "y"),
        lambda tree: tree["a"].select("x", inplace=True).set("y", torch.rand(2)),
        lambda tree: tree.apply_(torch.neg).consolidate(inplace=True),
    ],
    ids=["tensor", "branch", "names", "select", "consolidate"],
)
def test_a_locked_tensordict_is_walked_again_only_once_it_has_changed(name, change):
    from tensordict import TensorDict

    learner, actor = (TensorDict(a={k: torch.rand(2) for k in "xy"}).lock_() for _ in range(2))
    with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
        with mock.patch("weightcast._weights.binding.Leaves", side_effect=AssertionError):
            assert pub.publish() == sub.pull()
        for tree in learner, actor:
            change(tree.unlock_())
            tree.lock_()
            assert pub.publish() == sub.pull()
            assert (actor == learner).all()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["pytrees", "nnx"])
def test_jax_trees_travel(kind):
    """In a process of its own, since JAX's devices are set as it starts."""
    script = os.path.join(os.path.dirname(__file__), "jax_trees.py")
    subprocess.run([sys.executable, script, kind], check=True)
