"""The ways to move weights through shared memory that the benchmarks compare."""

import itertools
import multiprocessing
import os
import queue
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import weightcast
from networks import Block
from weightcast.compat import unilab

_numbers = itertools.count()


def remove_openmp_file():
    """For a process that will be killed, and so would leave LLVM's OpenMP's file behind."""
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink(missing_ok=True)


@dataclass
class End:
    """The learner or an actor. Those in one process have no block, folder or rank."""

    module: torch.nn.Module
    block: Block | None = None
    folder: Path | None = None
    rank: int = 0

    def path_of(self, rank):
        """The file of an actor's block."""
        return self.folder / f"actor-{rank}"


class Peer:
    """One way. It is made at the learner and attached at an actor, there or after a fork.

    `source` and `destination` are their state dicts, built once. A subclass's line of
    documentation is printed as its settings. `staging` is a shared block for those that need one.
    """

    copies = True  # False: actors read the shared memory itself
    can_tear = False  # whether an actor may get parts of two versions
    replaces_tensors = False  # and so needs a module of its own
    has_own_actors = False
    warm_up = 1  # turns until it has touched each buffer that it rotates through
    footprint = 0  # in models, besides the learner's, the actors' and `staging`

    def __init__(self, learner, staging, actors=1):
        self.learner, self.staging = learner, staging
        self.source = learner.module.state_dict()
        self.bell = os.eventfd(0, os.EFD_SEMAPHORE)

    def attach(self, actor):
        self.actor, self.destination = actor, actor.module.state_dict()

    def select(self, count):
        """From now on only the first `count` actors take part. Each side calls it."""
        self.count = count

    def send(self):
        raise NotImplementedError

    def receive(self):
        raise NotImplementedError

    def publish(self):
        """Sends and wakes the actors. One system call does that for a way with no means to."""
        self.send()
        os.eventfd_write(self.bell, self.count)

    def take(self):
        """Sleeps until the next version, receives it, and returns when it became usable."""
        os.eventfd_read(self.bell)
        self.receive()
        return time.perf_counter()

    def poll(self):
        """Receives whatever is there without sleeping, and tells whether it may be new."""
        self.receive()
        return True

    def settle(self):
        """Puts what the actor sees into its block, where it is checked. This is never timed."""
        if not self.copies:
            held = self.actor.module.state_dict()
            torch._foreach_copy_(list(self.actor.block.tensors.values()), list(held.values()))

    def slots(self):
        """How many buffers it has just now."""
        return 1

    def buffer_bytes(self):
        """What lies between the learner's weights and the actors'."""
        return self.staging.bytes.nbytes

    def close(self):
        os.close(self.bell)


class Weightcast(Peer):
    """`publish`, then `wait` and `pull`, of bound dicts, with the default slots."""

    package = weightcast  # or another build of it
    binds_modules = False
    warm_up = 2
    footprint = 2
    subscriber = None
    version = 0

    def __init__(self, learner, staging, actors=1):
        super().__init__(learner, staging)
        self.name = f"bench-{os.getpid()}-{next(_numbers)}"
        weights = learner.module if self.binds_modules else self.source
        self.publisher = self.package.Publisher(self.name, weights)
        self.send = self.publish = self.publisher.publish

    def attach(self, actor):
        super().attach(actor)
        weights = actor.module if self.binds_modules or not self.copies else self.destination
        self.subscriber = self.package.Subscriber(self.name, weights, copy=self.copies)
        self.receive = self.subscriber.pull

    def take(self):
        self.subscriber.wait()
        self.receive()
        return time.perf_counter()

    def select(self, count):
        """An actor that joins catches up, or its first wait would end at an old version."""
        if self.subscriber and self.subscriber.version:
            self.receive()

    def poll(self):
        held, self.version = self.version, self.receive()
        return self.version != held

    def slots(self):
        return weightcast.stat(self.name).channel.slots

    def buffer_bytes(self):
        return weightcast.stat(self.name).host_bytes

    def close(self):
        if self.subscriber:
            self.subscriber.close()
        self.publisher.close()
        super().close()


class WeightcastModule(Weightcast):
    """The same, of bound modules."""

    binds_modules = True


class WeightcastZeroCopy(Weightcast):
    """`copy=False`: a pull puts another slot behind the module's parameters."""

    copies = False
    replaces_tensors = True


class UniLab(Peer):
    """`SharedWeightSync` with its lock. An actor that polls reads only when the version is new."""

    footprint = 1
    version = 0

    def __init__(self, learner, staging, actors=1):
        super().__init__(learner, staging)
        self.sync = self.implementation().from_state_dict(self.source)

    @staticmethod
    def implementation():
        from uni_rl.ipc.weight_sync import SharedWeightSync

        return SharedWeightSync

    def send(self):
        self.sync.write_weights(self.source)

    def receive(self):
        self.version = self.sync.read_weights_into(self.destination)

    def poll(self):
        return self.sync.version > self.version and super().poll()

    def buffer_bytes(self):
        return Path("/dev/shm", self.sync.name).stat().st_size

    def close(self):
        self.sync.cleanup()
        super().close()


class DropIn(UniLab):
    """weightcast.compat.unilab in its place."""

    @staticmethod
    def implementation():
        return unilab.SharedWeightSync


class Foreach(Peer):
    """Into shared tensors and out again, with lists built once and no lock."""

    can_tear = True

    def __init__(self, learner, staging, actors=1):
        super().__init__(learner, staging)
        self.sources, self.shared = list(self.source.values()), list(staging.tensors.values())

    def attach(self, actor):
        super().attach(actor)
        self.destinations = list(self.destination.values())

    def send(self):
        torch._foreach_copy_(self.shared, self.sources)

    def receive(self):
        torch._foreach_copy_(self.destinations, self.shared)


class TensorDictUpdate(Peer):
    """`update_` into a shared TensorDict and out again, all flat, locked and built once."""

    can_tear = True

    def __init__(self, learner, staging, actors=1):
        super().__init__(learner, staging)
        self.sources, self.shared = self.locked(self.source), self.locked(staging.tensors)

    @staticmethod
    def locked(tensors):
        from tensordict import TensorDict

        return TensorDict(dict(tensors), lock=True)

    def attach(self, actor):
        super().attach(actor)
        self.destinations = self.locked(self.destination)

    def send(self):
        self.shared.update_(self.sources)

    def receive(self):
        self.destinations.update_(self.shared)


class TorchRL(Peer):
    """`SharedMemWeightSyncScheme(atomic=True, sync=False)`, sending a TensorDict built once."""

    replaces_tensors = True

    def __init__(self, learner, staging, actors=1):
        from tensordict import TensorDict
        from torchrl.weight_update import SharedMemWeightSyncScheme

        super().__init__(learner, staging)
        self.sources = TensorDict(dict(self.source)).unflatten_keys(".").lock_()
        shared = TensorDict(dict(staging.tensors)).unflatten_keys(".").lock_()
        # Its own set-up gives each tensor a file, sends all those to each actor, and if atomic
        # clones them there. So it connects in place, to a block that the fork hands over.
        self.scheme = SharedMemWeightSyncScheme(atomic=False, sync=False)
        self.scheme.init_on_sender(
            params_map=dict.fromkeys(range(actors), shared), ctx=multiprocessing.get_context("fork")
        )
        transport = self.scheme.shared_transport
        transport.setup_connection_and_weights_on_sender = lambda: None
        transport.setup_connection_and_weights_on_receiver = lambda **_: shared
        self.scheme.connect()
        self.scheme.atomic = self.copies

    def attach(self, actor):
        self.actor, self.arrivals = actor, queue.SimpleQueue()
        scheme = self.scheme
        acknowledge = scheme._send_ack

        def note_arrival(message):
            usable = time.perf_counter()
            acknowledge(message)
            self.arrivals.put(usable)

        scheme._send_ack = note_arrival  # a thread of the scheme's does the receiving
        scheme.atomic = False
        scheme.init_on_receiver(model_id="policy", model=actor.module, worker_idx=actor.rank)
        scheme.connect(worker_idx=actor.rank)
        scheme.atomic = self.copies
        if self.copies:
            actor.block.lend_to(actor.module)

    def publish(self):
        self.scheme.send(self.sources, worker_ids=list(range(self.count)))

    def take(self):
        return self.arrivals.get()

    def close(self):
        self.scheme.shutdown()
        super().close()


class TorchRLInPlace(TorchRL):
    """`atomic=False`: actors run on the memory that the learner overwrites."""

    copies = False
    can_tear = True


class FlatCopy(Peer):
    """One `memcpy` of all the bytes into shared memory and one out. A limit, not a peer."""

    can_tear = True

    def send(self):
        np.copyto(self.staging.bytes, self.learner.block.bytes)

    def receive(self):
        np.copyto(self.actor.block.bytes, self.staging.bytes)
