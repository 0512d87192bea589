"""The policy's way through a relay over Gloo, from the publish until the last host has pulled it.

Each host has two processes: a rank of the relay in `run`, and the learner or an actor. The latter
also do the reference, which copies the weights into one flat tensor, broadcasts that, and copies
them out. The learner takes a real training step before each version. The actors are already
waiting when a time begins, and all hosts share one machine and so one clock.
"""

import multiprocessing
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist

import hosts
import networks
import weightcast
from cases import Row
from learners import Policy

NAME = "policy"
WARM_UP = 3  # rounds, in which pages are first touched
QUIET_SECONDS = 0.02  # before and after each time, so that nothing else runs during it
PATIENCE = 120  # seconds


def relay(host: hosts.Host, meeting: Path) -> None:
    host.enter()
    host.join(meeting)
    with weightcast.Relay(NAME) as rank:
        try:
            rank.run()
        except weightcast.PeerLostError:  # the ranks are killed one after another
            return


def timed(work: Callable[[], object], tensors: list[torch.Tensor]) -> float:
    """Seconds from when rank 0 begins the work until the other ranks have all done theirs."""
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(QUIET_SECONDS)
    started = time.perf_counter()
    work()
    ended = time.perf_counter()
    time.sleep(QUIET_SECONDS)
    checksum = zlib.crc32(torch.cat([tensor.view(-1) for tensor in tensors]).numpy())
    reports = [(started, ended, checksum)] * dist.get_world_size()
    dist.all_gather_object(reports, reports[0])
    starts, ends, checksums = zip(*reports, strict=True)
    if len(set(checksums)) > 1:
        raise RuntimeError("the hosts have different weights")
    return float(max(ends[1:]) - starts[0])


def learn_or_act(host: hosts.Host, meeting: Path, rounds: int, results: SimpleQueue) -> None:
    host.enter()
    host.join(meeting)
    learner = Policy() if host.rank == 0 else None
    model = learner.model if learner else networks.policy()
    tensors = [parameter.detach() for parameter in model.parameters()]
    flat = torch.cat([tensor.view(-1) for tensor in tensors])
    parts = flat.split([tensor.numel() for tensor in tensors])
    parts = [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def bare() -> None:
        if learner:
            torch._foreach_copy_(parts, tensors)
        dist.broadcast(flat, 0)
        if not learner:
            torch._foreach_copy_(tensors, parts)

    with (weightcast.Publisher if learner else weightcast.Subscriber)(NAME, model) as end:
        relayed = end.publish if learner else lambda: (end.wait(timeout=PATIENCE), end.pull())
        times: tuple[list[float], list[float]] = [], []
        for _ in range(WARM_UP + rounds):
            for work, seconds in zip((relayed, bare), times, strict=True):
                if learner:
                    learner.learn()
                seconds.append(timed(work, tensors))
    if learner:
        results.put([seconds[WARM_UP:] for seconds in times])


def measure(host_count: int, rounds: int) -> list[list[float]]:
    context = multiprocessing.get_context("fork")  # so that PyTorch is imported only once
    results = context.SimpleQueue()
    with hosts.cluster(host_count) as cluster, tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=relay, args=(h, Path(folder, "ranks"))) for h in cluster]
        ends = [
            context.Process(target=learn_or_act, args=(h, Path(folder, "ends"), rounds, results))
            for h in cluster
        ]
        for process in ranks + ends:
            process.start()
        ends[0].join()
        for process in ranks + ends:
            process.kill()
            process.join()
    if results.empty():
        raise RuntimeError("the learner has failed")
    return results.get()


def rows(rounds: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    for host_count, far in (2, "another host"), (3, "two other hosts"):
        relayed, bare = measure(host_count, rounds)
        case = f"The policy, through a relay to {far}"
        yield Row(case, relayed, "A Gloo broadcast and two copies", bare, 2.5)
