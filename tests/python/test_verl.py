"""verl's checkpoint engine: alone, and driven by verl's own manager and workers under Ray."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import weightcast
from offline import run_offline
from support import PATIENCE, until

pytestmark = pytest.mark.heavy


@pytest.fixture
def engine():
    """A function that makes one, by its name alone."""
    from verl.checkpoint_engine import CheckpointEngineRegistry

    with contextlib.ExitStack() as stack:

        def make(bucket_size=64, **options):
            options = {"bucket_size": bucket_size, "timeout": PATIENCE} | options
            made = CheckpointEngineRegistry.new("weightcast", **options)
            return stack.enter_context(contextlib.closing(made))

        yield make


def weights_at(seed):
    """Awkward ones, and in no order of name or width."""
    torch.manual_seed(seed)
    embedding = torch.randn(9, 4).bfloat16()
    return {
        "module.z.flag": torch.rand(3) > 0.5,
        "module.embed.weight": embedding,
        "module._orig_mod.turned": torch.randn(5, 7, requires_grad=True).T,
        "module.count": torch.tensor(seed),
        "module.empty": torch.empty(0, 2),
        "module.quantised": torch.randn(6).to(torch.float8_e4m3fn),
        "module.head.weight": embedding,
    }


def bits(pairs):
    return [
        (name, each.dtype, each.shape, each.detach().reshape(-1).view(torch.uint8).tolist())
        for name, each in pairs
    ]


def begin(trainers, workers):
    """What verl's manager does before each update."""
    metadata = [each.prepare() for each in trainers + workers]
    arguments = type(trainers[0]).build_topology(len(trainers), len(workers), metadata)
    for side, columns in zip((trainers, workers), arguments, strict=True):
        for rank, each in enumerate(side):
            each.init_process_group(**{key: column[rank] for key, column in columns.items()})


async def receive(worker):
    return [pair async for pair in worker.receive_weights()]


def update(trainer, worker, pairs, step=None):
    """The worker looks first, and so finds whatever was there before."""

    async def both():
        return await asyncio.gather(receive(worker), trainer.send_weights(pairs, step))

    begin([trainer], [worker])
    received = asyncio.run(both())[0]
    trainer.finalize(), worker.finalize()
    return received


@pytest.mark.parametrize("slots", [None, 1])
@pytest.mark.parametrize("bucket_size", [1, 100, 1 << 20])
def test_updates_keep_names_order_and_bits_whatever_their_step(engine, bucket_size, slots):
    trainer, worker = engine(is_master=True, slots=slots), engine(bucket_size)
    steps = [None, None, 3, 3, 1]
    received = [
        update(trainer, worker, weights_at(seed).items(), step) for seed, step in enumerate(steps)
    ]
    for seed, pairs in enumerate(received):  # the tensors are the worker's to keep
        assert bits(pairs) == bits(weights_at(seed).items())


def test_the_trainer_may_reuse_a_tensor_once_it_has_yielded_it(engine):
    def pairs():
        buffer = torch.zeros(2)
        for name in "abc":
            yield name, buffer.add_(1)

    trainer, worker = engine(is_master=True), engine()
    for _ in range(2):
        assert [each[0].item() for _, each in update(trainer, worker, pairs())] == [1, 2, 3]


def test_a_named_channel_has_the_step_and_the_chosen_dtypes(engine, name):
    from omegaconf import OmegaConf

    dtype = OmegaConf.create({"gate": None, "*": "bfloat16"})
    trainer, worker = engine(is_master=True, channel=name, dtype=dtype), engine(dtype=dtype)
    weights = {"gate": torch.randn(4), "w": torch.randn(4)}
    received = update(trainer, worker, weights.items(), step=7)
    assert bits(received) == bits([("gate", weights["gate"]), ("w", weights["w"].bfloat16())])
    channel = weightcast.stat(name).channel
    assert (channel.step, [(each.lag, each.pins) for each in channel.readers]) == (7, [(0, 0)])


def test_two_jobs_on_one_host_do_not_meet(engine):
    jobs = [(engine(is_master=True), engine()) for _ in range(2)]
    for seed, (trainer, worker) in enumerate(jobs * 2):
        received = update(trainer, worker, weights_at(seed).items())
        assert bits(received) == bits(weights_at(seed).items())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_worker_follows_a_new_trainer_even_of_another_model(engine, name, remote, is_named):
    options = {"channel": name, "remote": str(remote)} if is_named else {}
    worker = engine(**options)
    for weights in (weights_at(0), weights_at(1), {"other": torch.ones(3)}):
        with contextlib.closing(engine(is_master=True, **options)) as trainer:
            assert bits(update(trainer, worker, weights.items(), step=0)) == bits(weights.items())


def test_a_failed_update_gives_nothing_and_the_next_ends_the_wait_for_it(engine):
    trainer, worker = engine(is_master=True), engine()
    update(trainer, worker, weights_at(0).items())

    async def fail_and_repeat():
        begin([trainer], [worker])
        left_over = asyncio.create_task(receive(worker))
        await asyncio.sleep(0)
        pairs = iter([("unknown", torch.ones(1)), *weights_at(1).items()])
        with pytest.raises(weightcast.MismatchError, match="unknown"):
            await trainer.send_weights(pairs)
        assert list(pairs) == []  # or the other ranks would wait in their gathers
        begin([trainer], [worker])
        await trainer.send_weights(weights_at(2).items())
        with pytest.raises(weightcast.PublisherLostError, match="another update"):
            await left_over
        return await receive(worker)

    assert bits(asyncio.run(fail_and_repeat())) == bits(weights_at(2).items())


def test_a_worker_that_cannot_be_reached_is_told_of_the_remote(engine):
    trainer, worker = engine(is_master=True), engine(timeout=0)
    begin([trainer], [worker])
    with pytest.raises(weightcast.TimeoutError, match="needs a remote"):
        asyncio.run(receive(worker))
    elsewhere = worker.prepare() | {"machine": "another"}
    with pytest.raises(weightcast.InvalidError, match=r"engine_kwargs\.weightcast\.remote"):
        trainer.build_topology(1, 1, [trainer.prepare(), elsewhere])
    trainer.build_topology(2, 1, [trainer.prepare(), elsewhere, worker.prepare()])


# Ray reads its loopback setting as it is imported, so the job is imported only inside this block.
JOB = """
import json, pathlib, sys, socket_peers
with socket_peers.private_ray(0):
    import verl_job
    print(json.dumps(verl_job.run(pathlib.Path(sys.argv[1]), sys.argv[2])), flush=True)
"""


def test_verls_own_classes_move_a_sharded_model_to_two_hosts(tmp_path, new_host, monkeypatch):
    here, near, far = Path(__file__).parent, new_host().folder, new_host().folder
    paths = [here, here.parents[1] / "bench", Path(weightcast.__file__).parents[1]]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")  # or each worker compiles all of verl
    monkeypatch.setenv("WEIGHTCAST_DIR", near)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 5}')  # verl reserves one for each worker
    monkeypatch.setenv("RAY_enable_worker_prestart", "0")
    printed = run_offline([sys.executable, "-c", JOB, tmp_path, far])
    assert json.loads(printed.splitlines()[-1]) == {
        "steps that both hosts loaded": [0, 1, 3],
        "step 2 failed with": "ActorDiedError",
        "the other host has a mirror": True,
    }
    until(lambda: os.listdir(near) == os.listdir(far) == [])  # though Ray killed the workers
