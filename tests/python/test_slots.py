"""The learner does not wait, whatever its actors hold, and the channel is small at rest."""

import contextlib
import os
import signal

import pytest
import torch

import networks
import weightcast
from support import Child, assert_same, policy, until
from weightcast import Publisher, Subscriber


@pytest.fixture(params=["policy", pytest.param("resnet50", marks=pytest.mark.heavy)])
def network(request):
    return request.param


def blank(network):
    return networks.skeleton(network).to_empty(device="cpu")


def is_whole(model, version):
    return all(p.view(-1)[0] == p.view(-1)[-1] == version for p in model.parameters())


@torch.no_grad()
def publish(learner, model, count=1):
    for _ in range(count):
        for parameter in model.parameters():
            parameter.view(-1)[[0, -1]] = learner.version + 1
        learner.publish(timeout=0)


def busy_actor(name, network):
    os.nice(19)
    with Subscriber(name, model := blank(network)) as actor:
        yield actor.pull()
        for version in actor.follow(wait=True):
            assert is_whole(model, version)
    yield version


def holding_actor(name, network):
    with Subscriber(name, model := blank(network), copy=False) as actor:
        yield
        version = actor.pull()
        yield version
        yield is_whole(model, version)
    yield


def channel_of(name):
    return weightcast.stat(name).channel


def assert_rests_at(name, copies):
    until(lambda: channel_of(name).slots == copies)
    slot_bytes = channel_of(name).slot_bytes
    until(lambda: 0 <= weightcast.stat(name).host_bytes - copies * slot_bytes < slot_bytes)


def test_eight_copying_actors_at_the_lowest_priority(name, network):
    with contextlib.ExitStack() as stack:
        with Publisher(name, model := blank(network)) as learner:
            assert_rests_at(name, 2)
            publish(learner, model)
            actors = [stack.enter_context(Child(busy_actor, name, network)) for _ in range(8)]
            for actor in actors:
                actor.begin()
            for actor in actors:
                actor.result(), actor.begin()
            publish(learner, model, 100)
            assert channel_of(name).slot_wait_ns == 0
        assert [actor.result() for actor in actors] == [101] * 8


@pytest.mark.parametrize(("count", "stopped"), [(4, False), (2, True)])
def test_actors_that_hold_different_versions(name, network, count, stopped):
    with Publisher(name, model := blank(network)) as learner, contextlib.ExitStack() as stack:
        actors = [stack.enter_context(Child(holding_actor, name, network)) for _ in range(count)]
        for version, actor in enumerate(actors, 1):
            publish(learner, model)
            actor.step()
            assert actor.step() == version
            if stopped:
                os.kill(actor.process.pid, signal.SIGSTOP)
        publish(learner, model, 10)
        assert (channel_of(name).slots, channel_of(name).slot_wait_ns) == (count + 2, 0)
        for actor in actors:
            os.kill(actor.process.pid, signal.SIGCONT)
            assert actor.step()
        actors[0].kill()
        for actor in actors[1:]:
            actor.step()
        assert_rests_at(name, 2)


def hold_more_versions_than_slots(name, device):
    actors = {version: policy(0).to(device) for version in range(1, 71)}
    with Publisher(name, policy(0).to(device)) as learner, contextlib.ExitStack() as stack:
        for version, actor in actors.items():
            learner.publish(policy(version % 3).to(device), timeout=0)
            learner.flush()
            assert stack.enter_context(Subscriber(name, actor, copy=False)).pull() == version
        for version, actor in actors.items():
            assert_same(actor, policy(version % 3))
        assert 48 < channel_of(name).slots < 64


def test_actors_copy_when_slots_run_short(name):
    hold_more_versions_than_slots(name, "cpu")


def test_actors_copy_when_slots_on_a_gpu_run_short(name, gpu):
    hold_more_versions_than_slots(name, gpu.device)


def test_a_single_slot_is_one_copy(name, network):
    with (
        Publisher(name, model := blank(network), slots=1) as learner,
        Subscriber(name, mine := blank(network)) as actor,
    ):
        publish(learner, model, 3)
        assert is_whole(mine, actor.pull())
        assert_rests_at(name, 1)


@pytest.mark.parametrize("copy", [True, False])
def test_versions_by_number(name, copy):
    with (
        Publisher(name, policy(0)) as learner,
        Subscriber(name, model := policy(9), copy=copy) as actor,
    ):
        for seed in (1, 2, 3, 4):
            learner.publish(policy(seed), step=-seed, keep=seed < 3)
        assert learner.kept == actor.kept == [1, 2]
        for version, seed in ((2, 2), (None, 4), (1, 1), (1, 1), (None, 4)):
            assert (actor.pull(version=version), actor.held[:2]) == (seed, (seed, -seed))
            assert_same(model, policy(seed))
        with actor.snapshot(version=1) as snapshot:
            learner.release(1)
            other = policy(9)
            assert (snapshot.version, actor.pull(other, version=1)) == (1, 1)
            assert_same(other, policy(1))
        with pytest.raises(weightcast.NotFoundError, match="those that are: 2, 4"):
            actor.pull(version=1)
        with pytest.raises(weightcast.NotFoundError, match="not kept"):
            learner.release(3)
        with pytest.raises(weightcast.InvalidError, match="count from 1"):
            actor.pull(version=0)
        assert (actor.pull(), actor.held.number) == (4, 4)
        assert_same(model, policy(4))


def brief_learner(name, device):
    with Publisher(name, policy(1).to(device)) as learner:
        yield learner.publish()
        learner.publish(policy(2).to(device))


@pytest.mark.parametrize("copy", [True, False])
def test_the_last_version_outlives_its_learners_gpu_memory(name, gpu, copy):
    with Child(brief_learner, name, gpu.device) as learner:
        learner.step()
        with Subscriber(name, model := policy(9).to(gpu.device), copy=copy) as actor:
            loop = actor.follow(wait=True)
            assert next(loop) == 1
            learner.finish()
            assert list(loop) == [2]
        assert_same(model, policy(2))
