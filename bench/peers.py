"""The ways to move weights that weight_sync.py compares. Another is a class and a row of PEERS."""

import os

import torch

import weightcast
from weightcast.compat import unilab


class Peer:
    """Moves one module's weights to another in this process, through shared memory.

    `source` and `destination` are their state dicts, which are built once and given to all.
    """

    def __init__(self, learner, actor):
        self.source, self.destination = learner.state_dict(), actor.state_dict()

    def send(self):
        raise NotImplementedError

    def receive(self):
        raise NotImplementedError

    def close(self):
        pass


class Weightcast(Peer):
    """publish() and pull() of bound dicts."""

    binds_modules = False
    copy = True

    def __init__(self, learner, actor):
        super().__init__(learner, actor)
        ends = (learner, actor) if self.binds_modules else (self.source, self.destination)
        name = f"bench-{os.getpid()}-{type(self).__name__}"
        self.publisher = weightcast.Publisher(name, ends[0])
        self.subscriber = weightcast.Subscriber(name, ends[1], copy=self.copy)
        self.send, self.receive = self.publisher.publish, self.subscriber.pull

    def close(self):
        self.subscriber.close()
        self.publisher.close()


class WeightcastModule(Weightcast):
    """The same, of bound modules."""

    binds_modules = True


class WeightcastZeroCopy(WeightcastModule):
    """The same with copy=False."""

    copy = False


class UniLab(Peer):
    """UniLab's own class, with its lock."""

    def __init__(self, learner, actor):
        super().__init__(learner, actor)
        self.sync = self.implementation().from_state_dict(self.source)

    @staticmethod
    def implementation():
        from uni_rl.ipc.weight_sync import SharedWeightSync

        return SharedWeightSync

    def send(self):
        self.sync.write_weights(self.source)

    def receive(self):
        self.sync.read_weights_into(self.destination)

    def close(self):
        self.sync.cleanup()


class DropIn(UniLab):
    """weightcast.compat.unilab in its place."""

    @staticmethod
    def implementation():
        return unilab.SharedWeightSync


class Foreach(Peer):
    """torch._foreach_copy_ into shared tensors and out again, which promises no consistency."""

    def __init__(self, learner, actor):
        super().__init__(learner, actor)
        self.sources = list(self.source.values())
        self.destinations = list(self.destination.values())
        # Slices of one block, since each shared tensor of its own would hold a descriptor.
        sizes = [-(-tensor.nbytes // 64) * 64 for tensor in self.sources]
        blocks = torch.zeros(sum(sizes), dtype=torch.uint8).share_memory_().split(sizes)
        self.shared = [
            block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).data
            for block, tensor in zip(blocks, self.sources, strict=True)
        ]

    def send(self):
        torch._foreach_copy_(self.shared, self.sources)

    def receive(self):
        torch._foreach_copy_(self.destinations, self.shared)


PEERS = {
    "weightcast": Weightcast,
    "weightcast, modules": WeightcastModule,
    "weightcast, copy=False": WeightcastZeroCopy,
    "compat.unilab": DropIn,
    "UniLab": UniLab,
    "_foreach_copy_": Foreach,
}
