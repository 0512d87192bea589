"""One rank of a job for torchrun: trains a fully sharded model and checks each version."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import weightcast
from support import assert_same


def make_model():
    """Has shards of unequal size, an empty one, a tie, and buffers that differ between ranks."""
    model = nn.Sequential(
        nn.Embedding(11, 6),
        nn.Sequential(nn.Linear(6, 1), nn.Linear(1, 6), nn.BatchNorm1d(6)),
        nn.Linear(6, 11),
    )
    model[2].weight = model[0].weight
    return model


def gather(value):
    if isinstance(value, DTensor):
        return value.full_tensor()
    value = value.clone()
    dist.broadcast(value, 0)
    return value


def main(name):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, actor = make_model(), make_model()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[1], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    with (
        weightcast.Publisher(name, model, group=dist.group.WORLD) as publisher,
        weightcast.Subscriber(name, actor) as subscriber,
    ):
        for step in (1, 2, 3):
            tokens = torch.randint(11, (8,))
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                with torch.no_grad():
                    model(tokens)  # which leaves the root's parameters gathered
            assert publisher.publish(step=step) == step == subscriber.pull()
            assert_same(actor, {key: gather(value) for key, value in model.state_dict().items()})
            sys.stdout.write(f"rank {dist.get_rank()} checked version {step}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    # PyTorch's caches keep the mesh, and so the threads of its process group. One that is late in
    # dropping a tensor would abort an interpreter that has begun to shut down.
    sys.stdout.flush()
    os._exit(0)
