"""A learner on a GPU sends versions of a pretrained ResNet-18 to two actor processes.

Each actor hashes every byte of its model after each pull, and the learner compares that with its
own. The first run downloads the checkpoint, which is 47 MB and takes the packages huggingface_hub
and safetensors. Where it cannot be had, the learner says so and starts from seeded random weights.

    python resnet.py [--device cpu]
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch
from torch import nn

import weightcast

CHECKPOINT, ACTORS, VERSIONS = "timm/resnet18.a1_in1k", 2, 4


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its tensors have the checkpoint's names."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> ResNet18:
    torch.manual_seed(0)
    model = ResNet18()
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        path = hf_hub_download(CHECKPOINT, "model.safetensors")
    except (ImportError, OSError) as error:
        print(f"weights: seeded random, for want of {CHECKPOINT} ({type(error).__name__})")
    else:
        model.load_state_dict(load_file(path))
        print(f"weights: {CHECKPOINT}")
    return model


def digest(model: nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in model.state_dict().values():
        hasher.update(tensor.cpu().numpy().tobytes())
    return hasher.hexdigest()


def change(model: nn.Module) -> None:
    """Stands for training. It computes on the host, so that the GPU simulator can run it too."""
    for tensor in model.state_dict().values():
        step = torch.randn(tensor.shape) / 1000 if tensor.is_floating_point() else 1
        tensor.copy_(tensor.cpu() + step)


def act(channel: str, device: str, learner: Connection) -> None:
    model = ResNet18().to(device)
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
    model = pretrained().to(device)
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
