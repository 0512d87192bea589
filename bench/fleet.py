"""A learner, which is this process, and forked actors that every contender uses in turn."""

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from networks import Block, layout_of, skeleton
from peers import End, remove_openmp_file

PR_SET_PDEATHSIG = 1
PATIENCE_SECONDS = 300
DOZE_SECONDS = 0.0005  # for an actor to fall asleep once it has said that it will
MAX_ROUNDS = 1000
UNCACHED_BYTES = 256 << 20  # rewriting a larger model leaves the caches no different
# Contenders share one buffer to save memory. A smaller one they would keep warm for each other.
SHARED_BUFFER_BYTES = 64 << 20
BURSTS = 4


@dataclass
class Samples:
    """One contender's times in seconds, and the wrong elements that its actors found."""

    stalls: list = field(default_factory=list)
    latencies: list = field(default_factory=list)
    wrong: int = 0
    checks: int = 0
    slots: int = 0  # the most at the end of a burst


def is_last_round(done, spent, seconds):
    """At least three rounds, or two if the first took both the whole budget and five seconds."""
    if done == 1:
        return spent > max(seconds, 5)
    return done + 1 == MAX_ROUNDS or (done > 1 and spent > seconds)


class Actor:
    """What a forked actor does. Each method is a command from the learner."""

    def __init__(self, fleet, rank, pipe):
        self.fleet, self.rank, self.pipe = fleet, rank, pipe
        self.peers = fleet.peers

    def serve(self):
        """Ends the process without the exit handlers of what it inherited."""
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            while True:
                command, *arguments = self.pipe.recv()
                self.pipe.send(getattr(self, command)(*arguments))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def attach(self):
        self.block = Block(self.fleet.layout, self.fleet.learner.path_of(self.rank))
        for module in set(self.fleet.modules.values()):
            self.block.lend_to(module)
        for label, module in self.fleet.modules.items():
            self.peers[label].attach(End(module, self.block, rank=self.rank))
        remove_openmp_file()
        gc.freeze()

    def select(self, label, count):
        self.peers[label].select(count)

    def take(self, label):
        self.pipe.send(None)
        return self.peers[label].take()

    def check(self, label, version):
        if not self.peers[label].has_own_actors:
            self.peers[label].settle()
        return self.block.count_wrong(version)

    def keep_pulling(self, label):
        """Checking each version stands for acting on it."""
        poll, running, found = self.peers[label].poll, self.fleet.running, []
        self.pipe.send(None)
        while running[0]:
            if poll():
                found.append(self.block.count_wrong())
        return sum(found), len(found)


class Fleet(contextlib.ExitStack):
    """`kinds` maps labels to classes of Peer. Nothing outlives the `with` block."""

    def start(self, model, kinds, actors):
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm"))
        module = skeleton(model)
        self.layout, self.version, self.running = layout_of(module), 0, mmap.mmap(-1, 1)
        block, staging = Block(self.layout), Block(self.layout)
        self.learner = End(block.lend_to(module), block, Path(folder))
        self.callback(vars(self).pop, "learner")
        self.peers, self.modules, self.pipes, common = {}, {}, [], skeleton(model)
        self.callback(self.peers.clear)
        for label, kind in kinds.items():
            if block.bytes.nbytes < SHARED_BUFFER_BYTES:
                staging = Block(self.layout)
            self.peers[label] = kind(self.learner, staging, actors)
            self.callback(self.peers[label].close)
            if not kind.has_own_actors:
                self.modules[label] = skeleton(model) if kind.replaces_tensors else common
        gc.collect()
        gc.freeze()  # or a collection would charge one contender for everybody's objects
        self.callback(gc.unfreeze)
        for rank in range(actors):
            self.fork(rank)
        self.ask(range(actors), "attach")

    def fork(self, rank):
        ours, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            Actor(self, rank, theirs).serve()
        theirs.close()
        self.pipes.append(self.enter_context(ours))
        self.callback(os.waitpid, pid, 0)
        self.callback(os.kill, pid, signal.SIGKILL)

    def tell(self, ranks, *command):
        for rank in ranks:
            self.pipes[rank].send(command)

    def answers(self, ranks):
        for rank in ranks:
            if not self.pipes[rank].poll(PATIENCE_SECONDS):
                raise TimeoutError(f"actor {rank} has not answered in {PATIENCE_SECONDS} s")
        return [self.pipes[rank].recv() for rank in ranks]

    def ask(self, ranks, *command):
        self.tell(ranks, *command)
        return self.answers(ranks)

    def train(self):
        self.version += 1
        self.learner.block.fill(self.version)

    def turn(self, label, ranks):
        """One version to sleeping actors: the learner's stall, and the time until all have it."""
        peer = self.peers[label]
        if not peer.has_own_actors:
            self.ask(ranks, "take", label)
        time.sleep(DOZE_SECONDS)
        started = time.perf_counter()
        peer.publish()
        returned = time.perf_counter()
        usable = max(peer.arrivals() if peer.has_own_actors else self.answers(ranks))
        return returned - started, usable - started

    def check(self, label, ranks, samples):
        if self.peers[label].has_own_actors:
            self.peers[label].settle_actors(ranks)
        samples.wrong += sum(self.ask(ranks, "check", label, self.version))
        samples.checks += len(ranks)

    def warm_up(self, count):
        for label, peer in self.peers.items():
            forked = () if peer.has_own_actors else range(count)
            self.tell(forked, "select", label, count)
            peer.select(count)
            self.answers(forked)
            for _ in range(peer.warm_up):
                self.turn(label, range(count))

    def measure_delivery(self, count, seconds):
        """Rounds of one turn each. Actors check a turn by rota, and all check the last."""
        is_small = self.learner.block.bytes.nbytes < UNCACHED_BYTES
        self.warm_up(count)
        samples = {label: Samples() for label in self.peers}
        labels, ranks, order = list(samples), range(count), random.Random(0)
        started = time.perf_counter()
        for done in range(MAX_ROUNDS):
            is_last = is_last_round(done, time.perf_counter() - started, seconds)
            order.shuffle(labels)  # so that none always inherits the same one's cache
            for label in labels:
                if is_small or is_last:
                    self.train()
                stall, latency = self.turn(label, ranks)
                samples[label].stalls.append(stall)
                samples[label].latencies.append(latency)
                if is_small or is_last:
                    self.check(label, ranks if is_last else [done % count], samples[label])
            if is_last:
                break
        return samples

    def measure_contention(self, count, seconds):
        """The learner trains and publishes without a pause, and the actors never sleep."""
        self.warm_up(count)
        samples = {label: Samples() for label in self.peers}
        for _ in range(BURSTS):
            for label, found in samples.items():
                self.burst(label, range(count), seconds / BURSTS / len(samples), found)
        return samples

    def burst(self, label, ranks, seconds, samples):
        send = self.peers[label].send
        self.train()
        send()  # so that what the actors first find is whole
        self.running[0] = True
        self.ask(ranks, "keep_pulling", label)
        deadline, returned = time.perf_counter() + seconds, 0
        while returned < deadline:
            self.train()
            started = time.perf_counter()
            send()
            returned = time.perf_counter()
            samples.stalls.append(returned - started)
        samples.slots = max(samples.slots, self.peers[label].slots())
        self.running[0] = False
        for wrong, checks in self.answers(ranks):
            samples.wrong += wrong
            samples.checks += checks
