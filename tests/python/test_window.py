"""A host actor with copy=False keeps its addresses. tests/channel/window.c has the old kernels."""

import gc
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import weightcast
from support import Child, assert_same, policy
from weightcast import Publisher, Subscriber

INPUTS = torch.arange(12.0).view(3, 4)


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


def is_shared(tensor):
    """Whether the kernel says that one of the channel's files is behind it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return "weightcast." in line
    raise AssertionError("it is not mapped")


def step(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(1)


def follow_a_thousand_versions(name, prepare):
    learner, actor = policy(0).eval(), policy(1).eval()
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        first, array = addresses(actor), actor[0].weight.detach().numpy()
        forward = prepare(actor)
        with torch.no_grad(), mock.patch.object(torch, "from_dlpack", side_effect=AssertionError):
            for version in range(2, 1002):
                for parameter in learner.parameters():
                    parameter.normal_()
                learner[1].running_mean.normal_()
                pub.publish()
                assert sub.pull() == version
                assert addresses(actor) == first
                assert np.array_equal(array, learner[0].weight.detach().numpy())
                assert torch.allclose(forward(INPUTS), learner(INPUTS), rtol=1e-4, atol=1e-3)
        assert is_shared(actor[0].weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_module_and_a_numpy_view_show_each_of_a_thousand_versions(name):
    follow_a_thousand_versions(name, lambda actor: torch.jit.trace(actor, INPUTS))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_compiled_module_shows_each_of_a_thousand_versions(name, tmp_path, monkeypatch):
    if not shutil.which("c++"):
        pytest.skip("torch.compile needs a C++ compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()  # or what other tests have compiled would count as a first compilation
    with torch._dynamo.config.patch(error_on_recompile=True):
        follow_a_thousand_versions(name, lambda actor: torch.compile(actor, fullgraph=True))


def test_a_module_that_trains_its_buffers_keeps_its_addresses(name):
    learner, actor = policy(0), policy(1)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=False) as sub:
        seen = set()
        for turn in range(8):
            if turn % 3 != 2:
                step(learner)
                pub.publish()
            sub.pull()
            assert_same(actor, learner)
            seen.add(tuple(addresses(actor)))
            actor.train()(INPUTS)
    assert len(seen) == 1


def test_after_a_written_buffer_is_restored_a_pull_with_nothing_new_does_nothing(name):
    learner, actor = policy(0), policy(1)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=False) as sub:
        for _ in range(3):
            pub.publish()
            sub.pull()
        actor.train()(INPUTS)
        sub.pull()
        assert_same(actor, learner)
        loss = actor.eval()(INPUTS).sum()
        sub.pull()
        loss.backward()


def test_a_switch_fails_a_backward_pass_through_the_old_version(name):
    actor = policy(1).eval()
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=False) as sub:
        for _ in range(4):
            loss = actor(INPUTS).sum()
            pub.publish()
            sub.pull()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize("copies", [True, False])
def test_a_change_before_a_whole_version_is_not_forgotten(name, copies):
    """Such a pull reads no counter, and the next one must not take the model for intact."""
    learner, actor = policy(0), policy(1)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copies) as sub:
        for _ in range(3):
            pub.publish()
            sub.pull()
        before = actor[0].bias.data
        for change in before.clone(), before:
            step(learner)
            pub.publish()
            actor[0].bias.data = change
            actor[1].running_mean.zero_()
            sub.pull()
            assert_same(actor, learner)
        actor[0].bias.data = torch.zeros(8)
        sub.pull()
        assert_same(actor, learner)
        for _ in range(3):
            pub.publish()
            sub.pull()
            actor[1].running_mean.zero_()
        sub.pull()
        assert_same(actor, learner)


def test_versions_by_number_and_snapshots_beside_the_window(name):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=False) as sub:
        for seed in 1, 2, 3:
            pub.publish(policy(seed), keep=True)
        view = np.asarray(sub.snapshot(version=2)["0.weight"])
        for version in 3, 1, 2, 2, 3, 1:
            assert sub.pull(version=version) == sub.held.number == version
            assert_same(actor, policy(version))
            assert np.array_equal(view, policy(2)[0].weight.detach())
        with pytest.raises(weightcast.NotFoundError):
            sub.pull(version=9)
        assert_same(actor, policy(1))
        assert sub.pull() == 3
        assert_same(actor, policy(3))


def test_after_close_parameters_are_writable_and_views_stay_theirs(name):
    actor = policy(1)
    with Publisher(name, policy(0), slots=2) as pub:
        with Subscriber(name, actor, copy=False) as sub:
            pub.publish()
            sub.pull()
            array = actor[0].weight.detach().numpy()
        for seed in 2, 3, 4:
            pub.publish(policy(seed), timeout=0)
    assert_same(actor, policy(0))
    step(actor)
    del actor, sub
    gc.collect()
    assert np.array_equal(array, policy(0)[0].weight.detach() + 1)


def two_layers(tied):
    layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    if tied:
        layers[1].weight = layers[0].weight
    return layers


def test_what_only_the_learner_ties_is_parted_by_a_successor_and_by_close(name):
    actor = two_layers(False)
    with Publisher(name, two_layers(True)) as pub, Subscriber(name, actor, copy=False) as sub:
        for tied in True, False:
            pub.close()
            with Publisher(name, learner := two_layers(tied)) as successor:
                for _ in range(3):
                    successor.publish()
                    sub.pull()
                    assert_same(actor, learner)
    with Publisher(name, learner := two_layers(True)) as pub:
        with Subscriber(name, actor, copy=False) as sub:
            pub.publish()
            sub.pull()
        actor[0].weight.data.zero_()
    assert torch.equal(actor[1].weight, learner[1].weight)


def test_a_version_that_breaks_the_actors_tie_is_not_shown(name):
    learner, actor = two_layers(False), two_layers(True)
    learner[1].weight.data.copy_(learner[0].weight)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=False) as sub:
        for _ in range(3):
            pub.publish()
            sub.pull()
        step(learner[0])
        pub.publish()
        with pytest.raises(weightcast.MismatchError, match="are tied"):
            sub.pull()
        assert torch.equal(actor[0].weight, learner[1].weight)


@pytest.mark.parametrize("change", ["order", "one slot", "more slots"])
def test_addresses_outlast_a_take_over(name, change):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        first = addresses(actor)
        pub.close()
        state = policy(2).state_dict()
        state = dict(reversed(state.items())) if change == "order" else state
        slots = {"one slot": 1, "more slots": 5}.get(change)
        with Publisher(name, state, slots=slots) as successor:
            assert sub.pull() == 1
            assert_same(actor, policy(0))
            for seed in 3, 4, 5:
                successor.publish(policy(seed), timeout=0)
                sub.pull()
                assert_same(actor, policy(seed))
                assert addresses(actor) == first
                assert is_shared(actor[0].weight) == (change == "more slots")


def test_a_single_slot_is_copied_so_that_the_learner_goes_on(name):
    actor = policy(1)
    with Publisher(name, policy(0), slots=1) as pub, Subscriber(name, actor, copy=False) as sub:
        for seed in 2, 3, 4, 5:
            pub.publish(policy(seed), timeout=0)
            sub.pull()
            assert_same(actor, policy(seed))


def test_a_prefix_and_a_subset(name):
    learner = nn.ModuleDict({"critic": policy(2), "actor": policy(0)})
    actor = nn.Sequential(policy(1)[0])
    with Publisher(name, learner) as pub:
        with Subscriber(name, actor, prefix="actor.", subset=True, copy=False) as sub:
            for _ in range(3):
                step(learner)
                pub.publish()
                sub.pull()
                assert_same(actor[0], learner["actor"][0])
        assert_same(actor[0], learner["actor"][0])


def pull_in_child(sub, model):
    first = addresses(model)
    yield
    inherited = model[0].bias.tolist()
    yield inherited, sub.pull(), addresses(model) == first, is_shared(model[0].bias)
    yield model[0].bias.tolist()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_pulls_into_the_window_that_it_inherited(name):
    actor = policy(1)
    with Publisher(name, policy(0)) as pub, Subscriber(name, actor, copy=False) as sub:
        pub.publish()
        sub.pull()
        with Child(pull_in_child, sub, actor, method="fork") as child:
            child.step()
            for seed in range(2, 9):
                if seed == 5:
                    assert child.step() == (policy(0)[0].bias.tolist(), 4, True, True)
                pub.publish(policy(seed))
                sub.pull()
                assert_same(actor, policy(seed))
            assert child.step() == policy(4)[0].bias.tolist()


def test_a_window_shows_the_host_mirror(name, gpu_for_slots):
    actor, seen = policy(1), set()
    with (
        Publisher(name, policy(0), memory=gpu_for_slots) as pub,
        Subscriber(name, actor, copy=False) as sub,
    ):
        for seed in range(2, 8):
            sub.wait(pub.publish(policy(seed)) - 1)
            sub.pull()
            assert_same(actor, policy(seed))
            seen.add(tuple(addresses(actor)))
        assert sub.transport.route == "host-mirror"
        assert len(seen) == 1 and is_shared(actor[0].weight)
