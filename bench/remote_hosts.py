"""Eight hosts follow one learner through S3, in a quiet run and in a troubled one.

The learner keeps in step with four healthy hosts. In the troubled run, of the other four one joins
late, one gets 20 Mbit/s, one is cut off for a while, and one is killed and restarted. Every host
checks every byte of every version that it gets. A latency runs from the start of a publish until a
healthy host's actor has the version.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
import zlib
from typing import NamedTuple

import numpy as np

import hosts
import servers
import weightcast

HEALTHY = 4
LATE, SLOW, CUT_OFF, KILLED = range(HEALTHY, HEALTHY + 4)
CHANGED_SHARE = 0.015
PATIENCE = 120  # seconds

_context = multiprocessing.get_context("spawn")
_jobs = itertools.count()


class Job(NamedTuple):
    remote: str
    environment: dict[str, str]
    elements: int
    versions: int
    period: float  # seconds from one publish to the next, or more if the healthy hosts are slower


class Outcome(NamedTuple):
    latencies: list[float]  # of the healthy hosts, in seconds
    last: list[tuple[int, int]]  # each host's last version, and the checksum of its weights
    published: tuple[int, int]  # the same for the learner
    counts: list[int]  # how many versions each host has got
    sent_bytes: int  # by the learner's network interface


def _enter(host, job):
    os.environ.clear()
    os.environ.update(job.environment)
    host.enter()


def _act(host, job, role, results):
    _enter(host, job)
    weights, latencies = {"w": np.zeros(job.elements, np.float16)}, []
    with weightcast.Subscriber("policy", weights, remote=job.remote, role=role) as sub:
        for _ in sub.follow(wait=True):
            latencies.append(time.monotonic() - sub.held.meta["time"])
            if zlib.crc32(weights["w"]) != sub.held.meta["crc"]:
                raise SystemExit(f"host {host.rank} has wrong bytes in version {sub.held.number}")
        results.send((latencies[1:], (sub.held.number, zlib.crc32(weights["w"]))))


def _learn(host, job, healthy_count, steps):
    """It says when each version is about to be made, and waits to be told to go on."""
    _enter(host, job)
    random = np.random.default_rng(0)
    weights = {"w": random.normal(0, 0.02, job.elements).astype(np.float16)}
    with weightcast.Publisher("policy", weights, remote=job.remote) as pub:
        pub.wait_for_readers(healthy_count, PATIENCE, role="healthy")
        for _ in range(job.versions):
            steps.send(None)
            steps.recv()
            changed = random.integers(job.elements, size=int(CHANGED_SHARE * job.elements))
            weights["w"].view(np.uint16)[changed] ^= 1
            crc, started = zlib.crc32(weights["w"]), time.monotonic()
            number = pub.publish(meta={"crc": crc, "time": started})
            pub.wait_for_readers(healthy_count, PATIENCE, role="healthy")
            time.sleep(max(0, started + job.period - time.monotonic()))
    steps.send((int(number), crc))


class _Process:
    def __init__(self, stack, function, *arguments):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=function, args=(*arguments, theirs))
        self.process.start()
        theirs.close()
        stack.callback(self.kill)

    def receive(self):
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError("a host is stuck")
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


def run(cluster, s3, *, host_count=8, troubled=False, elements=4 << 20, versions=60, period=0.2):
    """Runs one job. The cluster's first two hosts are those of the learner and of S3."""
    job = Job(s3.remote(f"job{next(_jobs)}"), s3.environment(), elements, versions, period)
    learners_host, actors_hosts = cluster[0], cluster[2 : 2 + host_count]
    healthy_count = min(host_count, HEALTHY)
    with contextlib.ExitStack() as stack:

        def start(i):
            role = "healthy" if i < HEALTHY else "other"
            actors[i] = _Process(stack, _act, actors_hosts[i], job, role)

        def kill():
            actors[KILLED].kill()

        actors, events = {}, {}
        if troubled:
            actors_hosts[SLOW].limit_download("20mbit")
            stack.callback(actors_hosts[SLOW].limit_download, None)
            events = {
                versions * 1 // 6: lambda: actors_hosts[CUT_OFF].set_link(False),
                versions * 2 // 6: kill,
                versions * 3 // 6: lambda: start(LATE),
                versions * 4 // 6: lambda: start(KILLED),
                versions * 5 // 6: lambda: actors_hosts[CUT_OFF].set_link(True),
            }
        for i in range(host_count):
            if not (troubled and i == LATE):
                start(i)
        before = learners_host.sent_bytes()
        learner = _Process(stack, _learn, learners_host, job, healthy_count)
        for version in range(versions):
            learner.receive()
            events.get(version, lambda: None)()
            learner.pipe.send(None)
        published = learner.receive()
        sent_bytes = learners_host.sent_bytes() - before
        latencies, last = zip(*(actors[i].receive() for i in range(host_count)), strict=True)
    healthy = list(itertools.chain(*latencies[:HEALTHY]))
    return Outcome(healthy, list(last), published, [len(x) + 1 for x in latencies], sent_bytes)


@contextlib.contextmanager
def cluster_with_s3(actor_count):
    """Yields the hosts, of which the second runs S3, and that server."""
    with hosts.cluster(2 + actor_count) as cluster, contextlib.ExitStack() as stack:
        if not cluster[0].holder:
            raise servers.UnavailableError(
                "servers need network namespaces, which are not permitted"
            )
        with servers.network(cluster[1].holder):
            s3 = stack.enter_context(servers.s3(cluster[1].address))
        yield cluster, s3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of one quiet and one troubled run")
    parser.add_argument("--elements", type=int, default=16 << 20, help="of float16")
    parser.add_argument("--period", type=float, default=0.5, help="seconds between versions")
    options = parser.parse_args()
    sizes = {"elements": options.elements, "period": options.period}
    with cluster_with_s3(8) as (cluster, s3):
        outcomes = {
            "one host": [run(cluster, s3, host_count=1, **sizes)],
            "quiet": [],
            "troubled": [],
        }
        for _ in range(options.rounds):
            outcomes["quiet"].append(run(cluster, s3, **sizes))
            outcomes["troubled"].append(run(cluster, s3, troubled=True, **sizes))
    medians = {}
    for label, runs in outcomes.items():
        if any(last != each.published for each in runs for last in each.last):
            raise SystemExit(f"in a run with {label}, a host has not ended on the last version")
        medians[label] = statistics.median(x for each in runs for x in each.latencies)
        sent = statistics.median(each.sent_bytes for each in runs)
        print(
            f"{label:<10}{medians[label] * 1e3:7.1f} ms{sent / 1e6:8.1f} MB uploaded; "
            f"versions that each host got: {runs[-1].counts}"
        )
    print(f"troubled latency over quiet: {medians['troubled'] / medians['quiet']:.2f}")


if __name__ == "__main__":
    main()
