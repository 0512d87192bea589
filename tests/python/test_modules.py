"""Modules as weights: buffers, wrappers, replaced parts, hooks, and copy=False."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import weightcast
from support import Child, assert_same, policy
from weightcast import Publisher, Subscriber

both_ways = pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])


def transfer(name, source, destination, **options):
    with Publisher(name, source) as pub, Subscriber(name, destination, **options) as sub:
        pub.publish()
        sub.pull()


@both_ways
@pytest.mark.parametrize("inference", [False, True])
def test_parameters_and_buffers_arrive(name, copies, inference):
    learner = policy(0)
    with torch.inference_mode(inference):
        actor = policy(1)
    inputs = torch.randn(3, 4)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        for seed in (2, 3):
            learner.load_state_dict(policy(seed).state_dict())
            assert pub.publish() == sub.pull() == sub.pull()
            assert_same(actor, learner)
            with torch.inference_mode():
                assert torch.equal(actor(inputs), learner(inputs))
    assert_same(actor, learner)


def test_a_storage_dtype_leaves_buffers_exact(name):
    learner, actor = policy(0), policy(1)
    learner[1].num_batches_tracked.fill_(383)
    learner.register_buffer("scratch", torch.ones(1), persistent=False)
    with Publisher(name, learner, dtype=torch.bfloat16) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
    for parameter in learner.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_same(actor, learner)


def replace_data(model):
    model[0].weight.data = torch.randn(8, 4)


def replace_parameter(model):
    model[0].weight = nn.Parameter(torch.randn(4, 8).t())


def replace_buffer(model):
    model[1].running_mean = torch.randn(8)


def replace_submodule(model):
    model[3] = nn.Linear(8, 2)


def replace_everything(model):
    model.load_state_dict(policy(5).state_dict(), assign=True)


def convert(model):
    model.half().float()


@pytest.mark.parametrize(
    "change",
    [
        replace_data,
        replace_parameter,
        replace_buffer,
        replace_submodule,
        replace_everything,
        convert,
    ],
)
@both_ways
def test_replaced_parts_are_followed_on_both_sides(name, change, copies):
    learner, actor = policy(0), policy(1)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        pub.publish()
        sub.pull()
        change(learner)
        change(actor)
        learner[0].bias.data += 1
        pub.publish()
        sub.pull()
        assert_same(actor, learner)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda model: model.append(nn.Linear(2, 2)), r"4\.weight"),
        (lambda model: model.pop(3), r"3\.weight"),
        (lambda model: model[1].register_buffer("running_var", model[1].running_var, False), "var"),
    ],
    ids=["added", "removed", "no longer persistent"],
)
def test_a_module_that_changes_shape_is_an_error(name, change, culprit):
    model = policy(0)
    with Publisher(name, model) as pub:
        pub.publish()
        change(model)
        with pytest.raises(weightcast.MismatchError, match=culprit):
            pub.publish()


def test_a_buffer_that_takes_over_from_another_as_not_persistent(name):
    model = nn.Module()
    model.register_buffer("a", torch.ones(1))
    model.register_buffer("b", torch.ones(1), persistent=False)
    with Publisher(name, model) as pub:
        model.register_buffer("a", model.a, persistent=False)
        model.register_buffer("b", model.b)
        with pytest.raises(weightcast.MismatchError, match="b"):
            pub.publish()


@pytest.mark.parametrize(
    "form", [lambda model: model, nn.Module.state_dict], ids=["module", "dict"]
)
def test_weights_that_keep_their_parts_are_not_listed_again(name, form):
    learner, actor = policy(0), policy(1)
    for model in learner, actor:
        model.register_buffer("scratch", torch.ones(1), persistent=False)
    with (
        Publisher(name, form(learner)) as pub,
        Subscriber(name, form(actor)) as sub,
        mock.patch("weightcast._weights.flatten.Flat", side_effect=AssertionError),
    ):
        train(learner)
        pub.publish()
        sub.pull()
    assert_same(actor, learner)


def compiled(module):
    return torch.compile(module, backend="eager")


def deep(model):
    return nn.Sequential(compiled(model[0]), model[1], model[2], nn.DataParallel(model[3]))


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": compiled,
    "parallel": nn.DataParallel,
    "both": lambda model: compiled(nn.DataParallel(compiled(model))),
    "deep": deep,
}


@pytest.mark.parametrize(
    "form", [lambda model: model, lambda m: m.state_dict()], ids=["module", "dict"]
)
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_are_looked_through(name, wrap, form):
    learner = policy(0)
    transfer(name, form(wrap(learner)), actor := policy(1))
    assert_same(actor.cpu(), learner.cpu())
    transfer(name, learner, form(wrap(actor := policy(1))))
    assert_same(actor.cpu(), learner)


def distributed_learner(name, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.ModuleDict({"actor": policy(0)}))
    with Publisher(name, model) as pub:
        pub.publish()
        yield pub.publish(only=[key for key, _ in model.named_parameters()])


def test_a_part_of_a_ddp_learner(name, tmp_path):
    with Child(distributed_learner, name, tmp_path / "store") as learner:
        assert learner.step() == 2
        with Subscriber(name, actor := policy(1), prefix="actor.") as sub:
            sub.pull()
    assert_same(actor, policy(0))


def test_a_submodule_that_is_merely_called_module_keeps_its_name(name):
    def model(seed):
        return nn.ModuleDict({"module": policy(seed)})

    with Publisher(name, model(0)) as pub:
        assert list(pub.tensors) == list(model(0).state_dict())
    transfer(name, model(0).state_dict(), actor := model(2))
    assert_same(actor, model(0))
    source = {"module.w": torch.ones(1), "w": torch.zeros(1), "submodule.w": torch.ones(2)}
    transfer(name, source, arrived := {key: value + 5 for key, value in source.items()})
    assert_same(arrived, source)


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[0] = checkpoint_wrapper(model[0])
    return model


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.script(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [checkpointed, scripted])
@both_ways
def test_a_module_with_a_state_dict_of_its_own_making(name, wrap, copies):
    transfer(name, wrap(policy(0)), actor := policy(1))
    assert_same(actor, policy(0))
    transfer(name, policy(0), actor := wrap(policy(1)), copy=copies)
    assert_same(actor, policy(0))


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra if isinstance(self.extra, dict) else torch.tensor(self.extra)

    def set_extra_state(self, state):
        self.extra = state.item()


@both_ways
def test_extra_state_travels_if_it_is_a_tensor(name, copies):
    with pytest.raises(weightcast.InvalidTypeError, match="'_extra_state' is not a tensor"):
        Publisher(name, WithExtraState({"epoch": 1}))
    learner, actor = WithExtraState(1), WithExtraState(0)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        for learner.extra in 2, 3:
            pub.publish()
            sub.pull()
            assert actor.extra == learner.extra
            assert_same(actor, learner)


def test_a_hook_added_later_counts(name):
    model = nn.Linear(2, 2)
    with Publisher(name, model) as pub, Subscriber(name) as sub:
        model.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=torch.ones(2)))
        pub.publish()
        assert torch.from_dlpack(sub.snapshot()["bias"]).tolist() == [1, 1]


def hooked(hook):
    """A layer that passes the weight to the hook as it loads."""
    layer = nn.Linear(3, 3)
    layer.register_load_state_dict_pre_hook(lambda _, state, *__: hook(state["weight"]))
    return layer


def pull_versions(pub, sub, count=3):
    """After three, a subscriber reuses its listing if it can. Gives the states that it sent."""
    states = [nn.Linear(3, 3).state_dict() for _ in range(count)]
    for state in states:
        assert pub.publish(state) == sub.pull()
    return states


@pytest.mark.parametrize("is_kept", [True, False], ids=["host", "as on a GPU"])
def test_a_module_with_load_code_is_not_listed_for_each_version(name, is_kept, monkeypatch):
    if not is_kept:
        monkeypatch.setattr("weightcast._torch.loader._is_kept", lambda _: False)
    storages = []
    actor = hooked(lambda weight: storages.append(weakref.ref(weight.untyped_storage())))
    with Publisher(name, nn.Linear(3, 3)) as pub, Subscriber(name, actor) as sub:
        pull_versions(pub, sub, 2)
        with mock.patch("weightcast._weights.filling.flatten", side_effect=AssertionError):
            state = pull_versions(pub, sub)[-1]
        assert_same(actor, state)
        assert (sub.pull(), len(storages)) == (5, 5)  # with nothing new, it loads nothing
        assert storages[-1]() is storages[1]()
        assert storages[-1]().nbytes() == actor.weight.nbytes * is_kept
        nn.init.zeros_(actor.bias)
        sub.pull()
        assert_same(actor, state)
    assert storages[-1]() is None


@pytest.mark.parametrize(
    ("keep", "recall"),
    [
        (lambda weight: weight, lambda kept: kept),
        (lambda weight: weight.t(), torch.t),
        (lambda weight: weight.numpy(), torch.from_numpy),
        (lambda weight: weight.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    ],
    ids=["tensor", "view", "array", "storage"],
)
def test_what_load_code_keeps_is_not_overwritten(name, keep, recall):
    kept, is_keeping = [], False
    actor = hooked(lambda weight: kept.append(keep(weight)) if is_keeping else None)
    with Publisher(name, nn.Linear(3, 3)) as pub, Subscriber(name, actor) as sub:
        pull_versions(pub, sub)
        is_keeping = True
        states = pull_versions(pub, sub)
    for got, state in zip(kept, states, strict=True):
        assert torch.equal(recall(got).flatten(), state["weight"].flatten())


class Rough(nn.Linear):
    """Its load code transposes the weight in place, and may do more to the state afterwards."""

    def __init__(self, spoil):
        super().__init__(3, 3)
        self.spoil = spoil

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        assert metadata["version"] == 1
        state["weight"].t_()
        super()._load_from_state_dict(state, prefix, metadata, *arguments)
        self.spoil(state, metadata)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda *_: None,
        lambda state, _: state["bias"].untyped_storage().resize_(0),
        lambda _, metadata: metadata.clear(),
    ],
    ids=["strides", "memory", "metadata"],
)
def test_what_load_code_does_to_one_state_does_not_reach_the_next(name, spoil):
    with Publisher(name, nn.Linear(3, 3)) as pub, Subscriber(name, actor := Rough(spoil)) as sub:
        for _ in range(4):
            (state,) = pull_versions(pub, sub, 1)
            assert torch.equal(actor.weight, state["weight"].t())


@pytest.mark.parametrize("by_load_code", [False, True])
def test_temporary_tensors_follow_the_modules_dtype(name, by_load_code):
    widens = False
    actor = hooked(lambda _: actor.float() if widens else None).half()
    with Publisher(name, nn.Linear(3, 3)) as pub, Subscriber(name, actor) as sub:
        pull_versions(pub, sub)
        if widens := by_load_code:
            pull_versions(pub, sub, 1)
        else:
            actor.float()
        (state,) = pull_versions(pub, sub, 1)
    assert_same(actor, state)


def test_load_code_gets_inference_tensors_only_in_inference_mode(name):
    seen = []
    actor = hooked(lambda weight: seen.append(weight.is_inference()))
    with Publisher(name, nn.Linear(3, 3)) as pub, Subscriber(name, actor) as sub:
        with torch.inference_mode():
            pull_versions(pub, sub)
        pull_versions(pub, sub, 1)
    assert seen == [True, True, True, False]


def test_load_code_leaves_alone_a_tensor_that_was_left_out_and_then_untied(name):
    actor = hooked(lambda _: None)
    actor.register_buffer("twin", actor.bias.detach())
    with (
        Publisher(name, nn.Linear(3, 3)) as pub,
        Subscriber(name, actor, rename=lambda key: None if key == "twin" else key) as sub,
    ):
        pull_versions(pub, sub)
        actor.twin.data = torch.ones(3)
        pull_versions(pub, sub, 1)
    assert actor.twin.tolist() == [1, 1, 1]


def test_a_sparse_tensor_below_load_code_is_refused_by_name(name):
    actor = hooked(lambda _: None)
    actor.register_buffer("mask", torch.ones(2).to_sparse())
    with pytest.raises(weightcast.InvalidError, match=r"'mask'.*sparse"):
        Subscriber(name, actor)


def test_a_module_that_holds_its_publisher_is_collected(name):
    model = policy(0)
    model.publisher = Publisher(name, model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    Publisher(name, policy(0)).close()


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


def train(model):
    model(torch.randn(3, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def test_zero_copy_pins_only_the_slot_that_it_shows(name):
    actor = policy(1)
    with Publisher(name, policy(0), slots=2) as pub, Subscriber(name, actor, copy=False) as sub:
        for _ in range(5):
            pub.publish(timeout=0)
            sub.pull()
            assert_same(actor, policy(0))
        actor.train()(torch.randn(3, 4))  # writes to its buffers
        pub.publish(timeout=0)
        with pytest.raises(TimeoutError):
            pub.publish(timeout=0)
        sub.close()
        pub.publish(timeout=0)
    train(actor)


def test_zero_copy_gives_storage_back_before_a_copying_pull(name):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        in_slot = addresses(actor)
        with Subscriber(name) as other, pytest.raises(weightcast.InvalidError, match="read-only"):
            other.pull(actor.state_dict())
        assert sub.pull(actor.state_dict()) == sub.pull(actor) == 1
        assert_same(actor, policy(0))
        train(actor)
        assert sub.pull() == 1
        assert addresses(actor) == in_slot


def test_zero_copy_parameters_outlive_a_subscriber_that_was_never_closed(name):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub:
        pub.publish()
        Subscriber(name, actor, copy=False).pull()
        for _ in range(40):
            pub.publish(policy(2))
    assert_same(actor, policy(0))


def test_zero_copy_needs_a_module_with_the_slots_dtypes(name):
    def mixed():
        model = policy(1)
        model[3].half()
        return model

    with Publisher(name, policy(0)) as pub:
        pub.publish()
        with pytest.raises(TypeError, match="snapshot"):
            Subscriber(name, policy(1).state_dict(), copy=False)
        with Subscriber(name, actor := mixed(), copy=False) as sub:
            with pytest.raises(weightcast.MismatchError, match=r"'3\.weight' must be float32"):
                sub.pull()
            assert_same(actor, mixed())


@both_ways
def test_tied_parameters(name, copies):
    def model(tied):
        layers = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        if tied:
            layers[1].weight = layers[0].weight
        return layers

    transfer(name, learner := model(True), actor := model(False), copy=copies)
    assert_same(actor, learner)
    untied, actor = model(False), model(True)
    before = copy.deepcopy(actor)
    with pytest.raises(weightcast.MismatchError, match=r'"0\.weight" and "1\.weight" are tied'):
        transfer(name, untied, actor, copy=copies)
    assert_same(actor, before)
    untied.load_state_dict(learner.state_dict())
    transfer(name, untied, actor, copy=copies)
    assert actor[0].weight is actor[1].weight
    assert_same(actor, learner)
    for stored in "0.weight", "1.weight":
        transfer(name, {stored: learner[0].weight}, actor := model(True), copy=copies)
        assert_same(actor, learner)
        with pytest.raises(weightcast.MismatchError, match="nothing is stored under"):
            transfer(name, {stored: learner[0].weight}, model(False), copy=copies)


def test_zero_copy_is_undone_even_after_an_interrupted_pull(name, monkeypatch):
    actor = policy(1)
    actor.empty = nn.Parameter(torch.ones(0))
    with Publisher(name, actor.state_dict(), slots=2) as pub:
        with Subscriber(name, actor, copy=False) as sub:
            pub.publish()
            steps = [mock.DEFAULT, mock.DEFAULT, KeyboardInterrupt]
            interrupted = mock.Mock(wraps=torch.from_dlpack, side_effect=steps)
            monkeypatch.setattr(torch, "from_dlpack", interrupted)
            with pytest.raises(KeyboardInterrupt):
                sub.pull()
        monkeypatch.undo()
        gc.collect()
        train(actor)
        assert [pub.publish(timeout=0) for _ in range(3)] == [2, 3, 4]
