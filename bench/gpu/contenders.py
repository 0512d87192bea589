"""The ways in which PyTorch weights can go from a learner to an actor in another process."""

import math
import os
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

import weightcast

Shapes = list[tuple[str, list[int]]]  # each tensor's dtype and shape

MIB = 1 << 20


def size_of(dtype: str, shape: list[int]) -> int:
    return math.prod(shape) * getattr(torch, dtype).itemsize


def padded_sizes(shapes: Shapes) -> list[int]:
    return [-(-size_of(*entry) // 64) * 64 for entry in shapes]


def views_of(block: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    parts = block.split(padded_sizes(shapes))
    return [
        part[: size_of(dtype, shape)].view(getattr(torch, dtype)).view(shape)
        for part, (dtype, shape) in zip(parts, shapes, strict=True)
    ]


def by_dtype(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


def copy_groups(targets: list[list[torch.Tensor]], sources: list[list[torch.Tensor]]) -> None:
    """One call for each dtype, since PyTorch copies a mixed list tensor by tensor."""
    for to, source in zip(targets, sources, strict=True):
        torch._foreach_copy_(to, source)


class Way:
    """One end of a way, with weights of its own. As in a module, each tensor has its own storage.

    The learner's end makes the `link`, which the actor's end is given once. Messages for each
    update go through `pipe`. The learner may train on when `send` returns. The actor calls
    `receive` beforehand, which returns once it has queued its copies, and `release` after them.
    """

    def __init__(self, shapes: Shapes, device: str, pipe: Connection, link: Any = None) -> None:
        self.shapes, self.device, self.pipe = shapes, torch.device(device), pipe
        self.is_learner = link is None
        self.tensors = self.create_tensors()
        self.link = self.create_link() if self.is_learner else link
        self.prepare()

    def create_tensors(self) -> list[torch.Tensor]:
        return [
            torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)
            for dtype, shape in self.shapes
        ]

    def create_link(self) -> Any:
        return "none"

    def prepare(self) -> None:
        """Does all that need not be done again for each update."""

    def send(self) -> None:
        raise NotImplementedError

    def receive(self) -> None:
        raise NotImplementedError

    def release(self) -> None:
        pass

    def close(self) -> None:
        pass

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _with_values(self, generation: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor with whole numbers that float32 holds and no other generation has there."""
        for i, tensor in enumerate(self.tensors):
            counts = torch.arange(tensor.numel(), dtype=torch.int32, device=tensor.device)
            yield tensor, (counts % 65521 + i + generation).to(tensor.dtype).view(tensor.shape)

    def fill(self, generation: int) -> None:
        for tensor, values in self._with_values(generation):
            tensor.copy_(values)

    def count_wrong(self, generation: int) -> int:
        return sum(int((got != values).sum()) for got, values in self._with_values(generation))


class Weightcast(Way):
    def create_link(self) -> str:
        return f"ways-{os.getpid()}"

    def prepare(self) -> None:
        kind = weightcast.Publisher if self.is_learner else weightcast.Subscriber
        self.end = kind(self.link, {str(i): tensor for i, tensor in enumerate(self.tensors)})
        if self.is_learner:
            self.send = self.end.publish

    def receive(self) -> None:
        self.end.wait()
        self.end.pull()

    def close(self) -> None:
        self.end.close()


class SharedBlock(Way):
    """Goes through a block that both processes keep mapped. The learner waits for its own copies
    and then tells the actor. Nothing stops it from overwriting what the actor is reading."""

    def create_link(self) -> torch.Tensor:
        """By CUDA IPC, or for CPU tensors in shared memory.

        PyTorch puts nothing else in an allocation of whole 2 MiB that is at least this large. A
        smaller block would keep its neighbours mapped too, and spare their ways the opening.
        """
        size = sum(padded_sizes(self.shapes))
        whole = max(20 * MIB, -(-size // (2 * MIB)) * 2 * MIB)
        return torch.zeros(whole, dtype=torch.uint8, device=self.device).share_memory_()[:size]

    def copy_out(self) -> None:
        raise NotImplementedError

    def copy_in(self) -> None:
        raise NotImplementedError

    def send(self) -> None:
        self.copy_out()
        self.synchronize()
        self.pipe.send_bytes(b"")

    def receive(self) -> None:
        self.pipe.recv_bytes()
        self.copy_in()


class FlatCopy(SharedBlock):
    """The least that two copies cost. Its weights alone are views of one block."""

    def create_tensors(self) -> list[torch.Tensor]:
        size = sum(padded_sizes(self.shapes))
        self.block = torch.zeros(size, dtype=torch.uint8, device=self.device)
        return views_of(self.block, self.shapes)

    def copy_out(self) -> None:
        self.link.copy_(self.block)

    def copy_in(self) -> None:
        self.block.copy_(self.link)


class Foreach(SharedBlock):
    def prepare(self) -> None:
        self.own, self.shared = by_dtype(self.tensors), by_dtype(views_of(self.link, self.shapes))

    def copy_out(self) -> None:
        copy_groups(self.shared, self.own)

    def copy_in(self) -> None:
        copy_groups(self.own, self.shared)


class ThroughHost(SharedBlock):
    """The copies of UniLab's SharedWeightSync, without its lock: each tensor goes by way of
    private host memory into one shared float32 array, and comes out the same way."""

    def create_link(self) -> torch.Tensor:
        count = sum(tensor.numel() for tensor in self.tensors)
        return torch.zeros(count, dtype=torch.float32).share_memory_()

    def prepare(self) -> None:
        parts = self.link.split([tensor.numel() for tensor in self.tensors])
        self.pairs = [
            (t, part.view(t.shape).numpy()) for t, part in zip(self.tensors, parts, strict=True)
        ]

    def copy_out(self) -> None:
        for tensor, shared in self.pairs:
            shared[...] = tensor.cpu().numpy()

    def copy_in(self) -> None:
        for tensor, shared in self.pairs:
            tensor.copy_(torch.from_numpy(shared.copy()))


class TensorHandles(Way):
    """A fresh handle for each tensor, all in one message, as in vLLM's unpacked IPC engine.

    `reduce_tensor` orders the actor's reads after the learner's stream. The actor copies straight
    from the learner's weights, so the learner must wait for its reply before it trains on.
    """

    def prepare(self) -> None:
        self.own = by_dtype(self.tensors)

    def send(self) -> None:
        self.pipe.send([[reduce_tensor(tensor) for tensor in group] for group in self.own])
        self.pipe.recv_bytes()

    def receive(self) -> None:
        """All are rebuilt before any is dropped, so each of CUDA's allocations is opened once."""
        handles = self.pipe.recv()
        self.mapped = [[rebuild(*arguments) for rebuild, arguments in group] for group in handles]
        copy_groups(self.own, self.mapped)

    def release(self) -> None:
        self.pipe.send_bytes(b"")
        del self.mapped


class BucketHandle(Way):
    """The tensors packed into a bucket, and a fresh handle for that, as in vLLM's packed IPC
    engine, SGLang's flattened bucket and verl's bucketed transfer.

    Each of the models fits one bucket of their usual sizes. It is allocated once, and both ends
    know its layout. The learner trains on at once: it needs a reply only before it packs again.
    """

    def prepare(self) -> None:
        """The copy is fastest at multiples of four elements, so other lengths go last."""
        flat = (tensor.view(-1) for tensor in self.tensors)
        self.own = by_dtype(sorted(flat, key=lambda tensor: tensor.numel() % 4 != 0))
        self.lengths = [[tensor.numel() for tensor in group] for group in self.own]
        self.groups = [
            (str(group[0].dtype).removeprefix("torch."), [sum(lengths)])
            for group, lengths in zip(self.own, self.lengths, strict=True)
        ]
        if self.is_learner:
            size = sum(padded_sizes(self.groups))
            self.bucket = torch.zeros(size, dtype=torch.uint8, device=self.device)
            self.packed = self.unpack(self.bucket)

    def unpack(self, bucket: torch.Tensor) -> list[list[torch.Tensor]]:
        parts = views_of(bucket, self.groups)
        return [part.split(lengths) for part, lengths in zip(parts, self.lengths, strict=True)]

    def send(self) -> None:
        copy_groups(self.packed, self.own)
        self.pipe.send(reduce_tensor(self.bucket))

    def receive(self) -> None:
        rebuild, arguments = self.pipe.recv()
        self.packed = self.unpack(rebuild(*arguments))
        copy_groups(self.own, self.packed)

    def release(self) -> None:
        del self.packed


BASELINE = "device-to-device copy"
HANDLE_WAYS = {"a handle for each tensor": TensorHandles, "a handle for a bucket": BucketHandle}
WAYS = {
    BASELINE: FlatCopy,
    "weightcast": Weightcast,
    **HANDLE_WAYS,
    "_foreach_copy_": Foreach,
    "through the host, as UniLab": ThroughHost,
}
