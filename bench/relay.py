"""Times weightcast.Relay against a bare torch.distributed.broadcast of one flat tensor, over Gloo.

The two take turns in the same processes. Each version differs from the last, and every host checks
every byte of it afterwards. A time runs from a barrier until the last rank is done. Bytes are those
that the last host's network interface received.

With --against, the relay of another build takes the place of the bare broadcast.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import hosts
import weightcast
from builds import import_build
from learners import LanguageModel, Policy
from networks import one_percent

WARM_UP = 3  # rounds, in which pages are first touched


class EveryByte:
    """A learner whose every byte changes between versions."""

    dtype = None

    def __init__(self, checkpoint):
        if not checkpoint:
            from huggingface_hub import hf_hub_download

            checkpoint = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
        self.weights = load_file(checkpoint)
        self.only = None

    def learn(self):
        for name in self.only or self.weights:
            self.weights[name].view(-1).view(torch.uint8).add_(1)


class OnePercent(EveryByte):
    """One that changes a hundredth of its bytes, and names those tensors."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.only = one_percent(self.weights)


LEARNERS = {
    "all": EveryByte,
    "only": OnePercent,
    "adamw": LanguageModel,
    "policy": lambda checkpoint: Policy(),
}


def timed(work, far):
    """Seconds, and the bytes that reached that host meanwhile if they can be counted."""
    dist.barrier()
    before = far.received_bytes() if far.holder else 0
    dist.barrier()
    started = time.perf_counter()
    work()
    times = torch.tensor([-started, time.perf_counter()], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)  # one machine, so one clock
    return times.sum().item(), far.received_bytes() - before if far.holder else 0


def checksum(tensors, dtype=None):
    total = 0
    for key in sorted(tensors):
        tensor = torch.from_dlpack(tensors[key])
        total = zlib.crc32(tensor.to(dtype).view(-1).view(torch.uint8).numpy(), total)
    return total


def from_rank_0(number):
    tensor = torch.tensor(number or 0)
    dist.broadcast(tensor, 0)
    return int(tensor)


def check_mirror(subscriber, learner):
    expected = from_rank_0(learner and checksum(learner.weights, learner.dtype))
    if learner:
        return
    with subscriber.snapshot() as snapshot:
        if checksum(snapshot) != expected:
            raise SystemExit(
                f"rank {dist.get_rank()} has wrong bytes in version {snapshot.version}"
            )


class Relayed:
    """A channel that one build of the package relays from rank 0 to the others."""

    def __init__(self, package, name, learner, stack):
        self.learner = learner
        if learner:
            publisher = package.Publisher(name, learner.weights, dtype=learner.dtype)
            self.publisher = stack.enter_context(publisher)
        self.step = stack.enter_context(package.Relay(name)).step
        self.step()
        self.subscriber = stack.enter_context(package.Subscriber(name))

    def publish(self, is_first):
        self.publisher.publish(only=None if is_first else self.learner.only)


def measure(learner, far, options):
    """The model's size, and for each round the time and the bytes of the relay and of its rival."""
    size = from_rank_0(
        learner and sum(t.to(learner.dtype).nbytes for t in learner.weights.values())
    )
    pairs = []
    with contextlib.ExitStack() as stack:
        channels = [Relayed(weightcast, "bench", learner, stack)]
        if options.against:
            channels.append(Relayed(import_build(options.against), "other", learner, stack))
        flat = torch.ones(size, dtype=torch.uint8)
        rival = channels[1].step if options.against else lambda: dist.broadcast(flat, 0)
        for turn in range(WARM_UP + options.rounds):
            if learner:
                learner.learn()
                for channel in channels:
                    channel.publish(is_first=turn == 0)
            order = 1 if turn % 2 else -1
            pairs.append([timed(work, far) for work in (channels[0].step, rival)[::order]][::order])
            for channel in channels:
                check_mirror(channel.subscriber, learner)
    return size, pairs[WARM_UP:]


def report(host, size, pairs, rival):
    network = "network namespaces" if host.holder else "loopback"
    print(f"{host.count} hosts on {network}, {size / 1e6:.4g} MB, {len(pairs)} rounds, none wrong")
    for label, rounds in zip(("relay", rival), zip(*pairs, strict=True), strict=True):
        seconds, received = map(statistics.median, zip(*rounds, strict=True))
        traffic = f"{received / 1e6:10.2f} MB received" if host.holder else ""
        print(f"{label:<16}{seconds * 1e3:9.1f} ms{size / seconds / 1e9:8.2f} GB/s{traffic}")
    low, middle, high = statistics.quantiles([other[0] / relay[0] for relay, other in pairs], n=4)
    print(f"relay's speed over {rival}: {middle:.2f} (quartiles {low:.2f} to {high:.2f})")
    if host.holder:
        shares = [relay[1] / other[1] for relay, other in pairs]
        share = statistics.median(shares)
        print(
            f"relay's bytes over {rival}: {share:.2%}, or {1 / share:.1f} times fewer "
            f"(at worst {max(shares):.2%})"
        )


def run_rank(rank, cluster, meeting, loaded, options):
    host = cluster[rank]
    torch.set_num_threads(1)
    learner = LEARNERS[options.change](options.checkpoint) if rank == 0 else None
    loaded.wait()  # a download needs the machine's own network, and may outlast Gloo's timeout
    host.enter()
    host.join(meeting)
    size, pairs = measure(learner, cluster[-1], options)
    if rank == 0:
        report(host, size, pairs, "other build" if options.against else "bare broadcast")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        help="a .safetensors file (distilgpt2's), or for adamw a model (SmolLM2-135M-Instruct)",
    )
    parser.add_argument("--change", choices=LEARNERS, default="all", help="what a version changes")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--rate", help="caps each host's link, such as 1gbit; needs namespaces")
    parser.add_argument("--against", type=Path, help="a folder with another build of the package")
    options = parser.parse_args()
    if not (2 <= options.hosts <= 254 and options.rounds >= 2):
        parser.error("it takes 2 to 254 hosts, and at least 2 rounds")
    with hosts.cluster(options.hosts) as cluster, tempfile.TemporaryDirectory() as folder:
        if options.rate and not cluster[0].holder:
            parser.error("--rate needs network namespaces, which are not permitted here")
        for host in cluster if options.rate else ():
            host.limit_rate(options.rate)
        loaded = torch.multiprocessing.get_context("spawn").Barrier(options.hosts)
        arguments = (cluster, Path(folder, "meeting"), loaded, options)
        torch.multiprocessing.spawn(run_rank, arguments, options.hosts)


if __name__ == "__main__":
    main()
