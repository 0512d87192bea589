"""After a pull, a model computes what a fresh one would after `load_state_dict`."""

import multiprocessing
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightcast
from layers import Cached, Doubled, Hooked, quantised
from support import Child, assert_same, policy
from weightcast import Publisher, Subscriber

both_ways = pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)


def transfer(name, source, destination, **options):
    with Publisher(name, source) as pub, Subscriber(name, destination, **options) as sub:
        pub.publish()
        sub.pull()


@both_ways
def test_a_loop_inside_autocast_sees_each_version(name, copies):
    actor = policy(0)
    with (
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16),
        Publisher(name, policy(0)) as pub,
        Subscriber(name, actor, copy=copies) as sub,
    ):
        for learner in policy(1), policy(2):
            pub.publish(learner)
            sub.pull()
            assert torch.equal(actor(INPUTS), learner(INPUTS))


def fill_from_a_pool(name, layer):
    with weightcast.Pool(name, {"weight": layer.weight}) as pool, pool.acquire() as buffers:
        torch.from_dlpack(buffers["weight"]).fill_(1)
        buffers.upload({"weight": layer.weight})


def fill_from_a_running_state(name, layer):
    with weightcast.RunningState(name, {"weight": torch.ones(1, 4)}) as state:
        state.value(layer)


@pytest.mark.parametrize("fill", [fill_from_a_pool, fill_from_a_running_state])
def test_autocast_sees_what_other_objects_write(name, fill):
    layer = nn.Linear(4, 1, bias=False)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(4))
        fill(name, layer)
        assert layer(torch.ones(4)) == 4


class Reloading(nn.Sequential):
    def load_state_dict(self, state):
        result = super().load_state_dict(state)
        self[0].rebuild()
        return result


def with_own_load_state_dict():
    layer = Hooked()
    layer._load_state_dict_post_hooks.clear()
    return Reloading(layer)


@both_ways
@pytest.mark.parametrize("make", [Hooked, Cached, Doubled, with_own_load_state_dict])
def test_a_modules_own_load_code_runs(name, make, copies):
    def model():
        return nn.Sequential(nn.Linear(4, 4), make()) if isinstance(make, type) else make()

    learner, actor = model(), model()
    first = next(iter(learner.state_dict()))
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        learner.load_state_dict(model().state_dict())
        for only in None, [first], [first]:
            next(learner.parameters()).data += 1
            learner.load_state_dict(learner.state_dict())
            pub.publish(only=only)
            sub.pull()
            assert torch.equal(actor(INPUTS), learner(INPUTS))
        sub.pull(other := model())
        assert torch.equal(other(INPUTS), learner(INPUTS))


def test_load_code_runs_for_a_running_state_too(name):
    source, target = Cached(), Cached()
    with weightcast.RunningState(name, source) as state:
        state.value(target)
    assert torch.equal(target(INPUTS), source(INPUTS))


def test_load_code_runs_once_for_each_version_and_sees_no_refused_one(name):
    actor, seen = policy(1), []
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        actor.register_load_state_dict_post_hook(
            lambda module, _: seen.append(module[0].bias[0].item())
        )
        pub.publish(learner := policy(2), only=["0.bias"])
        assert sub.pull() == sub.pull() == 2
        actor[3] = nn.Linear(8, 3)
        with pytest.raises(weightcast.MismatchError, match=r"3\.weight"):
            sub.pull()
    assert seen == [learner[0].bias[0].item()]


def test_a_pull_whose_load_hook_raised_is_made_again(name):
    actor, errors = Hooked(), [ZeroDivisionError]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    actor.register_load_state_dict_pre_hook(fail_once)
    with Publisher(name, learner := Hooked()) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        with pytest.raises(ZeroDivisionError):
            sub.pull()
        sub.pull()
    assert torch.equal(actor(INPUTS), learner(INPUTS))


def to_empty(model):
    model.to_empty(device="cpu")
    for tensor in model.state_dict().values():
        tensor.data.fill_(7)  # as the allocator may


def transpose_in_place(model):
    model[0].weight.data = model[0].weight.data.view(4, 8).t()


DISTURBANCES = {
    "load": lambda model: model.load_state_dict(policy(9).state_dict()),
    "write": lambda model: model[3].bias.detach().zero_(),
    "assign": lambda model: model.load_state_dict(policy(9).state_dict(), assign=True),
    "train": lambda model: model.train()(INPUTS),
    "to_empty": to_empty,
    "half": lambda model: model.half().float(),
    "transpose": transpose_in_place,
    "submodule": lambda model: model.__setitem__(3, nn.Linear(8, 2)),
}
WRITE_PARAMETERS = ("load", "write")  # which copy=False does not allow


@pytest.mark.parametrize("partial", [False, True], ids=["nothing new", "partial"])
@pytest.mark.parametrize(
    ("kind", "copies"),
    [(k, c) for k in DISTURBANCES for c in (True, False) if c or k not in WRITE_PARAMETERS],
)
def test_a_pull_undoes_what_pytorch_records(name, kind, copies, partial):
    actor = policy(1)
    with Publisher(name, learner := policy(0)) as pub, Subscriber(name, actor, copy=copies) as sub:
        for _ in range(3):  # by which time the counters are foretold and no longer read
            pub.publish()
            sub.pull()
        DISTURBANCES[kind](actor)
        if partial:
            pub.publish(only=["1.bias"])
        assert sub.pull() == 3 + partial
        assert_same(actor, learner)


def test_new_storage_at_the_old_address_is_noticed(name):
    """What `half().float()` comes to when the allocator hands the freed memory out again."""
    memory = np.zeros(4, np.float32)
    weights = {"w": torch.from_numpy(memory)}
    with Publisher(name, {"w": torch.full((4,), 0.1)}) as pub, Subscriber(name, weights) as sub:
        pub.publish()
        sub.pull()
        weights["w"].data = weights["w"].half()
        memory[:] = weights["w"].numpy()
        weights["w"].data = torch.from_numpy(memory)
        sub.pull()
    assert torch.equal(weights["w"], torch.full((4,), 0.1))


def test_a_subscriber_does_not_keep_replaced_memory_alive(name):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        storage = weakref.ref(actor[0].weight.untyped_storage())
        actor.half()
        assert storage() is None


@pytest.mark.parametrize("wrap", [lambda model: model, checkpoint_wrapper], ids=["bare", "wrapped"])
def test_a_model_that_nobody_touched_gets_only_what_changed(name, wrap):
    def model(seed):
        layers = policy(seed)
        layers.twin = layers[0].weight
        return layers

    actor = model(1)
    with Publisher(name, model(0)) as pub, Subscriber(name, wrap(actor)) as sub:
        pub.publish()
        sub.pull()
        actor[3].bias.data.fill_(7)  # off the record, so it stays for as long as no copy comes
        for _ in range(4):
            actor(INPUTS)
            pub.publish(only=["0.weight"])
            assert sub.pull() == sub.pull()
        assert actor[3].bias.tolist() == [7, 7]


def cloning(model):
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({key: value.clone() for key, value in state.items()})
    )
    return model


@both_ways
def test_a_computed_tensor_that_nothing_would_load_is_refused(name, copies):
    actor = cloning(policy(1))
    with pytest.raises(weightcast.InvalidError, match=r"'0\.weight' is made by state_dict"):
        transfer(name, policy(0), actor, copy=copies)
    assert_same(actor, policy(1))


def test_dtype_and_ema_reach_what_a_hook_computes_but_not_buffers(name):
    learner = cloning(policy(0))
    with Publisher(name, learner, dtype=torch.bfloat16) as pub:
        assert pub.tensors["0.weight"].dtype == "bfloat16"
        assert pub.tensors["1.running_mean"].dtype == "float32"
    with (
        Publisher(name, learner, ema_decay=0.5) as pub,
        Subscriber(name, actor := policy(1)) as sub,
    ):
        for value in 0, 4:
            learner[0].bias.data.fill_(value)
            learner[1].running_mean.fill_(value)
            pub.publish()
        sub.pull()
    assert (actor[0].bias[0], actor[1].running_mean[0]) == (2, 4)


def read_inherited(model, view):
    yield
    yield model(INPUTS).tolist(), view.tolist()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_keeps_the_version_that_it_inherited(name):
    actor, first = policy(1), policy(0)
    with Publisher(name, first, slots=2) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        view = torch.from_dlpack(sub.snapshot()["0.bias"])
        with Child(read_inherited, actor, view, method="fork") as child:
            child.step()
            del view
            for seed in 2, 3, 4:
                pub.publish(policy(seed), timeout=0)
                sub.pull()
            assert child.step() == (first(INPUTS).tolist(), first[0].bias.tolist())


class Features(torch.utils.data.IterableDataset):
    def __init__(self, model):
        self.model = model

    def __iter__(self):
        while True:
            yield torch.cat(
                [parameter.detach().view(-1) for parameter in self.model.parameters()]
            ).tolist()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_data_loader_workers_read_whole_versions(name):
    def filled(value):
        return {key: torch.full_like(tensor, value) for key, tensor in actor.state_dict().items()}

    actor = nn.Linear(4, 4)
    with Publisher(name, filled(1), slots=2) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        context = multiprocessing.get_context("fork")
        loader = torch.utils.data.DataLoader(
            Features(actor), None, num_workers=1, multiprocessing_context=context
        )
        for version, values in zip(range(2, 12), loader, strict=False):
            assert set(values) == {1}
            pub.publish(filled(version), timeout=0)
            sub.pull()


def test_an_empty_only_is_an_error(name):
    model = policy(0)
    names = (key for key, _ in model.named_parameters())
    with Publisher(name, model) as pub:
        pub.publish(only=names)
        with pytest.raises(weightcast.InvalidError, match="used-up generator"):
            pub.publish(only=names)
        assert pub.version == 1


@pytest.mark.parametrize(
    "wrap", [cloning, checkpoint_wrapper, lambda m: nn.DataParallel(cloning(m))]
)
def test_a_real_submodule_called_module_keeps_its_name_under_hooks(name, wrap):
    model = nn.ModuleDict({"module": policy(0)})
    keys = list(model.state_dict())
    with Publisher(name, wrap(model)) as pub:
        assert list(pub.tensors) == keys


def test_named_parameters_are_looked_through_a_checkpoint_wrapper(name):
    learner, actor = (
        nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2))),
        nn.Sequential(nn.Linear(2, 2)),
    )
    named = dict(learner.named_parameters())
    assert "0._checkpoint_wrapped_module.bias" in named
    for weights in learner, named:
        with Publisher(name, weights) as pub, Subscriber(name, actor) as sub:
            pub.publish()
            learner[0].bias.data += 1
            pub.publish(only=["0._checkpoint_wrapped_module.bias"])
            sub.pull()
            assert_same(actor, learner)
    transfer(name, other := nn.Sequential(nn.Linear(2, 2)), named)
    assert_same(learner, other)


def fsdp1_learner(name, store):
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    inner = FullyShardedDataParallel(policy(0), device_id=torch.device("cpu"), use_orig_params=True)
    model = nn.ModuleDict({"actor": inner})
    keys = [key for key, _ in model.named_parameters()]
    with Publisher(name, model, dtype="float64") as pub:
        pub.publish()
        yield keys[0], pub.publish(only=keys), pub.tensors


def test_an_fsdp1_learner(name, tmp_path):
    with Child(fsdp1_learner, name, tmp_path / "store") as learner:
        key, version, tensors = learner.step()
        assert (key, version) == ("actor._fsdp_wrapped_module.0.weight", 2)
        assert tensors["actor.0.weight"].dtype == "float64"
        assert tensors["actor.1.running_var"].dtype == "float32"
        with Subscriber(name, actor := policy(1), prefix="actor.") as sub:
            sub.pull()
    assert_same(actor, policy(0))


class WithoutExtraState(nn.Linear):
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        assert state is None


@both_ways
@pytest.mark.parametrize(
    "form", [lambda model: model, nn.Module.state_dict], ids=["module", "dict"]
)
def test_extra_state_that_is_none_is_skipped(name, form, copies):
    learner, actor = WithoutExtraState(4, 2), WithoutExtraState(4, 2)
    transfer(name, form(learner), actor, copy=copies)
    assert torch.equal(actor(INPUTS), learner(INPUTS))


@both_ways
@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), Cached], ids=["plain", "load code"])
def test_the_inner_tensors_of_a_subclass_travel(name, make, copies):
    learner, actor = quantised(make()), quantised(make())
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        assert list(pub.tensors) == ["weight.codes", "weight.scale", "bias"]
        pub.publish()
        sub.pull()
        assert torch.equal(actor(INPUTS), learner(INPUTS))

        learner.weight.scale = learner.weight.scale * 2
        learner.load_state_dict(learner.state_dict())
        pub.publish(only=["weight"])
        sub.pull()
        assert torch.equal(actor(INPUTS), learner(INPUTS))

        actor.weight.copy_(quantised(make()).weight)  # which only the wrapper's counter records
        sub.pull()
        assert torch.equal(actor.weight.codes, learner.weight.codes)
        actor.weight.codes = torch.zeros_like(actor.weight.codes)
        sub.pull()
        assert torch.equal(actor.weight.codes, learner.weight.codes)


def test_a_storage_dtype_leaves_the_inner_tensors_of_a_subclass_exact(name):
    with Publisher(name, quantised(nn.Linear(4, 4)).state_dict(), dtype="float16") as pub:
        assert [info.dtype for info in pub.tensors.values()] == ["int8", "float32", "float16"]


def test_a_subclass_does_not_fit_a_plain_tensor(name):
    with pytest.raises(weightcast.MismatchError, match="weight"):
        transfer(name, quantised(nn.Linear(4, 4)), nn.Linear(4, 4))


@both_ways
def test_tied_buffers_need_equal_values(name, copies):
    actor = nn.Module()
    actor.register_buffer("a", torch.zeros(2))
    actor.register_buffer("b", actor.a.detach())
    with pytest.raises(weightcast.MismatchError, match="tied"):
        transfer(name, {"a": torch.ones(2), "b": torch.arange(2.0)}, actor, copy=copies)
    assert not actor.a.any()
    transfer(name, {"a": torch.ones(2), "b": torch.ones(2)}, actor, copy=copies)
    assert actor.b.all()


def test_a_pool_and_a_running_state_check_tied_destinations_too(name):
    values, tied = {"a": torch.ones(2), "b": torch.arange(2.0)}, dict.fromkeys("ab", torch.zeros(2))
    refused = pytest.raises(weightcast.MismatchError, match="tied")
    with weightcast.RunningState(name, values) as state, refused:
        state.value(tied)
    with weightcast.Pool(name, values) as pool, pool.acquire() as buffers, refused:
        for key, value in values.items():
            torch.from_dlpack(buffers[key]).copy_(value)
        buffers.upload(tied)
    assert not tied["a"].any()


@pytest.mark.parametrize("memory", ["host", "cuda"])
def test_tied_names_on_a_gpu_are_compared_before_the_host_is_written(name, gpu, memory):
    size = (1 << 20) + 3  # more than is read back at once
    a, b = np.ones(size, np.float32), np.ones(size, np.float32)
    b[-1] = 2
    source = {"host": torch.ones(1), "a": torch.from_numpy(a), "b": torch.from_numpy(b)}
    weights = {"host": torch.zeros(1), **dict.fromkeys("ab", gpu.tensor(a * 0))}
    with Publisher(name, source, memory=memory) as pub, Subscriber(name, weights) as sub:
        pub.publish()
        with pytest.raises(weightcast.MismatchError, match="tied"):
            sub.pull()
        assert not weights["host"].any() and not gpu.read(weights["a"]).any()
        b[-1] = 1
        pub.publish(only=["b"])
        sub.pull()
        assert weights["host"].all() and gpu.read(weights["a"]).all()


def test_a_local_write_on_a_gpu_is_undone_and_load_hooks_run_there(name, gpu):
    learner, actor, seen = nn.Linear(4, 4), nn.Linear(4, 4).to(gpu.device), []
    actor.register_load_state_dict_pre_hook(lambda _, state, *__: seen.append(state["bias"].cpu()))
    with Publisher(name, learner) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        gpu.fill(actor.bias, 0)
        assert sub.pull() == sub.pull()
        assert gpu.read(actor.bias).tolist() == learner.bias.tolist()
    assert [bias.tolist() for bias in seen] == [learner.bias.tolist()] * 2


@pytest.mark.heavy
def test_a_hugging_face_file_of_a_tied_model_fills_it(name, tmp_path):
    import safetensors.torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
    learner, actor = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    learner.save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert "lm_head.weight" not in stored
    transfer(name, stored, actor)
    assert_same(actor, learner)
