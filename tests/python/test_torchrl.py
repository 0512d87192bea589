"""WeightcastSyncScheme in real multi-process collectors of the released TorchRL."""

import contextlib
import copy
import gc
import os
import pickle
import time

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
