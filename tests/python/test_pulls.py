"""Pulls and reads that have to survive restarts, interruptions and unusual models."""

import contextlib
import copy
import functools
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import weightcast
from layers import quantised
from support import assert_same, policy
from weightcast import Publisher, Subscriber

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*quantize"
)

both_ways = pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)


def transfer(name, source, destination, **options):
    with Publisher(name, source) as pub, Subscriber(name, destination, **options) as sub:
        pub.publish()
        sub.pull()


def read(name, source, like):
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        return sub.read(like)


def arrays(a, b, size=4):
    return {"a": np.full(size, a, np.float32), "b": np.full(size, b, np.float32)}


def values(weights):
    return [float(np.asarray(weights[name])[-1]) for name in "ab"]


def test_a_snapshot_has_the_right_names_after_a_successor_with_another_order(name):
    with Publisher(name, arrays(1, 2)) as pub:
        pub.publish()
        sub = Subscriber(name)
        first = sub.snapshot()
    with sub, Publisher(name, dict(reversed(arrays(3, 4).items()))) as pub:
        pub.publish()
        second = sub.snapshot()
        assert (values(first), values(second)) == ([1, 2], [3, 4])
        assert (list(first), list(second)) == (["a", "b"], ["b", "a"])
        assert "c" not in second and 0 not in second and "a\0" not in second


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_parameters_without_a_copy_follow_a_successor_with_another_order(name, place, dtype):
    def weights(a, b):
        return {"a": np.full(4, a, np.float32), "b": np.full(4, b, dtype)}

    actor = nn.ParameterDict({key: place.tensor(array) for key, array in weights(0, 0).items()})
    with Publisher(name, weights(1, 2), memory=place.device):
        sub = Subscriber(name, actor, copy=False)
    with sub, Publisher(name, dict(reversed(weights(3, 4).items())), memory=place.device) as pub:
        pub.publish()
        pub.flush()
        sub.pull()
        assert values({key: place.read(actor[key]) for key in actor}) == [3, 4]
        sub.close()


def test_a_signal_during_a_pull_by_number_leaves_a_true_state(name):
    size = 1 << 22
    mine, before = arrays(0, 0, size), signal.signal(signal.SIGALRM, signal.default_int_handler)
    with Publisher(name, mine) as pub, Subscriber(name, mine) as sub:
        pub.publish(arrays(1, 1, size), keep=True)
        pub.publish(arrays(2, 2, size))
        for _ in range(5):
            assert (sub.pull(), values(mine)) == (2, [2, 2])
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.0005)  # well within the copy
                sub.pull(version=1)
                while True:
                    pass
            assert sub.held.number == 0 or values(mine) == [sub.held.number] * 2
        assert (sub.pull(), values(mine)) == (2, [2, 2])
    signal.signal(signal.SIGALRM, before)


def run_with_handler(call, count, handler):
    """Runs the handler inside the call, at the `count`th place where a signal's handler could run.

    Returns whether the call had that many places.
    """

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("weightcast"):
            count -= 1
            if count == 0:
                handler()

    sys.setprofile(profile)
    try:
        with contextlib.suppress(weightcast.ClosedError):
            call()
    finally:
        sys.setprofile(None)
    return count <= 0


def constant(value):
    return {"weight": torch.full((1, 1), float(value))}


@pytest.mark.parametrize("earlier_pulls", [0, 1])
def test_a_signal_handler_that_closes_leaves_private_weights(name, earlier_pulls):
    with Publisher(name, constant(0)) as pub:
        for count in itertools.count(1):
            sub = Subscriber(name, actor := nn.Linear(1, 1, bias=False), copy=False)
            for _ in range(earlier_pulls):
                assert pub.publish() == sub.pull()
            pub.publish()
            if not run_with_handler(sub.pull, count, sub.close):
                break
            assert not weightcast._native.is_pinned(actor.weight.data_ptr())
        sub.close()
    assert count > 10


@pytest.mark.parametrize("weights", [None, constant(0)], ids=["own", "others"])
@pytest.mark.parametrize("strategy", ["copy", "map", "load"])
def test_a_signal_handler_that_pulls_leaves_a_true_state(name, strategy, weights):
    actor = nn.Linear(1, 1, bias=False)
    if strategy == "load":
        actor.register_load_state_dict_pre_hook(lambda *_: None)

    def handler():
        pub.publish(constant(pub.version + 1))
        with contextlib.suppress(weightcast.InvalidError):
            sub.pull(weights)

    with Publisher(name, actor) as pub, Subscriber(name, actor, copy=strategy != "map") as sub:
        for count in itertools.count(1):
            pub.publish(constant(pub.version + 1))
            if not run_with_handler(sub.pull, count, handler):
                break
            assert sub.pull() == actor.weight.item() == pub.version
    assert count > 3


def inference_tensors(a, b):
    with torch.inference_mode():
        return {key: torch.tensor(array) for key, array in arrays(a, b).items()}


@pytest.mark.parametrize("make", [arrays, inference_tensors])
@pytest.mark.parametrize("keys", ["ab", "b"], ids=["all", "one"])
def test_own_weights_without_counters_may_be_passed_to_a_pull(name, make, keys):
    mine = make(0, 0)
    with Publisher(name, mine) as pub, Subscriber(name, mine, subset=True) as sub:
        pub.publish(arrays(1, 1), keep=True)
        pub.publish(arrays(2, 2))
        sub.pull()
        sub.pull({key: mine[key] for key in keys}, version=1)
        assert (sub.pull(), values(mine)) == (2, [2, 2])


def test_a_refused_pull_leaves_the_held_version(name):
    with Publisher(name, arrays(1, 1)) as pub, Subscriber(name, mine := arrays(0, 0)) as sub:
        pub.publish(step=5, meta="five")
        sub.pull()
        mine["a"][:] = 7  # which nothing records, so it stays unless a pull copies again
        with pytest.raises(weightcast.MismatchError):
            sub.pull(arrays(0, 0, size=5))
        with pytest.raises(weightcast.NotFoundError):
            sub.pull(version=9)
        assert (sub.held, sub.pull(), values(mine)) == ((1, 5, "five"), 1, [7, 1])


def fused(parameters):
    return torch.optim.AdamW(parameters, lr=0.5, fused=True)


class ThroughData(torch.optim.Optimizer):
    """As optimizers from before `no_grad` are written, and as those with custom kernels act."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(1)


@pytest.mark.parametrize("make", [fused, ThroughData])
@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["module", "dict"])
def test_a_step_that_raises_no_counter_is_undone(name, make, form):
    learner, actor = nn.Linear(4, 4), nn.Linear(4, 4)
    with Publisher(name, learner) as pub, Subscriber(name, form(actor)) as sub:
        pub.publish()
        for _ in range(3):
            sub.pull()
            assert_same(actor, learner)
            actor(INPUTS).sum().backward()
            make(actor.parameters()).step()


def test_a_step_of_other_weights_causes_no_copy(name):
    learner, actor = nn.Linear(4, 4), nn.Linear(4, 4)
    with Publisher(name, learner) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        loss = actor(INPUTS.clone().requires_grad_()).sum()
        ThroughData(learner.parameters()).step()
        sub.pull()
        loss.backward()  # which a write to the actor would make raise


@pytest.mark.heavy
def test_a_compiled_fused_step_is_undone(name):
    learner, actor = nn.Linear(4, 4), nn.Linear(4, 4)
    step = torch.compile(fused(actor.parameters()).step, backend="aot_eager")
    with Publisher(name, learner) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        for _ in range(3):
            sub.pull()
            assert_same(actor, learner)
            actor(INPUTS).sum().backward()
            step()


@pytest.mark.parametrize(
    "make", [nn.Identity, dict, lambda: torch.jit.freeze(torch.jit.script(nn.Linear(4, 2).eval()))]
)
def test_weights_without_a_tensor_are_refused(name, make):
    with Publisher(name, nn.Linear(4, 2)) as pub, Subscriber(name, subset=True) as sub:
        pub.publish()
        for call in sub.pull, lambda weights: Subscriber(name, weights, subset=True):
            with pytest.raises(weightcast.InvalidError, match="no tensor to fill"):
                call(make())
        with pytest.raises(weightcast.TimeoutError):
            pub.wait_for_readers(1, timeout=0)


def test_a_function_is_refused_while_it_gives_temporaries(name):
    mine = {"w": torch.zeros(3)}

    def weights():
        return {"w": mine["w"].float().detach()}

    with Publisher(name, {"w": torch.ones(3)}) as pub, Subscriber(name, weights) as sub:
        pub.publish()
        sub.pull()
        assert mine["w"].all()
        mine["w"] = torch.zeros(3, dtype=torch.float64)
        for call in (
            sub.pull,
            sub.pull,
            lambda: sub.pull(weights),
            lambda: Subscriber(name, weights),
        ):
            with pytest.raises(weightcast.InvalidError, match="'w' is a new copy each time"):
                call()
        mine["w"] = torch.zeros(3)
        sub.pull()
        assert mine["w"].all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_actor_is_guarded_like_any_other(name):
    actor = torch.jit.script(policy(1))
    with Publisher(name, learner := policy(0)) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        sub.pull()
        loss = actor(INPUTS).sum()
        sub.pull()
        loss.backward()  # so the second pull wrote nothing
        getattr(actor, "0").bias = nn.Parameter(torch.zeros(8))
        sub.pull()
        assert_same(actor, learner)


@pytest.mark.heavy
@pytest.mark.parametrize("is_abstract", [False, True])
def test_read_keeps_a_weak_type(name, is_abstract):
    import jax
    import jax.numpy as jnp

    source = {"w": jnp.ones(3), "temperature": jnp.asarray(0.3), "counts": jnp.full((2, 2), 7)}
    got = read(name, source, jax.eval_shape(lambda: source) if is_abstract else source)
    for key, array in source.items():
        assert jax.typeof(got[key]) == jax.typeof(array) and np.array_equal(got[key], array)


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")


def close_over_a_parameter(module):
    weight, bias = module.weight, module.bias
    module.forward = lambda inputs: nn.functional.linear(inputs, weight, bias)


def close_over_it_in_a_hook(module):
    module.register_forward_hook(lambda _, __, outputs: outputs + module.bias)


def use_it_as_a_global(module):
    module.register_forward_hook(eval("lambda _, __, y: y + model.bias", {"model": module}))


@pytest.mark.parametrize(
    "change", [compile_forward, close_over_a_parameter, close_over_it_in_a_hook, use_it_as_a_global]
)
def test_read_refuses_a_module_whose_copy_would_use_the_original(name, change):
    learner, like = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4))
    change(like[0])
    for form in lambda module: module, lambda module: {"policy": module}:
        with pytest.raises(weightcast.InvalidError, match=r"'0\..*forward.*' holds a function"):
            read(name, form(learner), form(like))


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


def with_a_bound_hook(module):
    module.register_forward_pre_hook(lambda own, inputs: inputs[0] + own.bias)
    module.forward = module.forward
    return module


def with_the_repr_of_torchao(module):
    module.extra_repr = MethodType(functools.partial(lambda f, _: f(), module.extra_repr), module)
    return module


def with_a_global_named_like_an_attribute(module):
    """As in a script whose `model` has a `self.model`."""
    hook = eval("lambda own, _, outputs: outputs + own.bias", {"bias": module})
    module.register_forward_hook(hook)
    return module


@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda module: prune.random_unstructured(module, "weight", 0.5),
        lambda module: torch.compile(module, backend="eager"),
        compiled_in_place,
        with_a_bound_hook,
        with_the_repr_of_torchao,
        with_a_global_named_like_an_attribute,
    ],
)
def test_read_gives_a_module_that_computes_the_version(name, change):
    learner, like = (change(nn.Linear(4, 4)).eval() for _ in range(2))
    before = like(INPUTS)
    assert torch.equal(read(name, learner, like)(INPUTS), learner(INPUTS))
    assert torch.equal(like(INPUTS), before)


def observed(module):
    observer = quantization.PerChannelMinMaxObserver(ch_axis=1)
    return nn.Sequential(module, observer)


ADAPTED = {
    "lazy": (lambda: nn.Linear(4, 3), lambda: nn.LazyLinear(3)),
    "lazy within": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3), nn.BatchNorm1d(3)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    ),
    "observer": (lambda: observed(nn.Linear(4, 3)), lambda: observed(nn.Linear(4, 3))),
    "old weight_norm": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.utils.weight_norm(nn.Linear(4, 3))),
        lambda: nn.Sequential(nn.Linear(4, 4), parametrizations.weight_norm(nn.Linear(4, 3))),
    ),
}


@both_ways
@pytest.mark.parametrize("kind", ADAPTED)
def test_load_code_may_size_and_rename_tensors(name, kind, copies):
    make_learner, make_actor = ADAPTED[kind]
    (learner := make_learner())(INPUTS)
    actor = make_actor()
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        for _ in range(3):
            (learner := make_learner())(INPUTS)
            (expected := make_actor()).load_state_dict(learner.state_dict())
            assert pub.publish(learner) == sub.pull() == sub.pull()
            assert_same(actor, expected)
        sub.pull(other := make_actor())
        assert_same(other, expected)
        assert_same(sub.read(make_actor()), expected)


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 5), lambda: nn.Linear(4, 3, bias=False)])
def test_what_the_load_code_would_not_take_is_refused_before_it_runs(name, make):
    actor = nn.Sequential(nn.Linear(4, 4), parametrizations.weight_norm(nn.Linear(4, 3)))
    before = copy.deepcopy(actor.state_dict())
    with pytest.raises(weightcast.MismatchError):
        transfer(name, nn.Sequential(nn.Linear(4, 4), nn.utils.weight_norm(make())), actor)
    assert_same(actor, before)


def with_a_load_hook(module):
    module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


def test_load_code_is_tried_with_the_metadata_that_it_will_get(name):
    """Without metadata, a BatchNorm takes a state that lacks its batch count."""
    state = {key: value + 1 for key, value in nn.BatchNorm1d(4).state_dict().items()}
    del state["num_batches_tracked"]
    with pytest.raises(weightcast.MismatchError, match="num_batches_tracked"):
        transfer(name, state, actor := with_a_load_hook(nn.BatchNorm1d(4)))
    assert_same(actor, nn.BatchNorm1d(4))


def test_a_lazy_tensor_that_the_load_code_will_not_size_is_refused_by_name(name):
    actor = with_a_load_hook(nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 5)))
    with pytest.raises(weightcast.InvalidError, match=r"'0\.weight'.*uninitialised"):
        transfer(name, nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4)), actor)


class FourBit(nn.Linear):
    """Saves its scales beside its weight and has no code to load them, as in bitsandbytes."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight.absmax"] = torch.ones(4)


def packed(model):
    return quantization.quantize_dynamic(model, {nn.Linear})


def test_packed_layers_are_refused_with_advice_that_works(name):
    learner = nn.Sequential(nn.Linear(4, 4))
    convolution = torch.ao.nn.quantized.Conv2d(2, 2, 1)
    advice = "quantise with torchao.* or pull into a model with plain weights and quantise a copy"
    for actor in packed(learner), nn.Sequential(FourBit(4, 4)), convolution:
        with pytest.raises(weightcast.InvalidError, match=advice):
            transfer(name, learner, actor)
    for source in packed(learner), convolution:
        with pytest.raises(weightcast.InvalidError, match=advice):
            Publisher(name, source)
    transfer(name, learner, actor := nn.Sequential(nn.Linear(4, 4)))
    assert torch.equal(packed(actor)(INPUTS), packed(learner)(INPUTS))
    transfer(name, source := quantised(nn.Linear(4, 4)), actor := quantised(nn.Linear(4, 4)))
    assert torch.equal(actor(INPUTS), source(INPUTS))


@pytest.mark.parametrize("call", ["publish", "stream", "release"])
def test_another_thread_waits_for_a_streamed_publish(name, call):
    with Publisher(name, arrays(1, 1)) as pub, ThreadPoolExecutor() as pool:
        pub.publish(keep=True)
        calls = {
            "publish": pub.publish,
            "stream": lambda: pub.publish(arrays(1, 1).items()),
            "release": lambda: pub.release(1) or 3,
        }
        started, other = threading.Event(), []

        def pairs():
            for pair in arrays(2, 2).items():
                if not other:
                    other.append(pool.submit(lambda: started.set() or calls[call]()))
                    started.wait()
                    time.sleep(0.05)  # only to give a wrong answer the time to come
                assert not other[0].done()
                assert pool.submit(lambda: pub.version).result() == 1
                yield pair

        assert (pub.publish(pairs()), other[0].result()) == (2, 3)
