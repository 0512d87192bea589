"""Checks `weightcast.Relay` over a real NCCL group, and with two ranks the loss of one.

Each rank is a process with a shared-memory folder of its own, as if on another host. NCCL is told
the same, so it lets two ranks share a GPU, and they talk over loopback. It prints rows for
check.py.
"""

import argparse
import json
import multiprocessing.connection
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import weightcast

NAME = "relayed"
VERSIONS = 20
TIMEOUT_SECONDS = 12  # must cover NCCL's start, too


def weights_of(version: int, device: str) -> dict[str, torch.Tensor]:
    return {"w": torch.arange(200_000, dtype=torch.int32, device=device) + version}


def put_row(table: str, what: str, **figures: float) -> None:
    print(json.dumps({"table": table, "what": what} | figures), flush=True)


def count_wrong(actor: weightcast.Subscriber, version: int, device: str) -> int:
    pulled = weights_of(0, device)
    actor.pull(pulled)
    return int((pulled["w"] != weights_of(version, device)["w"]).sum())


def lead(relay: weightcast.Relay, learner: weightcast.Publisher) -> None:
    seconds = []
    for version in range(2, VERSIONS + 1):
        learner.publish(weights_of(version, "cpu"))
        start = time.perf_counter()
        relay.step()
        seconds.append(time.perf_counter() - start)
    put_row("costs", "A step that forwards 800 kB", us=statistics.median(seconds) * 1e6)


def outlive_the_other(relay: weightcast.Relay) -> None:
    start = time.monotonic()
    try:
        relay.step()
    except weightcast.PeerLostError:
        seconds = time.monotonic() - start
    else:
        sys.exit("a step succeeded without the other rank")
    if seconds > 2 * TIMEOUT_SECONDS + 5:  # the wait, and then the most that an abort may take
        sys.exit(f"the loss was reported only after {seconds:.0f} s")
    put_row("costs", f"A step that lost a rank, with timeout={TIMEOUT_SECONDS}", us=seconds * 1e6)


def run_rank(rank: int, options: argparse.Namespace, folder: Path) -> None:
    (folder / str(rank)).mkdir()
    os.environ.update(WEIGHTCAST_DIR=str(folder / str(rank)), NCCL_HOSTID=f"host{rank}")
    device = options.device
    if device != "cpu":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(str(folder / "store"), options.ranks)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=options.ranks)
    # The learner's slots are on the host, so that on a GPU even rank 0 keeps a mirror.
    learner = weightcast.Publisher(NAME, weights_of(1, "cpu")) if rank == 0 else None
    if learner:
        learner.publish()
    weights_of(0, device)  # makes the context, which need not count towards the timeout
    store.set(f"ready {rank}", "")
    store.wait([f"ready {other}" for other in range(options.ranks)])

    timeout = None if device == "cpu" else TIMEOUT_SECONDS  # Gloo sees a death at once
    with weightcast.Relay(NAME, timeout=timeout) as relay:
        relay.step()
        if learner:
            lead(relay, learner)
        else:
            for _ in range(2, VERSIONS + 1):
                relay.step()
        with weightcast.Subscriber(NAME, device=device) as actor:
            route = actor.transport.route
            if device != "cpu" and route not in ("cuda", "cuda-mirror"):
                sys.exit(f"rank {rank}'s actor has no mirror on its GPU: {actor.transport}")
            what = f"Rank {rank}'s actor, by the route {route}"
            put_row("arrivals", what, wrong=count_wrong(actor, VERSIONS, device))
            if options.ranks == 1:
                learner.close()
                return
            relay.step()  # neither goes on until both have checked
            if learner:
                os.kill(os.getpid(), signal.SIGKILL)
            outlive_the_other(relay)
            what = "The mirror, after rank 0 was killed"
            put_row("arrivals", what, wrong=count_wrong(actor, VERSIONS, device))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, choices=[1, 2])
    parser.add_argument("--device", default="cuda", help="cpu tries the logic over Gloo")
    options = parser.parse_args()
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    context = multiprocessing.get_context("fork")  # CUDA has not begun, and PyTorch is imported
    with tempfile.TemporaryDirectory(dir=os.environ.get("WEIGHTCAST_DIR", "/dev/shm")) as folder:
        ranks = [
            context.Process(target=run_rank, args=(rank, options, Path(folder)))
            for rank in range(options.ranks)
        ]
        for process in ranks:
            process.start()
        running = {process.sentinel: process for process in ranks}
        while running and not any(process.exitcode == 1 for process in ranks):
            running.pop(multiprocessing.connection.wait(list(running))[0]).join()
        for process in running.values():  # which would wait long for the one that failed
            process.kill()
            process.join()
    ends = [process.exitcode for process in ranks]
    print(f"the ranks ended with {ends}")
    return 0 if ends in ([0], [-signal.SIGKILL, 0]) else 1


if __name__ == "__main__":
    sys.exit(main())
