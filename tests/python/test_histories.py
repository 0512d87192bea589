"""Seeded histories of publishes, restarts, pulls and whatever an actor does in between.

After every pull, the actor must hold that version. Any call may be cut short by an exception, after
which the subscriber must not claim a version that the actor lacks. A failure names its seed, and
prints the history up to that point.
"""

import contextlib
import inspect
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightcast
from layers import Cached, Doubled, Hooked

PACKAGE = str(Path(weightcast.__file__).parent)
SEEDS, STEPS = 24, 100
PLAIN = [lambda: nn.Linear(4, 4), lambda: nn.BatchNorm1d(4), lambda: nn.LayerNorm(4)]
WITH_LOAD_CODE = [Hooked, Cached, Doubled]
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)


class Interrupt(KeyboardInterrupt):
    pass


class HandlerError(Exception):
    pass


@contextlib.contextmanager
def raising_after(count, error):
    """Raises at one of the points in weightcast where Python would run a signal handler, which are
    the start of a function and the return from C."""

    def profile(frame, event, _):
        nonlocal count
        is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            count -= 1
            if count == 0:
                print(f"  cut short in {frame.f_code.co_name}, line {frame.f_lineno}")
                raise error

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class History:
    """The moves that do not depend on what the actor is.

    Attributes:
        published: The state of each version, by its number.
        is_clean: Only pulls into the actor have run since the last one that ended.
    """

    def __init__(self, name, seed):
        torch.manual_seed(seed)
        self.name, self.random = name, random.Random(seed)
        self.published, self.version, self.order, self.is_clean = {}, 0, None, False
        self.memory = "host"

    def attempt(self, call):
        """Gives None if the call was cut short, as about one in four is."""
        count = int(2 ** self.random.uniform(0, 9)) if self.random.random() < 0.4 else -1
        error = self.random.choice([Interrupt, HandlerError])
        with contextlib.suppress(error), raising_after(count, error):
            return call()
        return None

    # The learner's moves.

    def source(self):
        """None for the publisher's own weights."""
        state = self.learner_state()
        return self.order and {key: state[key] for key in self.order}

    def send(self, keys, source, **options):
        self.attempt(lambda: self.publisher.publish(source, **options))
        self.publisher.flush()
        if (version := self.publisher.version) > self.version:
            state = {key: value.clone() for key, value in self.learner_state().items()}
            changed = {key: state[key] for key in keys or state}
            self.published[version] = self.published.get(self.version, {}) | changed
            self.version = version

    def publish(self):
        self.train()
        keep = self.random.random() < 0.3
        self.send(None, self.source(), keep=keep)
        for version in self.publisher.kept[:-3]:
            self.publisher.release(version)

    def publish_some(self):
        self.train()
        only = self.random.sample(list(self.learner_state()), 2)
        self.send(self.with_ties(only), self.source(), only=only)

    def stream(self):
        self.train()
        self.send(None, iter(self.learner_state().items()))

    def publish_until_done(self):
        before = self.version
        while self.version == before:
            self.publish()

    def restart(self):
        """The successor stores the same tensors in another order."""
        self.publisher.close()
        self.order = self.random.sample(keys := list(self.learner_state()), len(keys))
        self.publisher = weightcast.Publisher(self.name, self.source(), memory=self.memory)
        self.publish_until_done()

    # The subscriber's moves.

    def some_version(self):
        return self.random.choice([*self.publisher.kept, self.version])

    def pull_into_actor(self, expected, weights, version):
        number = self.attempt(lambda: self.subscriber.pull(weights, version=version))
        if number is not None:
            assert number == self.subscriber.held.number == expected
            self.is_clean = True
        if self.is_clean and (held := self.subscriber.held.number):
            self.check(self.actor, self.published[held])

    def pull(self):
        self.pull_into_actor(self.version, None, None)

    def pull_by_number(self):
        self.pull_into_actor(version := self.some_version(), None, version)

    def pull_into_own_weights(self):
        self.pull_into_actor(version := self.some_version(), self.actor, version)

    def read(self):
        version, self.is_clean = self.some_version(), False
        made = self.attempt(lambda: self.subscriber.read(self.like(), version=version))
        if made is not None:
            self.check(made, self.published[version])

    def snapshot(self):
        version = self.some_version()
        snapshot = self.attempt(lambda: self.subscriber.snapshot(version=version))
        if snapshot is not None:
            with snapshot:
                got = {key: torch.from_dlpack(view).cpu() for key, view in snapshot.items()}
                torch.testing.assert_close(got, self.published[version], rtol=0, atol=0)

    def run(self, learner, actor, actor_moves, **options):
        moves = [self.publish, self.publish_some] * 3 + [self.stream, self.restart]
        moves += [self.pull] * 10 + [self.pull_by_number, self.pull_into_own_weights] * 2
        moves += [self.read, self.snapshot, *actor_moves]
        self.publisher = weightcast.Publisher(self.name, learner, memory=self.memory)
        try:
            with weightcast.Subscriber(self.name, actor, **options) as self.subscriber:
                for move in self.publish_until_done, *self.random.choices(moves, k=STEPS):
                    print(move.__name__)
                    self.is_clean &= move not in actor_moves
                    move()
                self.attempt = lambda call: call()
                self.pull()
            self.check(self.actor, self.published[self.version])
        finally:
            self.publisher.close()


class ModuleHistory(History):
    """The first and last layers are linear, and their weights are tied in the learner or not."""

    def __init__(self, name, seed):
        super().__init__(name, seed)
        kinds = PLAIN + WITH_LOAD_CODE * (seed % 2)
        self.kinds = [PLAIN[0], *self.random.choices(kinds, k=3), PLAIN[0]]
        self.is_tied = self.random.random() < 0.5
        self.learner, self.actor = self.fresh(self.is_tied), self.like()

    def fresh(self, is_tied):
        model = nn.Sequential(*(kind() for kind in self.kinds)).eval()
        if is_tied:
            model[-1].weight = model[0].weight
        return model

    def like(self):
        return self.fresh(False)

    def wrap(self, model):
        """Another view of the same layers, with wrappers here and there."""
        wrappers = [lambda module: module, checkpoint_wrapper, nn.DataParallel]
        layers = nn.Sequential(*(self.random.choice(wrappers)(layer) for layer in model))
        return self.random.choice(wrappers)(layers)

    def learner_state(self):
        return self.learner.state_dict()

    def train(self):
        """Now and then the learner gets a new parameter, or new memory for one."""
        if self.random.random() < 0.2:
            self.learner[0].bias = nn.Parameter(torch.empty(4))
        if self.random.random() < 0.2:
            self.learner[-1].bias.data = torch.empty(4)
        for tensor in (*self.learner.parameters(), *self.learner.buffers()):
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def with_ties(self, keys):
        tied = ["0.weight", "4.weight"]
        return keys + tied if self.is_tied and set(tied).intersection(keys) else keys

    def check(self, model, state):
        """It computes what a fresh model does after `load_state_dict`."""
        expected = self.fresh(False)
        expected.load_state_dict({key: value.clone() for key, value in state.items()})
        torch.testing.assert_close(model(INPUTS), expected(INPUTS), rtol=0, atol=0)

    def pull_into_actor(self, expected, weights, version):
        if self.actor[-1].weight is self.actor[0].weight and not self.is_tied:
            before = [tensor.clone() for tensor in self.actor.parameters()]
            with pytest.raises(weightcast.MismatchError, match="tied"):
                self.subscriber.pull(weights, version=version)
            assert all(map(torch.equal, self.actor.parameters(), before))
            self.untie()
        super().pull_into_actor(expected, weights, version)

    # The actor's moves.

    def write(self):
        self.random.choice(list(self.actor.parameters())).add_(1)

    def load(self):
        self.actor.load_state_dict(self.fresh(False).state_dict())

    def fused_step(self):
        parameter = self.random.choice(list(self.actor.parameters()))
        parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW([parameter], lr=0.5, fused=True).step()
        parameter.grad = None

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


@pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_after_every_pull_the_actor_computes_that_version(name, seed, copies):
    history = ModuleHistory(name, seed)
    moves = [history.assign, history.convert, history.to_empty, history.update_statistics]
    moves += [history.tie, history.untie]
    moves += [history.write, history.load, history.fused_step] if copies else []
    autocast = torch.autocast("cpu", torch.bfloat16)
    with torch.no_grad(), autocast if history.random.random() < 0.5 else contextlib.nullcontext():
        history.run(history.wrap(history.learner), history.wrap(history.actor), moves, copy=copies)


class Negated(nn.Linear):
    """Negates its weight in the state that it loads, and now and then keeps that tensor."""

    def __init__(self):
        super().__init__(4, 4)
        self.kept = []

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        weight = state[prefix + "weight"].neg_()
        if torch.rand(()) < 0.1 and not metadata.get("assign_to_params_buffers"):
            self.kept.append((weight, weight.clone()))
        assert all(torch.equal(*pair) for pair in self.kept)
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


@pytest.mark.parametrize("seed", range(0, SEEDS // 2, 2))
def test_temporary_tensors_that_are_used_again_bring_each_version(name, seed):
    history = ModuleHistory(name, seed)
    history.kinds[2] = Negated
    history.learner, history.actor = history.fresh(history.is_tied), history.like()
    moves = [history.assign, history.convert, history.to_empty, history.update_statistics]
    with torch.no_grad():
        history.run(history.learner, history.actor, [*moves, history.tie, history.write])


class TensorHistory(History):
    """Tensors of one shape, so that only their values tell them apart. No kernel of PyTorch's runs
    on the actor's, which may therefore be on the simulator."""

    def __init__(self, name, seed, make, container, memory):
        super().__init__(name, seed)
        self.make, self.container, self.memory = make, container, memory
        self.learner = {key: torch.zeros(5) for key in "abcd"}
        self.actor = self.like()

    def like(self):
        return self.container({key: self.make(np.zeros(5, np.float32)) for key in self.learner})

    def learner_state(self):
        return self.learner

    def train(self):
        if self.random.random() < 0.2:
            self.learner[self.random.choice(list(self.learner))] = torch.empty(5)
        for tensor in self.learner.values():
            tensor.uniform_()

    def with_ties(self, keys):
        return keys

    def check(self, weights, state):
        got = {key: torch.as_tensor(weights[key]).detach().cpu() for key in state}
        torch.testing.assert_close(got, state, rtol=0, atol=0)

    def replace(self):
        key = self.random.choice(list(self.learner))
        self.actor[key] = self.like()[key]

    def swap(self):
        first, second = self.random.sample(list(self.learner), 2)
        self.actor[first], self.actor[second] = self.actor[second], self.actor[first]


class LockedHistory(TensorHistory):
    def replace(self):
        with self.actor.unlock_():
            super().replace()

    def swap(self):
        with self.actor.unlock_():
            super().swap()


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_a_locked_tensordict_holds_each_version(name, seed):
    from tensordict import TensorDict

    history = LockedHistory(name, seed, torch.tensor, lambda d: TensorDict(d).lock_(), "host")
    history.run(history.learner, history.actor, [history.replace, history.swap])


def inference_tensor(array):
    with torch.inference_mode():
        return torch.tensor(array)


@pytest.mark.parametrize("make", [np.array, inference_tensor], ids=["numpy", "inference"])
@pytest.mark.parametrize("form", [lambda w: w, lambda w: lambda: w], ids=["dict", "function"])
@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_tensors_without_counters_hold_each_version(name, seed, make, form):
    history = TensorHistory(name, seed, make, dict, "host")
    history.run(history.learner, form(history.actor), [history.replace, history.swap])


@pytest.mark.parametrize("copies", [True, False], ids=["copy", "zero-copy"])
@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_parameters_beside_the_slots_hold_each_version(name, seed, place, copies):
    history = TensorHistory(name, seed, place.tensor, nn.ParameterDict, place.device)
    history.run(history.learner, history.actor, [history.replace, history.swap], copy=copies)
