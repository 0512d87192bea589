"""Times weightcast.Relay against a bare torch.distributed.broadcast of one flat tensor, over Gloo.

The two take turns in the same processes. Each version differs from the last, and every host checks
every byte of it afterwards. A time runs from a barrier until the last rank is done.
"""

import argparse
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

NAME = "bench"
WARM_UP = 3  # rounds, in which pages are first touched


def timed(work):
    dist.barrier()
    started = time.perf_counter()
    work()
    times = torch.tensor([-started, time.perf_counter()], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)  # one machine, so one clock
    return times.sum().item()


def checksum(tensors):
    total = 0
    for key in sorted(tensors):
        total = zlib.crc32(
            torch.from_dlpack(tensors[key]).view(-1).view(torch.uint8).numpy(), total
        )
    return total


def check_mirror(subscriber, weights):
    expected = torch.tensor(checksum(weights) if weights else 0)
    dist.broadcast(expected, 0)
    with subscriber.snapshot() as snapshot:
        if checksum(snapshot) != expected:
            raise SystemExit(
                f"rank {dist.get_rank()} has wrong bytes in version {snapshot.version}"
            )


def measure(host, path, rounds):
    weights = load_file(path) if host.rank == 0 else {}
    size = torch.tensor(sum(tensor.nbytes for tensor in weights.values()))
    dist.broadcast(size, 0)
    flat = torch.ones(int(size), dtype=torch.uint8)
    publisher = weightcast.Publisher(NAME, weights) if weights else None
    pairs = []
    with weightcast.Relay(NAME) as relay:
        relay.step()
        contestants = [relay.step, lambda: dist.broadcast(flat, 0)]
        with weightcast.Subscriber(NAME) as subscriber:
            for turn in range(WARM_UP + rounds):
                if publisher:
                    for tensor in weights.values():
                        tensor.view(-1).view(torch.uint8).add_(1)
                    publisher.publish()
                order = 1 if turn % 2 else -1
                pairs.append([timed(work) for work in contestants[::order]][::order])
                check_mirror(subscriber, weights)
    if publisher:
        publisher.close()
    return int(size), pairs[WARM_UP:]


def report(host, size, pairs):
    network = "network namespaces" if host.holder else "loopback"
    print(f"{host.count} hosts on {network}, {size / 1e6:.4g} MB, {len(pairs)} rounds, none wrong")
    for label, times in zip(("relay", "bare broadcast"), zip(*pairs, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{label:<16}{median * 1e3:9.1f} ms{size / median / 1e9:8.2f} GB/s")
    low, middle, high = statistics.quantiles([bare / relay for relay, bare in pairs], n=4)
    print(f"relay's speed over bare: {middle:.2f} (quartiles {low:.2f} to {high:.2f})")


def run_rank(rank, cluster, meeting, options):
    host = cluster[rank]
    host.enter()
    torch.set_num_threads(1)
    host.join(meeting)
    size, pairs = measure(host, options.checkpoint, options.rounds)
    if rank == 0:
        report(host, size, pairs)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a .safetensors file (distilgpt2's)")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--rate", help="caps each host's link, such as 1gbit; needs namespaces")
    options = parser.parse_args()
    if not (2 <= options.hosts <= 254 and options.rounds >= 2):
        parser.error("it takes 2 to 254 hosts, and at least 2 rounds")
    if not options.checkpoint:
        from huggingface_hub import hf_hub_download

        options.checkpoint = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with hosts.cluster(options.hosts) as cluster, tempfile.TemporaryDirectory() as folder:
        if options.rate and not cluster[0].holder:
            parser.error("--rate needs network namespaces, which are not permitted here")
        for host in cluster if options.rate else ():
            host.limit_rate(options.rate)
        arguments = (cluster, Path(folder, "meeting"), options)
        torch.multiprocessing.spawn(run_rank, arguments, options.hosts)


if __name__ == "__main__":
    main()
