"""A subscriber's calls when a queued pull has failed, and when a mirror is slow to come."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import weightcast
from support import Child, interrupt_soon, until
from weightcast import Publisher, Subscriber


def failing_actor(name):
    """A device error lasts as long as its process."""
    import places

    mine = {"w": places.gpu().tensor(np.zeros(1000, np.uint8))}
    with Subscriber(name, mine) as actor:
        with places.simulated.held(None):
            assert actor.pull() == 1
            places.simulated.runtime.gpusim_set(b"DEVICE_ERROR", 1)
        until(lambda: not weightcast.stat(name).channel.readers[0].pins)
        with pytest.raises(weightcast.DeviceError):
            actor.pull()
        yield "raised"


def test_a_queued_pull_that_fails_is_reported_though_nothing_is_new(name, gpu, simulated):
    with Publisher(name, {"w": np.ones(1000, np.uint8)}) as learner:
        learner.publish()
        with Child(failing_actor, name) as actor:
            assert actor.step() == "raised"


def gpu_owner(name):
    weights = {"weight": np.ones(1000, np.float32)}
    with Publisher(name, weights, memory="cuda:0") as learner:
        yield learner.publish()


def module_on(gpu, has_hook):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(gpu.tensor(np.zeros(1000, np.float32)))
    if has_hook:
        module.register_load_state_dict_post_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("call", [Subscriber.pull, Subscriber.version.fget, Subscriber.close])
def test_a_pull_that_the_learners_death_overtakes_is_no_version(
    name, gpu, simulated, call, has_hook
):
    module = module_on(gpu, has_hook)
    with Child(gpu_owner, name) as owner:
        owner.step()
        with Subscriber(name, module) as actor:
            with simulated.held(None):
                assert actor.pull() == actor.held.number == 1
                owner.kill()
            with pytest.raises(weightcast.PublisherLostError, match="no version"):
                call(actor)
            assert actor.held.number == 0
            if actor.closed:
                return
            with pytest.raises(weightcast.PublisherLostError):
                actor.pull()
            with Publisher(name, {"weight": np.full(1000, 2, np.float32)}) as learner:
                assert learner.publish() == actor.pull() == actor.held.number == 2
                assert (gpu.read(module.weight) == 2).all()


@pytest.mark.parametrize("has_hook", [False, True])
def test_the_same_version_is_pulled_whole_after_its_learner_exited_under_a_pull(
    name, gpu, simulated, has_hook
):
    module = module_on(gpu, has_hook)
    with Child(gpu_owner, name) as owner:
        owner.step()
        with Subscriber(name, module) as actor:
            with simulated.held(None):
                actor.pull()
                owner.finish()
            until(lambda: actor.held.number == 0)
            with pytest.raises(weightcast.PublisherLostError):
                actor.wait(timeout=0)
            gpu.fill(module.weight.data, 0xFF)  # off the record, as the dead memory might have
            assert actor.pull() == actor.held.number == 1
            assert (gpu.read(module.weight) == 1).all()


@pytest.mark.parametrize("wait", [False, True])
def test_a_loop_never_yields_a_version_that_the_learners_end_overtook(name, gpu, simulated, wait):
    module = module_on(gpu, has_hook=False)
    with Child(gpu_owner, name) as owner:
        owner.step()
        with Subscriber(name, module) as actor, ThreadPoolExecutor() as pool:
            with simulated.held(None):
                turns = pool.submit(
                    lambda: [(v, actor.transport.route) for v in actor.follow(wait=wait)]
                )
                until(lambda: weightcast.stat(name).channel.readers[0].version == 1)
                owner.finish()
            assert turns.result() == [(1, "host")]


def test_nothing_is_held_after_a_block_that_ends_with_such_a_pull_queued(name, gpu, simulated):
    with Child(gpu_owner, name) as owner:
        owner.step()
        actor = Subscriber(name, module_on(gpu, has_hook=False))
        with simulated.held(None):
            actor.pull()
            owner.kill()
        with pytest.raises(weightcast.PublisherLostError), actor:
            raise KeyError
        assert actor.held.number == 0


def reading_rank(name, rank, store, reads):
    """Rank 1's copy stays queued until the learner has exited."""
    import places

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    module = module_on(places.gpu(), has_hook=False)
    with Subscriber(name, module, group=dist.group.WORLD) as sub, ThreadPoolExecutor() as pool:
        like = {"weight": module.weight.data}
        with places.simulated.held(None) if rank else contextlib.nullcontext():
            job = pool.submit(lambda: sub.read(like) if reads else list(sub.follow(wait=True)))
            until(lambda: sub.held.number == 1)
            yield
        yield type(job.exception()) if reads else (job.result(), sub.held.number)


@pytest.mark.parametrize(
    ("reads", "outcome"), [(False, ([1], 1)), (True, weightcast.PublisherLostError)]
)
def test_all_ranks_fare_alike_if_the_learners_exit_overtakes_one(
    name, gpu, simulated, tmp_path, reads, outcome
):
    with contextlib.ExitStack() as stack:
        owner = stack.enter_context(Child(gpu_owner, name))
        owner.step()
        ranks = [
            stack.enter_context(Child(reading_rank, name, rank, tmp_path / "store", reads))
            for rank in range(2)
        ]
        for step in Child.begin, Child.result:
            list(map(step, ranks))
        owner.finish()
        list(map(Child.begin, ranks))
        assert [rank.result() for rank in ranks] == [outcome, outcome]


def successor(name, memory):
    with Publisher(name, {"w": np.ones(4)}, memory=memory) as learner:
        yield learner.publish()


@pytest.fixture
def stranded(name, gpu_for_slots):
    """A subscriber on the host that needs a mirror from a new owner, who is stopped."""
    with Publisher(name, {"w": np.ones(4)}) as first:
        first.publish()
        actor = Subscriber(name, {"w": np.zeros(4)}, timeout=20)
        actor.pull()
    with actor, Child(successor, name, gpu_for_slots) as owner:
        owner.step()
        os.kill(owner.process.pid, signal.SIGSTOP)
        until(lambda: is_stopped(owner.process.pid))
        yield actor


def is_stopped(pid):
    tasks = (f"/proc/{pid}/task/{task}/stat" for task in os.listdir(f"/proc/{pid}/task"))
    return all(Path(task).read_text().rpartition(") ")[2][0] == "T" for task in tasks)


@pytest.mark.parametrize("call", [Subscriber.pull, Subscriber.version.fget])
def test_a_wait_for_a_mirror_lets_threads_run_and_answers_ctrl_c(stranded, call):
    """The signal comes from a thread, which needs the GIL to send it."""
    with interrupt_soon(), pytest.raises(KeyboardInterrupt):
        call(stranded)


def test_a_wait_for_a_mirror_has_the_calls_own_timeout(stranded):
    with pytest.raises(weightcast.TimeoutError, match=r"after 0\.05 s .* host mirror"):
        stranded.wait(timeout=0.05)
