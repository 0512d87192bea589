"""`rename` on both ends, and `dtype` patterns."""

import pickle

import pytest
import torch
from torch import nn

import weightcast
from support import assert_same, policy


def stored(publisher):
    return {name: info.dtype for name, info in publisher.tensors.items()}


def without_adapters(name):
    return None if "lora" in name else name.removeprefix("base.")


def adapted(seed):
    return nn.ModuleDict({"base": policy(seed), "lora": nn.Linear(2, 2)})


def test_a_publisher_stores_the_names_that_rename_gives(name):
    learner, actor = adapted(1), policy(2)
    with (
        weightcast.Publisher(name, learner, rename=without_adapters) as publisher,
        weightcast.Subscriber(name, actor) as subscriber,
    ):
        for weights in (None, adapted(3), adapted(4).state_dict()):
            publisher.publish(weights)
            subscriber.pull()
            state = learner if weights is None else weights
            state = state if isinstance(state, dict) else state.state_dict()
            assert_same(actor, {k[5:]: v for k, v in state.items() if k.startswith("base.")})


def test_a_stream_and_its_description_are_renamed_and_stored_by_pattern(name):
    state, actor = adapted(1).state_dict(), policy(2)
    infos = {k: weightcast.TensorInfo(tuple(v.shape), v.dtype) for k, v in state.items()}
    with (
        weightcast.Publisher(name, infos, rename=without_adapters, dtype={"3.*": "bf16"}) as pub,
        weightcast.Subscriber(name, actor) as subscriber,
    ):
        pub.publish(iter(state.items()), meta=[1])
        subscriber.pull()
        expected = policy(1)
        expected[3].bfloat16().float()
        assert_same(actor, expected)
        assert subscriber.held.meta == [1]


def test_only_takes_the_weights_own_names(name):
    learner, actor = adapted(1), policy(2)
    table = {key: without_adapters(key) for key in learner.state_dict()}
    with (
        weightcast.Publisher(name, learner, rename=table.get) as publisher,
        weightcast.Subscriber(name, actor) as subscriber,
    ):
        publisher.publish()
        before = learner.base[3].bias.detach().clone()
        nn.init.ones_(learner.base[0].bias)
        nn.init.ones_(learner.base[3].bias)
        publisher.publish(only=["_orig_mod.base.0.bias", "lora.bias"])
        subscriber.pull()
        assert actor[0].bias.eq(1).all() and torch.equal(actor[3].bias, before)
        with pytest.raises(weightcast.MismatchError, match=r"'3\.bias'"):
            publisher.publish(only=["base.0.bias", "3.bias"])
        with pytest.raises(weightcast.InvalidError, match="rename leaves out"):
            publisher.publish(only=["lora.bias"])
        assert publisher.version == 2


@pytest.mark.parametrize("way", ["direct", "load code", "no copy", "passed"])
def test_a_subscriber_leaves_alone_what_rename_leaves_out(name, way):
    learner, actor = policy(1), adapted(2)
    adapter = {key: value.clone() for key, value in actor.lora.state_dict().items()}
    if way == "load code":
        actor.register_load_state_dict_pre_hook(lambda *_: None)
    own, passed = (None, actor) if way == "passed" else (actor, None)
    with (
        weightcast.Publisher(name, learner) as publisher,
        weightcast.Subscriber(name, own, rename=without_adapters, copy=way != "no copy") as sub,
    ):
        publisher.publish()
        sub.pull(passed)
        assert_same(actor.base, learner)
        assert_same(actor.lora, adapter)


def test_rename_travels_with_a_pickled_end(name):
    learner, actor = adapted(1), adapted(2)
    with (
        weightcast.Publisher(name, adapted(3), rename=without_adapters) as owner,
        weightcast.Subscriber(name, rename=without_adapters) as first,
        pickle.loads(pickle.dumps(owner)) as publisher,
        pickle.loads(pickle.dumps(first)) as subscriber,
    ):
        publisher.publish(learner)
        subscriber.pull(actor)
        assert_same(actor.base, learner.base)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda key: key[2:], r"'weight' for both '0\.weight' and '1\.weight'"),
        (len, r"rename\('0\.weight'\) gave 8"),
        ({"a": "b"}, "must be a function"),
        (lambda _: None, "no tensors"),
    ],
)
def test_a_wrong_rename_makes_no_channel(name, rename, message):
    with pytest.raises(weightcast.InvalidError, match=message):
        weightcast.Publisher(name, policy(1), rename=rename)
    assert name not in weightcast.ls()


def test_the_first_pattern_that_matches_a_channels_name_decides(name, place):
    learner = adapted(1).to(place.device)
    dtype = {"0.b*": None, "[01].*": torch.bfloat16, "*.weight": "fp16"}
    with (
        weightcast.Publisher(name, learner, dtype=dtype, rename=without_adapters) as publisher,
        weightcast.Subscriber(name) as subscriber,
    ):
        assert stored(publisher) == {
            "0.weight": "bfloat16",
            "0.bias": "float32",
            "1.weight": "bfloat16",
            "1.bias": "bfloat16",
            "1.running_mean": "float32",
            "1.running_var": "float32",
            "1.num_batches_tracked": "int64",
            "3.weight": "float16",
            "3.bias": "float32",
        }
        publisher.publish()
        publisher.flush()
        actor = policy(2)
        subscriber.pull(actor)
        rounded = {
            key: value.cpu().to(getattr(torch, stored(publisher)[key])).to(value.dtype)
            for key, value in learner.base.state_dict().items()
        }
        assert_same(actor, rounded)


def test_tied_tensors_of_different_types_are_stored_apart(name):
    tied = torch.tensor([383.0])
    got = {"embed": torch.zeros(1), "head": torch.zeros(1)}
    with (
        weightcast.Publisher(name, {"embed": tied, "head": tied}, dtype={"embed": "bf16"}) as pub,
        weightcast.Subscriber(name, got) as subscriber,
    ):
        pub.publish()
        subscriber.pull()
        assert (got["embed"].item(), got["head"].item()) == (384, 383)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ({"*": "bf16", "router": None}, 'pattern "router" matches no tensor'),
        ({"0.*": torch.int8}, r'pattern "0\.\*": floats can be stored only'),
        ({"*": "bf17"}, "'bf17' is not a dtype"),
        ({0: "bf16"}, "pattern must be a str"),
    ],
)
def test_a_wrong_pattern_makes_no_channel(name, dtype, message):
    with pytest.raises(weightcast.InvalidError, match=message):
        weightcast.Publisher(name, policy(1), dtype=dtype)
    assert name not in weightcast.ls()
