"""Times the ways in which PyTorch weights can go from a learner to an actor in another process.

The two processes take turns, and so do the ways within each round. It prints rows for check.py.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import time

import torch
import torch.multiprocessing

import weightcast

WARM_UP_ROUNDS = 3
FEWEST_ROUNDS = 3


def read_shapes(program, model):
    """The model's (dtype, shape) pairs, as the C benchmark has them."""
    lines = subprocess.check_output([program, "shapes", model], text=True).splitlines()
    return [(dtype, [int(size) for size in shape]) for _, dtype, *shape in map(str.split, lines)]


def size_of(dtype, shape):
    return math.prod(shape) * getattr(torch, dtype).itemsize


def block_sizes(shapes):
    return [-(-size_of(*entry) // 64) * 64 for entry in shapes]


class Weights:
    """Tensors in one block, so that a flat copy can move the very same memory."""

    def __init__(self, shapes, block):
        self.shapes, self.block = shapes, block
        parts = block.split(block_sizes(shapes))
        self.tensors = {
            str(i): part[: size_of(dtype, shape)].view(getattr(torch, dtype)).view(shape).data
            for i, (part, (dtype, shape)) in enumerate(zip(parts, shapes, strict=True))
        }

    @classmethod
    def zeros(cls, shapes, device):
        return cls(shapes, torch.zeros(sum(block_sizes(shapes)), dtype=torch.uint8, device=device))

    def _with_values(self, generation):
        """Each tensor with whole numbers that float32 holds and no other generation has there."""
        for i, tensor in enumerate(self.tensors.values()):
            counts = torch.arange(tensor.numel(), dtype=torch.int32, device=tensor.device)
            yield tensor, (counts % 65521 + i + generation).to(tensor.dtype).view(tensor.shape)

    def fill(self, generation):
        for tensor, values in self._with_values(generation):
            tensor.copy_(values)

    def count_wrong(self, generation):
        return sum(int((got != values).sum()) for got, values in self._with_values(generation))

    def synchronize(self):
        if self.block.is_cuda:
            torch.cuda.synchronize(self.block.device)


class Way:
    """One end of a way. The learner's end makes the `link`, which the actor's end is given."""

    def __init__(self, weights, link=None):
        self.weights = weights
        self.link = self.create_link() if link is None else link

    def create_link(self):
        """A block that both processes map: by CUDA IPC, or for CPU tensors in shared memory."""
        return torch.zeros_like(self.weights.block).share_memory_()

    def flush(self):
        """Returns once what was sent or received may be used."""
        self.weights.synchronize()

    def close(self):
        pass


class FlatCopy(Way):
    def send(self):
        self.link.copy_(self.weights.block)

    def receive(self):
        self.weights.block.copy_(self.link)


class Foreach(Way):
    """One call for each dtype, since mixed lists are copied tensor by tensor."""

    def __init__(self, weights, link=None):
        super().__init__(weights, link)
        shared = Weights(weights.shapes, self.link).tensors
        self.groups = {}
        for name, tensor in weights.tensors.items():
            mine, theirs = self.groups.setdefault(tensor.dtype, ([], []))
            mine.append(tensor)
            theirs.append(shared[name])

    def send(self):
        for mine, shared in self.groups.values():
            torch._foreach_copy_(shared, mine)

    def receive(self):
        for mine, shared in self.groups.values():
            torch._foreach_copy_(mine, shared)


class ThroughHost(Way):
    """The copies of UniLab's SharedWeightSync, without its lock: each tensor goes by way of
    private host memory into one shared float32 array, and comes out the same way."""

    def __init__(self, weights, link=None):
        super().__init__(weights, link)
        tensors = weights.tensors.values()
        parts = self.link.split([tensor.numel() for tensor in tensors])
        self.pairs = [
            (t, part.view(t.shape).numpy()) for t, part in zip(tensors, parts, strict=True)
        ]

    def create_link(self):
        count = sum(tensor.numel() for tensor in self.weights.tensors.values())
        return torch.zeros(count, dtype=torch.float32).share_memory_()

    def send(self):
        for tensor, shared in self.pairs:
            shared[...] = tensor.cpu().numpy()

    def receive(self):
        for tensor, shared in self.pairs:
            tensor.copy_(torch.from_numpy(shared.copy()))


class Weightcast(Way):
    def __init__(self, weights, link=None):
        super().__init__(weights, link)
        if link is None:
            self.end = weightcast.Publisher(self.link, weights.tensors)
            self.send, self.flush = self.end.publish, self.end.flush
        else:
            self.end = weightcast.Subscriber(self.link, weights.tensors)
            self.receive = self.end.pull

    def create_link(self):
        return f"ways-{os.getpid()}"

    def close(self):
        self.end.close()


BASELINE = "device-to-device copy"
WAYS = {
    BASELINE: FlatCopy,
    "weightcast": Weightcast,
    "_foreach_copy_": Foreach,
    "through the host, as UniLab": ThroughHost,
}


def timed(action, way):
    """The seconds until the call returned, and until its work was done."""
    way.weights.synchronize()
    start = time.perf_counter()
    action()
    returned = time.perf_counter()
    way.flush()
    return returned - start, time.perf_counter() - start


class Actor:
    """Lives in the other process. Its methods are called through a pipe."""

    def open(self, shapes, device, links):
        self.weights = Weights.zeros(shapes, device)
        self.ways = {label: WAYS[label](self.weights, link) for label, link in links.items()}

    def receive(self, label):
        return timed(self.ways[label].receive, self.ways[label])[1]

    def count_wrong(self, generation):
        return self.weights.count_wrong(generation)

    def close(self):
        """PyTorch frees a shared block only after its importers have let go."""
        while self.ways:
            self.ways.popitem()[1].close()


def serve(connection):
    torch.set_num_threads(1)
    actor = Actor()
    for method, *arguments in iter(connection.recv, None):
        connection.send(getattr(actor, method)(*arguments))


@contextlib.contextmanager
def start_actor():
    """Yields a function that calls a method of the actor. If that dies, the call raises."""
    context = torch.multiprocessing.get_context("spawn")
    connection, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(*request):
        connection.send(request)
        return connection.recv()

    yield ask
    connection.send(None)
    process.join()


def measure(ways, ask, rounds, seconds):
    """For each way, each round's (send returned, send done, receive done)."""
    samples = {label: [] for label in ways}
    deadline = time.monotonic() + seconds
    for number in range(-WARM_UP_ROUNDS, rounds):
        if number >= FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for label, way in ways.items():
            samples[label].append((*timed(way.send, way), ask("receive", label)))
    return {label: taken[WARM_UP_ROUNDS:] for label, taken in samples.items()}


def summarize(samples, baseline):
    medians = (statistics.median(column) * 1e6 for column in zip(*samples, strict=True))
    speeds = (sum(flat[1:]) / sum(own[1:]) for own, flat in zip(samples, baseline, strict=True))
    row = dict(zip(("thread_us", "send_us", "receive_us"), medians, strict=True))
    return row | {"speed": statistics.median(speeds), "rounds": len(samples)}


def compare(model, options, ask):
    shapes = read_shapes(options.program, model)
    weights = Weights.zeros(shapes, options.device)
    ways = {label: kind(weights) for label, kind in WAYS.items()}
    weights.synchronize()
    ask("open", shapes, options.device, {label: way.link for label, way in ways.items()})
    samples = measure(ways, ask, options.rounds, options.seconds)
    for generation, (label, way) in enumerate(ways.items(), start=1):
        weights.fill(generation)
        timed(way.send, way)
        ask("receive", label)
        row = {
            "table": "ways",
            "model": model,
            "way": label,
            "wrong": ask("count_wrong", generation),
        }
        print(json.dumps(row | summarize(samples[label], samples[BASELINE])), flush=True)
    ask("close")
    for way in ways.values():
        way.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="gpu_bench, which lists each model's tensors")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cuda:0", help="cpu tries the logic without a GPU")
    parser.add_argument("--rounds", type=int, default=301)
    parser.add_argument("--seconds", type=float, default=6, help="ends a model's rounds early")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with start_actor() as ask:
        for model in options.models:
            compare(model, options, ask)


if __name__ == "__main__":
    main()
