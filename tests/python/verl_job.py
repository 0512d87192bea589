"""A job of verl's own manager and worker classes under Ray, for test_verl.py.

Two trainer ranks hold a Llama under FSDP2. One rollout worker shares their memory, and another has
a folder of its own, as on another host. That one is killed in the middle of an update and replaced.

verl's training engines and inference servers need a GPU, so `Learner` and `Server` stand in for
them. Nothing here imports weightcast's engine: verl must find it.
"""

import os
import signal
import sys
from types import SimpleNamespace

import ray
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.sglang_rollout.utils import get_named_tensor_buckets

FATAL_STEP = 2


def llama():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=96,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def train(model):
    """Exact, so that a shard and the whole come to the same bits."""
    for parameter in model.parameters():
        parameter.data.mul_(-2)


class Learner:
    def __init__(self):
        self.model = fully_shard(llama(), mesh=init_device_mesh("cpu", (2,)))

    def get_per_tensor_param(self):
        train(self.model)
        return ((name, each.full_tensor()) for name, each in self.model.state_dict().items()), None


class Trainer(ActorRolloutRefWorker):
    def __init__(self, config):
        Worker.__init__(self)
        initialize_global_process_group_ray(backend="cpu:gloo")
        self.actor = SimpleNamespace(engine=Learner())
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs[config.backend],
        )


class Server:
    """Takes the weights in the buckets of verl's adapter for SGLang, and saves them."""

    def __init__(self, path, is_doomed):
        self.path, self.is_doomed = path, is_doomed

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        loaded = []
        async for bucket in get_named_tensor_buckets(weights, 1 << 20):
            if self.is_doomed and global_steps == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            loaded += bucket
        torch.save(loaded, f"{self.path}-{global_steps}")


def start(worker_class, count, environment=None, **arguments):
    pool = RayResourcePool([count], use_gpu=False, max_colocate_count=1)
    with_arguments = RayClassWithInitArgs(ray.remote(worker_class), **arguments)
    return RayWorkerGroup(pool, with_arguments, worker_env=environment, use_gpu=False)


class Replica:
    def __init__(self, config, path, memory, is_doomed=False):
        self.path = path
        self.workers = start(
            CheckpointEngineWorker,
            1,
            {"WEIGHTCAST_DIR": memory},
            rollout_config=RolloutConfig(name="sglang", checkpoint_engine=config),
            model_config=None,
            server_adapter=Server(path, is_doomed),
        ).workers

    async def idle(self, **_):
        pass

    abort_all_requests = release_kv_cache = resume_kv_cache = resume_generation = idle

    def has_loaded(self, step, model):
        loaded, expected = torch.load(f"{self.path}-{step}"), model.state_dict()
        return [name for name, _ in loaded] == list(expected) and all(
            torch.equal(each.view(torch.int32), expected[name].view(torch.int32))
            for name, each in loaded
        )


def run(folder, other_host):
    """Ray must be running. Returns what happened."""
    config = CheckpointEngineConfig(
        backend="weightcast",
        update_weights_bucket_megabytes=1,
        engine_kwargs={"weightcast": {"remote": str(folder / "remote"), "timeout": 300}},
    )
    trainers = start(Trainer, 2, config=config)
    near = Replica(config, folder / "near", os.environ["WEIGHTCAST_DIR"])
    far = Replica(config, folder / "far", other_host, is_doomed=True)
    manager = CheckpointEngineManager(config, trainers, [near, far])
    model, report = llama(), {"steps that both hosts loaded": []}
    for step in range(FATAL_STEP + 2):
        train(model)
        try:
            manager.update_weights(global_steps=step)
        except ray.exceptions.RayError as error:
            report[f"step {step} failed with"] = type(error).__name__
            print(error, file=sys.stderr)
            manager.remove_replicas([far])
            far = Replica(config, folder / "replacement", other_host)
            manager.add_replicas([far])
            continue
        if near.has_loaded(step, model) and far.has_loaded(step, model):
            report["steps that both hosts loaded"].append(step)
    return report | {"the other host has a mirror": bool(os.listdir(other_host))}
