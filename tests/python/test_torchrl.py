"""WeightcastSyncScheme in real multi-process collectors of the released TorchRL."""

import contextlib
import copy
import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import weightcast
from support import PATIENCE, assert_same, policy

pytestmark = pytest.mark.heavy


class Reporter(nn.Module):
    """Acts at random, and reports its weights as it finds them in the course of one call."""

    def __init__(self, value=1.0):
        super().__init__()
        self.first, self.last = nn.Linear(3, 1), nn.Linear(300, 300)
        self.shared = self.first
        self.register_buffer("hidden", torch.zeros(1), persistent=False)
        set_all(self, value)

    def forward(self, observation):
        early = self.first.bias.clone()
        time.sleep(0.0005)  # room for an update that did not wait for the call
        seen = torch.cat([early, self.last.weight[-1, -1:], self.shared.bias, self.hidden])
        return torch.rand(1), seen


@torch.no_grad()
def set_all(module, value):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.fill_(value)


def make_policy():
    from tensordict.nn import TensorDictModule

    return TensorDictModule(Reporter(), in_keys=["observation"], out_keys=["action", "seen"])


def make_env():
    from torchrl.envs import GymEnv

    return GymEnv("Pendulum-v1")


def make_scheme(**options):
    from weightcast.compat.torchrl import WeightcastSyncScheme

    return WeightcastSyncScheme(**options)


@contextlib.contextmanager
def collecting(kind, scheme, **options):
    import torchrl.collectors

    collector = getattr(torchrl.collectors, kind)(
        [make_env] * 2, frames_per_batch=8, weight_sync_schemes={"policy": scheme}, **options
    )
    try:
        yield collector
    finally:
        collector.shutdown()


def seen(batch):
    return batch["seen"].unique().tolist()


def test_workers_get_each_update_and_nothing_between(shared_folder):
    from tensordict import TensorDict

    model, scheme = make_policy(), make_scheme()
    name = scheme.name
    with collecting("MultiSyncCollector", scheme, policy=model, track_policy_version=True) as c:
        batches = iter(c)
        assert seen(next(batches)) == [1]
        set_all(model, 2)
        assert seen(next(batches)) == [1]
        c.update_policy_weights_()
        batch = next(batches)
        assert seen(batch) == [2]
        assert batch["next", "policy_version"].unique().tolist() == [1]

        other = copy.deepcopy(model)
        set_all(other, 3)
        c.update_policy_weights_(other)
        assert seen(next(batches)) == [3]
        set_all(other, 4)
        c.update_policy_weights_(TensorDict.from_module(other).data.clone())  # which has no ties
        assert seen(next(batches)) == [4]
        set_all(other, 5)
        c.update_policy_weights_(other.state_dict())  # which lacks the hidden buffer
        assert next(batches)["seen"].reshape(-1, 4).unique(dim=0).tolist() == [[5, 5, 5, 4]]

        with pytest.raises(weightcast.InvalidError, match="the same weights"):
            c.update_policy_weights_(worker_ids=[0])
        with pytest.raises(weightcast.MismatchError, match=r"last\.bias.*float32\[2\]"):
            c.update_policy_weights_({"module.last.bias": torch.zeros(2)})
    del c, batches
    gc.collect()
    assert not [file for file in os.listdir(shared_folder) if name in file]


def test_no_policy_call_sees_two_versions_while_updates_pour_in():
    model, values = make_policy(), set()
    scheme = make_scheme(sync=False)
    with collecting("MultiAsyncCollector", scheme, policy_factory=make_policy) as collector:
        with pytest.raises(weightcast.InvalidError, match="pass it the weights"):
            collector.update_policy_weights_()
        value, deadline = 1, time.monotonic() + PATIENCE
        for batch in collector:
            assert (batch["seen"] == batch["seen"][..., :1]).all()
            values.update(seen(batch))
            if len(values) >= 60:
                break
            assert time.monotonic() < deadline
            for _ in range(10):
                set_all(model, value := value + 1)
                collector.update_policy_weights_(model)
                time.sleep(0.0005)


def test_without_a_collector():
    learner, worker = policy(0), policy(1)
    sender = make_scheme(sync=False)
    sender.init_on_sender(model=learner, num_workers=1)
    receiver = pickle.loads(pickle.dumps(sender))
    receiver.init_on_receiver(model_id="policy", model=worker, worker_idx=0)
    sender.connect()
    receiver.connect(worker_idx=0)
    assert_same(worker, learner)
    assert receiver.receive(timeout=0) is None
    learner.load_state_dict(policy(2).state_dict())
    sender.send()
    assert receiver.receive() is not None
    assert_same(worker, policy(2))
    sender.shutdown()
    receiver.shutdown()


def test_a_workers_load_hooks_run():
    def model():
        layer = nn.Linear(2, 2)
        layer.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cache", m.bias.tolist()))
        return layer

    learner, worker = model(), model()
    sender = make_scheme(sync=False)
    sender.init_on_sender(model=learner, num_workers=1)
    receiver = pickle.loads(pickle.dumps(sender))
    receiver.init_on_receiver(model_id="policy", model=worker, worker_idx=0)
    sender.connect()
    receiver.connect(worker_idx=0)
    set_all(learner, 2)
    sender.send()
    receiver.receive()
    assert worker.cache == [2, 2]
    sender.shutdown()
    receiver.shutdown()


def test_a_further_subscriber_does_not_stand_in_for_a_worker():
    learner = policy(0)
    sender = make_scheme(timeout=0.3)
    sender.init_on_sender(model=learner, num_workers=1)
    sender.connect()

    def evaluate():
        return next(version for version in evaluator.follow(wait=True) if version == 2)

    with weightcast.Subscriber(sender.name, policy(1)) as evaluator, ThreadPoolExecutor() as thread:
        evaluated = thread.submit(evaluate)
        with pytest.raises(weightcast.TimeoutError, match="torchrl-worker"):
            sender.send()
        evaluated.result(PATIENCE)
    sender.shutdown()


def test_a_collector_takes_a_scheme_that_was_given_a_params_map():
    from tensordict import TensorDict

    model, scheme = make_policy(), make_scheme()
    set_all(model, 2)
    weights = TensorDict.from_module(model).data
    scheme.init_on_sender(params_map={1: weights.clone(), 0: weights})
    with collecting("MultiSyncCollector", scheme, policy_factory=make_policy) as collector:
        batches = iter(collector)
        assert seen(next(batches)) == [2]
        set_all(model, 3)
        collector.update_policy_weights_()
        assert seen(next(batches)) == [3]
    scheme.shutdown()


def test_a_params_map_that_no_channel_can_carry_is_refused():
    from tensordict import TensorDict

    one, other = (TensorDict({"bias": torch.full((2,), value)}) for value in (1.0, 2.0))
    with pytest.raises(weightcast.InvalidError, match="'bias' differs between workers 0 and 1"):
        make_scheme().init_on_sender(params_map={0: one, 1: other})
    with pytest.raises(weightcast.InvalidError, match="from 0 up"):
        make_scheme().init_on_sender(params_map={1: one})
    with pytest.raises(weightcast.InvalidError, match="without a collector"):
        make_scheme().init_on_sender(params_map={0: one}, weights=other)
