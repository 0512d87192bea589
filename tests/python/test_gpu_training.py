"""Channels beside what only a real GPU can run: PyTorch's kernels, graphs, allocators and FSDP2."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import places
from support import Child, assert_same
from weightcast import Publisher, PublisherLostError, Subscriber

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(gpu):
    places.need_pytorch_kernels()
    return gpu.device


def network(device):
    layers = nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16), nn.Flatten(), nn.Linear(16 * 36, 8)
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


def train(model, optimizer, x):
    with torch.autocast("cuda", torch.bfloat16):
        model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_captured_graph_computes_each_pulled_version(name, device):
    learner, actor, x = network(device), network(device), torch.randn(4, 3, 8, 8, device=device)
    optimizer = torch.optim.AdamW(learner.parameters(), fused=True)
    graph = torch.cuda.CUDAGraph()
    with Publisher(name, learner) as publisher, Subscriber(name, actor) as subscriber:
        with torch.no_grad():
            actor(x)  # loads the kernels, which a capture cannot do
            with torch.cuda.graph(graph):
                y = actor(x)
        for _ in range(5):
            train(learner, optimizer, x)
            subscriber.pull(at_least=publisher.publish())
            graph.replay()
            assert_same(actor, learner)
            torch.testing.assert_close(y, learner(x), rtol=1e-5, atol=1e-5)


def sharded_learner(name, device, store):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl", store, world_size=1, rank=0, device_id=torch.device(device))
    learner, actor = (nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 3)).to(device) for _ in "la")
    fully_shard(learner[0])
    fully_shard(learner)
    optimizer = torch.optim.AdamW(learner.parameters())
    with (
        Publisher(name, learner, group=dist.group.WORLD) as publisher,
        Subscriber(name, actor) as subscriber,
    ):
        for _ in range(3):
            train(learner, optimizer, torch.randn(4, 8, device=device))
            version = subscriber.pull(at_least=publisher.publish())
            assert_same(actor, {k: v.full_tensor() for k, v in learner.state_dict().items()})
    yield version


def test_a_fully_sharded_learner_over_nccl(name, device, tmp_path):
    with Child(sharded_learner, name, device, f"file://{tmp_path}/store") as child:
        assert child.step() == 3


def counters(device):
    return {str(i): torch.zeros(1 << 20, device=device) for i in range(16)}


def counting_learner(name, device, allocator):
    """Every element is the version's number. It never waits for its stream."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    weights = counters(device)
    with Publisher(name, weights) as publisher:
        yield
        while True:
            torch._foreach_add_(list(weights.values()), 1)
            publisher.publish()


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_versions_are_whole_until_a_busy_learner_is_killed(name, device, allocator):
    weights, versions = counters(device), set()

    def pull_and_check():
        subscriber.wait()
        version = subscriber.pull()
        values = torch.cat(list(weights.values())).unique().tolist()
        assert values == [version] or subscriber.held.number == 0
        versions.add(version)

    with Child(counting_learner, name, device, allocator) as learner:
        learner.step()
        with Subscriber(name, weights) as subscriber:
            learner.begin()
            while len(versions) < 50:
                pull_and_check()
            os.kill(learner.process.pid, signal.SIGKILL)
            with pytest.raises(PublisherLostError):
                while True:
                    pull_and_check()
    assert torch.ones(3, device=device).sum().item() == 3  # its own context has survived
