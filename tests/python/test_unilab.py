"""weightcast.compat.unilab: the original's interface, and none of its faults."""

import itertools
import time
from unittest import mock

import numpy as np
import pytest
import torch

import weightcast
from support import Child, assert_same, policy
from weightcast.compat.unilab import SharedWeightSync


def shapes(state):
    return {key: tensor.shape for key, tensor in state.items()}


def attach(owner_name, state, lock=None, kind=SharedWeightSync):
    return kind(shapes(state), create=False, shm_name=owner_name, lock=lock)


def session(kind):
    """Everything that a caller can observe of one run."""
    model, seen = policy(1), []
    owner = kind(shapes(model.state_dict()))
    other = attach(owner.name, model.state_dict(), owner._lock, kind)
    for sync in (owner, other):
        sync.trace_recorder, sync.trace_thread_time = mock.Mock(), sync is other
    for writer, seed in [(None, None), (other, 2), (owner, 3)]:
        if writer:
            state = policy(seed).state_dict()
            writer.write_weights({"extra": None, **dict(reversed(state.items()))})
        seen.append((other.read_weights_into(model.state_dict()), owner.version, other.version))
        seen.append([tensor.tolist() for tensor in model.state_dict().values()])
    for sync in (owner, other):
        for method, arguments, details in sync.trace_recorder.mock_calls:
            assert details.pop("start_ns", 0) <= details.pop("end_ns", 0) <= time.perf_counter_ns()
            seen.append((method, arguments[0], len(arguments), details))
    for end in (other.close, owner.cleanup, owner.cleanup, other.cleanup):
        end()
    return seen


def test_a_session():
    seen = session(SharedWeightSync)
    assert seen[0:6:2] == [(0, 0, 0), (1, 1, 1), (2, 2, 2)]
    assert not any(np.any(values) for values in seen[1])
    assert seen[5] == [tensor.tolist() for tensor in policy(3).state_dict().values()]
    category = {"category": "weight_sync"}
    assert seen[6:9] == [
        (
            "add_slice",
            "weight_sync/write_weights_d2h",
            1,
            category | {"args": {"version": 2, "mode": "sync"}},
        ),
        (
            "add_slice",
            "weight_sync/read_weights_into_cpu_actor",
            1,
            category | {"args": {"version": 0}},
        ),
        ("add_counter", "weight_sync/read_thread_cpu_us", 2, category),
    ]


@pytest.mark.heavy
def test_a_session_is_the_same_as_with_the_original():
    from uni_rl.ipc import weight_sync

    assert session(SharedWeightSync) == session(weight_sync.SharedWeightSync)


def test_from_state_dict_keeps_dtypes_and_ties_nothing():
    tied = torch.randn(3).bfloat16()
    state = {"module.a": tied, "module.b": tied, "module.steps": torch.tensor(2**24 + 1)}
    owner = SharedWeightSync.from_state_dict(state, create=True)
    other = attach(owner.name, dict(reversed(state.items())))
    assert owner.version == 1
    state["module.b"] = -tied
    other.write_weights(state)
    arrived = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    assert owner.read_weights_into(arrived) == 2
    assert_same(arrived, state)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.bfloat16], ids=str)
def test_bare_shapes_take_any_real_dtype(dtype):
    state = {"w": torch.tensor([1, 0, 200]).to(dtype)}
    sync = SharedWeightSync(shapes(state))
    sync.write_weights(state)
    with torch.inference_mode():
        inference = torch.zeros(3, dtype=dtype)
    for destination in (inference, torch.nn.Parameter(torch.zeros(6).double()[::2])):
        sync.read_weights_into({"w": destination})
        assert destination.tolist() == state["w"].tolist()


@pytest.mark.parametrize(
    ("second", "error"),
    [
        ({"b": torch.tensor([2**24 + 1])}, weightcast.MismatchError),
        ({"b": torch.tensor([2**63 - 1])}, weightcast.MismatchError),
        ({"b": torch.tensor([1j])}, weightcast.MismatchError),
        ({"b": torch.ones(1, 1)}, weightcast.MismatchError),
        ({}, KeyError),
    ],
    ids=["rounded", "largest", "complex", "shape", "missing"],
)
def test_a_write_that_would_lose_something_changes_nothing(second, error):
    state = {"a": torch.ones(1), "b": torch.ones(1)}
    sync = SharedWeightSync.from_state_dict(state)
    with pytest.raises(error, match="b"):
        sync.write_weights({"a": torch.zeros(1), **second})
    assert (sync.read_weights_into(state), state["a"].item()) == (1, 1)


def test_other_shapes_and_names_are_refused():
    state = {"a": torch.ones(2), "b": torch.ones(2, 3)}
    sync = SharedWeightSync(shapes(state))
    transposed = {**state, "b": state["b"].t()}
    for wrong in (transposed, {"a": state["a"]}, {**state, "bb": state["b"]}):
        with pytest.raises(weightcast.MismatchError, match="'b"):
            attach(sync.name, wrong)
    for _ in range(2):
        with pytest.raises(weightcast.MismatchError, match=r"b.*\[3, 2\].*\[2, 3\]"):
            sync.read_weights_into(transposed)
        assert state["a"].all()
        sync.write_weights({key: torch.zeros_like(tensor) for key, tensor in state.items()})
    sync.cleanup()
    with pytest.raises(weightcast.ClosedError):
        sync.read_weights_into(state)
    with pytest.raises(FileNotFoundError):
        attach(sync.name, state)


def filled(value):
    return {str(i): torch.full((20_000,), float(value)) for i in range(8)}


def writer(name, lock):
    sync = attach(name, filled(0), lock)
    yield
    for version in itertools.count(sync.version + 1):
        sync.write_weights(filled(version))


def test_reads_are_whole_under_a_continuous_writer_whose_death_harms_nobody():
    state = filled(1)
    owner = SharedWeightSync.from_state_dict(state)
    with Child(writer, owner.name, owner._lock) as child:
        child.step()
        child.begin()
        versions = set()
        while len(versions) < 100:
            assert child.process.is_alive()
            versions.add(version := owner.read_weights_into(state))
            assert all((tensor == version).all() for tensor in state.values())
    owner.write_weights(filled(-1))
    assert attach(owner.name, state).read_weights_into(state) == owner.version
    assert_same(state, filled(-1))


def test_either_side_may_be_on_a_gpu(gpu):
    sync = SharedWeightSync({"w": torch.Size([3])})
    sync.write_weights({"w": gpu.tensor(np.arange(3, dtype=np.float16))})
    assert sync.version == 1
    sync.read_weights_into({"w": (arrived := gpu.tensor(np.zeros(3, np.float32)))})
    assert gpu.read(arrived).tolist() == [0, 1, 2]
