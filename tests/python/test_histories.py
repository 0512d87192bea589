"""Seeded histories of publishes, pulls and whatever an actor does to its model in between.

After every pull, the actor must compute what a fresh model does after `load_state_dict`. A failure
names its seed, and prints the history up to that point.
"""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightcast
from layers import Cached, Doubled, Hooked

STEPS = 60
PLAIN = [lambda: nn.Linear(4, 4), lambda: nn.BatchNorm1d(4), lambda: nn.LayerNorm(4)]
WITH_LOAD_CODE = [Hooked, Cached, Doubled]
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)


class History:
    """The first and last layers are linear, and their weights are tied in the learner or not."""

    def __init__(self, seed, copies):
        torch.manual_seed(seed)
        self.random, self.copies = random.Random(seed), copies
        kinds = PLAIN + WITH_LOAD_CODE * (seed % 2)
        self.kinds = [PLAIN[0], *self.random.choices(kinds, k=3), PLAIN[0]]
        self.is_tied = self.random.random() < 0.5
        self.learner, self.actor = self.fresh(self.is_tied), self.fresh(False)
        self.published = {}

    def fresh(self, is_tied):
        model = nn.Sequential(*(kind() for kind in self.kinds)).eval()
        if is_tied:
            model[-1].weight = model[0].weight
        return model

    def wrap(self, model):
        """Another view of the same layers, with wrappers here and there."""
        wrappers = [lambda module: module, checkpoint_wrapper, nn.DataParallel]
        layers = nn.Sequential(*(self.random.choice(wrappers)(layer) for layer in model))
        return self.random.choice(wrappers)(layers)

    def state(self):
        return {key: value.clone() for key, value in self.learner.state_dict().items()}

    # The learner's moves.

    def train(self):
        for tensor in (*self.learner.parameters(), *self.learner.buffers()):
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def publish(self):
        self.train()
        self.version, self.published = self.publisher.publish(), self.state()

    def publish_some(self):
        self.train()
        state = self.state()
        keys = self.random.sample(list(state), 2)
        self.version = self.publisher.publish(only=keys)
        if self.is_tied and {"0.weight", "4.weight"}.intersection(keys):
            keys += "0.weight", "4.weight"
        self.published |= {key: state[key] for key in keys}

    # The actor's moves.

    def write(self):
        self.random.choice(list(self.actor.parameters())).add_(1)

    def load(self):
        self.actor.load_state_dict(self.fresh(False).state_dict())

    def assign(self):
        self.actor.load_state_dict(self.fresh(False).state_dict(), assign=True)

    def convert(self):
        self.actor.to(self.random.choice([torch.float16, torch.bfloat16])).to(torch.float32)

    def to_empty(self):
        self.actor.to_empty(device="cpu")
        for tensor in (*self.actor.parameters(), *self.actor.buffers()):
            tensor.data.fill_(7)

    def update_statistics(self):
        self.actor.train()(INPUTS)
        self.actor.eval()

    def tie(self):
        self.actor[-1].weight = self.actor[0].weight

    def untie(self):
        self.actor[-1].weight = nn.Parameter(torch.zeros(4, 4))

    def pull(self):
        if self.actor[-1].weight is self.actor[0].weight and not self.is_tied:
            before = [tensor.clone() for tensor in self.actor.parameters()]
            with pytest.raises(weightcast.MismatchError, match="tied"):
                self.subscriber.pull()
            assert all(map(torch.equal, self.actor.parameters(), before))
            self.untie()
        assert self.subscriber.pull() == self.version
        expected = self.fresh(False)
        expected.load_state_dict({key: value.clone() for key, value in self.published.items()})
        torch.testing.assert_close(self.actor(INPUTS), expected(INPUTS), rtol=0, atol=0)

    def run(self, name):
        moves = [self.publish, self.publish_some, self.assign, self.convert, self.to_empty]
        moves += [self.update_statistics, self.tie, self.untie]
        moves += [self.write, self.load] if self.copies else []
        moves += [self.publish, self.publish_some] * 2 + [self.pull] * 10
        autocast = torch.autocast("cpu", torch.bfloat16)
        with (
            weightcast.Publisher(name, self.wrap(self.learner)) as self.publisher,
            weightcast.Subscriber(name, self.wrap(self.actor), copy=self.copies) as self.subscriber,
            torch.no_grad(),
            autocast if self.random.random() < 0.5 else contextlib.nullcontext(),
        ):
            for move in self.publish, *self.random.choices(moves, k=STEPS), self.pull:
                print(move.__name__)
                move()


@pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])
@pytest.mark.parametrize("seed", range(24))
def test_after_every_pull_the_actor_computes_that_version(name, seed, copies):
    History(seed, copies).run(name)
