"""Times weightcast.Relay against a bare torch.distributed.broadcast of one flat tensor, over Gloo.

The two take turns in the same processes. Each version differs from the last, and every host checks
every byte of it afterwards. A time runs from a barrier until the last rank is done. Bytes are those
that the last host's network interface received.
"""

import argparse
import itertools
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
from networks import one_percent

NAME = "bench"
WARM_UP = 3  # rounds, in which pages are first touched
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_PER_STEP = 64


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


class AdamW:
    """One that trains a language model in float32 at 1e-6, and publishes it as bfloat16."""

    dtype, only = torch.bfloat16, None

    def __init__(self, checkpoint):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        checkpoint = checkpoint or LANGUAGE_MODEL
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint).float()
        self.weights = {name: tensor.detach() for name, tensor in self.model.named_parameters()}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        text = (Path(__file__).parents[1] / "docs/internals/architecture.md").read_text()
        tokens = AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt").input_ids
        self.batches = itertools.cycle(tokens.split(TOKENS_PER_STEP, dim=1)[:-1])

    def learn(self):
        batch = next(self.batches)
        self.model(batch, labels=batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


LEARNERS = {"all": EveryByte, "only": OnePercent, "adamw": AdamW}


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


def measure(learner, far, rounds):
    """The model's size, and for each round the relay's and the bare broadcast's time and bytes."""
    publisher = learner and weightcast.Publisher(NAME, learner.weights, dtype=learner.dtype)
    size = from_rank_0(
        learner and sum(t.to(learner.dtype).nbytes for t in learner.weights.values())
    )
    flat = torch.ones(size, dtype=torch.uint8)
    pairs = []
    with weightcast.Relay(NAME) as relay:
        relay.step()
        contestants = [relay.step, lambda: dist.broadcast(flat, 0)]
        with weightcast.Subscriber(NAME) as subscriber:
            for turn in range(WARM_UP + rounds):
                if learner:
                    learner.learn()
                    publisher.publish(only=learner.only if turn else None)
                order = 1 if turn % 2 else -1
                pairs.append([timed(work, far) for work in contestants[::order]][::order])
                check_mirror(subscriber, learner)
    if publisher:
        publisher.close()
    return size, pairs[WARM_UP:]


def report(host, size, pairs):
    network = "network namespaces" if host.holder else "loopback"
    print(f"{host.count} hosts on {network}, {size / 1e6:.4g} MB, {len(pairs)} rounds, none wrong")
    for label, rounds in zip(("relay", "bare broadcast"), zip(*pairs, strict=True), strict=True):
        seconds, received = map(statistics.median, zip(*rounds, strict=True))
        traffic = f"{received / 1e6:10.2f} MB received" if host.holder else ""
        print(f"{label:<16}{seconds * 1e3:9.1f} ms{size / seconds / 1e9:8.2f} GB/s{traffic}")
    low, middle, high = statistics.quantiles([bare[0] / relay[0] for relay, bare in pairs], n=4)
    print(f"relay's speed over bare: {middle:.2f} (quartiles {low:.2f} to {high:.2f})")
    if host.holder:
        shares = [relay[1] / bare[1] for relay, bare in pairs]
        share = statistics.median(shares)
        print(
            f"relay's bytes over bare: {share:.2%}, or {1 / share:.1f} times fewer "
            f"(at worst {max(shares):.2%})"
        )


def run_rank(rank, cluster, meeting, loaded, options):
    host = cluster[rank]
    torch.set_num_threads(1)
    learner = LEARNERS[options.change](options.checkpoint) if rank == 0 else None
    loaded.wait()  # a download needs the machine's own network, and may outlast Gloo's timeout
    host.enter()
    host.join(meeting)
    size, pairs = measure(learner, cluster[-1], options.rounds)
    if rank == 0:
        report(host, size, pairs)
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
