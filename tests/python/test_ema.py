"""Publisher(ema_decay=...) against PyTorch's own moving average."""

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import weightcast
from support import assert_same, policy


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("decay", [0.3, 0.99])
def test_it_matches_swa_utils(name, decay, dtype):
    model, target = policy(0).train(), policy(1)
    reference = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        weightcast.Publisher(name, model, dtype=dtype, ema_decay=decay) as publisher,
        weightcast.Subscriber(name, target) as subscriber,
    ):
        for _ in range(100):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).sub(1).square().mean().backward()
            optimizer.step()
            reference.update_parameters(model)
            publisher.publish()
            subscriber.pull()
            torch.testing.assert_close(
                list(target.parameters()),
                list(reference.parameters()),
                rtol=2**-8 if dtype else 1e-6,
                atol=1e-7,
            )
    assert_same(dict(target.named_buffers()), dict(reference.module.named_buffers()))


def test_it_runs_where_the_weights_are(name, place):
    def weights(value):
        return {"w": place.tensor(np.array([value, -np.inf], np.float32))}

    target = weights(0)
    with weightcast.Publisher(name, target, ema_decay=0.75) as publisher:
        for value in (16, 32, 36):
            publisher.publish(weights(value))
        publisher.flush()
        with weightcast.Subscriber(name, target) as subscriber:
            subscriber.pull()
    assert place.read(target["w"]).tolist() == [24, -np.inf]


def test_a_transposed_source_is_averaged_by_index(name):
    first, second = torch.randn(2, 90, 70).double().mT
    with weightcast.Publisher(name, {"w": first}, dtype="float32", ema_decay=0.5) as publisher:
        publisher.publish()
        publisher.publish({"w": second})
        with weightcast.Subscriber(name) as subscriber, subscriber.snapshot() as snapshot:
            torch.testing.assert_close(
                torch.from_dlpack(snapshot["w"]), ((first + second) / 2).float()
            )


def test_it_is_refused_with_only_or_another_publisher(name):
    weights = {"w": torch.ones(2)}
    for decay in (1, -0.5, float("nan"), "0.9"):
        with pytest.raises(weightcast.InvalidError, match="ema_decay"):
            weightcast.Publisher(name, weights, ema_decay=decay)
    with weightcast.Publisher(name, weights, ema_decay=0.9) as publisher:
        with pytest.raises(weightcast.InvalidError, match="ema_decay"):
            publisher.publish(only=["w"])
        with pytest.raises(weightcast.InvalidError, match="ema_decay"):
            weightcast.Publisher.attach(name)
