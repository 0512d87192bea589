"""A learner on a GPU sends versions of a pretrained ResNet-18 to two actor processes.

Each actor hashes every byte of its model after each pull, and the learner compares that with its
own. The first run downloads the checkpoint, which is 47 MB.

    python resnet.py [--device cpu]
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import timm
import torch

import weightcast

CHECKPOINT, ACTORS, VERSIONS = "resnet18.a1_in1k", 2, 4


def digest(model: torch.nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.cpu().numpy().tobytes())
    return hasher.hexdigest()


def change(model: torch.nn.Module) -> None:
    """Stands for training. It computes on the host, so that the GPU simulator can run it too."""
    for tensor in model.state_dict().values():
        step = torch.randn(tensor.shape) / 1000 if tensor.is_floating_point() else 1
        tensor.copy_(tensor.cpu() + step)


def act(channel: str, device: str, learner: Connection) -> None:
    model = timm.create_model(CHECKPOINT, pretrained=False).to(device)
    with weightcast.Subscriber(channel, model) as sub:
        for version in sub.follow(wait=True):
            learner.send((version, digest(model), sub.transport.route))


def start_actor(channel: str, device: str) -> tuple[BaseProcess, Connection]:
    """Gives the new process, and the pipe on which it reports."""
    context = multiprocessing.get_context("spawn")  # a forked child could not use CUDA
    reports, learner = context.Pipe(duplex=False)
    process = context.Process(target=act, args=(channel, device, learner), daemon=True)
    process.start()
    learner.close()
    return process, reports


def learn(device: str) -> None:
    model = timm.create_model(CHECKPOINT, pretrained=True).to(device)
    with weightcast.Publisher(f"resnet-{os.getpid()}", model) as pub:
        actors = [start_actor(pub.name, device) for _ in range(ACTORS)]
        for _ in range(VERSIONS):
            version, expected = pub.publish(), digest(model)
            change(model)  # the actors still get the weights as they were published
            for number, (_, reports) in enumerate(actors):
                pulled, found, route = reports.recv()
                if (pulled, found) != (version, expected):
                    sys.exit(f"actor {number} does not hold the bytes of version {version}")
                print(f"version {version}: actor {number} has {found[:16]} by route {route}")
    for process, _ in actors:  # their loops end now that the learner has finished
        process.join()
        if process.exitcode != 0:
            sys.exit("an actor failed")
    print("every byte arrived")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda", help="of all three models; by default cuda")
    learn(parser.parse_args().device)
