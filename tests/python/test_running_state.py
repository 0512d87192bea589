"""RunningState: burn's rules among threads and processes, and the forms that values take."""

import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import places
import weightcast
from support import Child, assert_same, policy
from weightcast import RunningState

# Each row starts from 100. A step is (worker, method, argument, what value() then gives).
TABLE = [
    [("A", "update", 1, 100)],
    [("A", "update", 1, 100), ("A", "update", 2, 1), ("A", "value_sync", None, 2)],
    [("A", "update", 1, 100), ("B", "update", 3, 100), ("A", "value_sync", None, 2)],
    [("B", "update", 3, 100), ("A", "value_sync", None, 100), ("A", "sync", None, 3)],
    [
        ("B", "update", 10, 100),
        ("A", "update", 1, 100),
        ("A", "update", 2, 5.5),
        ("A", "update", 3, 2),
    ],
    [("B", "update", 10, 100), ("A", "load", 7, 7), ("B", "value_sync", None, 7)],
]


def full(value):
    return np.full(3, value, np.float32)


def perform(state, place, method, argument):
    getattr(state, method)(*([] if argument is None else [place.tensor(full(argument))]))
    state.flush()
    return place.read(state.value(out=place.tensor(full(-1)))).tolist()


def check_table(workers):
    for row in TABLE:
        for worker, method, argument, value in [("A", "load", 100, 100), *row]:
            assert workers[worker]((method, argument)) == [value] * 3, row


def second_place(place):
    return place if place.device == "cpu" else places.gpu(1)


def test_the_table_holds_for_threads_that_share_one_object(name, place):
    other = second_place(place)
    with RunningState(name, place.tensor(full(0))) as state, ThreadPoolExecutor(1) as thread:
        check_table(
            {
                "A": lambda step: perform(state, place, *step),
                "B": lambda step: thread.submit(perform, state, other, *step).result(),
            }
        )


def serve(state, on_gpu):
    place = places.gpu(1) if on_gpu else places.Torch("cpu")
    step = yield
    while True:
        step = yield perform(state, place, *step)


def test_the_table_holds_for_processes(name, place):
    on_gpu = second_place(place) is not place
    with RunningState(name, place.tensor(full(0))) as state, Child(serve, state, on_gpu) as child:
        child.step()
        check_table({"A": lambda step: perform(state, place, *step), "B": child.step})


def test_a_forked_child_is_a_worker_of_its_own(name):
    with RunningState(name, full(0)) as state:
        state.update(full(1))
        with Child(serve, state, False, method="fork") as child:
            child.step()
            assert child.step(("update", 3)) == [0] * 3
        assert state.value_sync().tolist() == [2] * 3


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_weighted_mean_agrees_with_float64(name, dtype):
    torch.manual_seed(0)
    values, weights = torch.randn(7, 40, 50).to(dtype), torch.rand(7, dtype=torch.float64) + 0.1
    with RunningState(name, values[0].t()) as state:
        for rank, value in enumerate(values):
            with RunningState.attach(name, rank) as worker:
                worker.update(value.t(), weight=weights[rank].item())
        assert state.sync()
        assert not state.sync()
        mean = state.value()
    expected = torch.einsum("wij,w->ji", values.double(), weights / weights.sum())
    assert mean.dtype == dtype
    slack = 1e-14 if dtype == torch.float64 else 5e-7
    torch.testing.assert_close(mean.double(), expected, rtol=torch.finfo(dtype).eps, atol=slack)


def test_modules_are_averaged_and_their_counters_take_the_largest(name):
    first, second, follower = policy(1), policy(4), policy(0)
    with RunningState(name, first) as a, RunningState.attach(name) as b:
        assert_same(a.value(), first)
        a.update(first)
        b.update(torch.nn.DataParallel(second))
        ours, theirs = first.state_dict(), second.state_dict()
        expected = {key: (ours[key] + theirs[key]) / 2 for key in ours}
        expected["1.num_batches_tracked"] = torch.tensor(5)
        assert_same(b.value_sync(), expected)
        assert_same(a.value(out=policy(2)), expected)
        with weightcast.Subscriber(name, follower) as subscriber:
            assert subscriber.pull() == 2
        assert_same(follower, expected)


def test_values_come_back_in_the_callers_framework_and_are_its_own(name):
    zeros = torch.zeros(())
    with RunningState(name, {"mean": zeros, "var": zeros}) as state:
        with pickle.loads(pickle.dumps(state)) as copy, RunningState.attach(name) as bare:
            assert isinstance(copy.value()["mean"], torch.Tensor)
            assert isinstance(bare.value()["mean"], np.ndarray)
            update = {"mean": torch.tensor(1.0), "var": torch.tensor(2.0)}
            bare.update(update)
        update["mean"] += 50
        state.sync()
        state.value()["var"] += 50
        assert state.value() == {"mean": 1, "var": 2}


def test_threads_that_have_ended_keep_no_place_and_lose_no_update(name):
    with RunningState(name, full(0), workers=2) as state:
        for value in (1, 3, 10, 20):
            thread = threading.Thread(target=state.update, args=(full(value),))
            thread.start()
            thread.join()
        assert state.value().tolist() == [2] * 3
        state.sync()
        assert state.value().tolist() == [15] * 3


def test_a_nan_never_becomes_the_value_on_request(name):
    with RunningState(name, full(1), finite_only=True) as state:
        state.update(full(math.nan))
        assert not state.sync()
        state.update(full(2))
        assert state.value_sync().tolist() == [2] * 3


def test_wrong_updates_change_nothing(name):
    with RunningState(name, full(100)) as state:
        state.update(full(1))
        for wrong in (np.ones(4, np.float32), np.ones(3), {"x": full(1)}):
            with pytest.raises(weightcast.MismatchError):
                state.update(wrong)
        for weight in (0, -1, math.nan, math.inf, "1"):
            with pytest.raises(weightcast.InvalidError, match="weight"):
                state.update(full(2), weight)
        with pytest.raises(weightcast.InvalidError, match="rank"):
            RunningState.attach(name, -1)
        assert state.value().tolist() == [100] * 3
        assert state.value_sync().tolist() == [1] * 3


def test_closing_ends_every_threads_use(name):
    with ThreadPoolExecutor(1) as thread, ThreadPoolExecutor(1) as late:
        with RunningState(name, full(0)) as state:
            thread.submit(state.update, full(1)).result()
        state.close()
        for executor in (thread, late):
            with pytest.raises(weightcast.ClosedError):
                executor.submit(state.update, full(1)).result()
        with pytest.raises(weightcast.TimeoutError):
            RunningState.attach(name, timeout=0)


def test_a_restarted_owner_keeps_the_value_for_old_and_new_readers(name):
    with RunningState(name, torch.zeros(2)):
        worker = RunningState.attach(name)
        worker.load(torch.full((2,), 7.0))
        worker.update(torch.full((2,), 9.0))
    with worker, RunningState(name, torch.zeros(2)) as successor:
        seen = {"__value__": torch.zeros(2)}
        with weightcast.Subscriber(name, seen, timeout=5) as newcomer:
            newcomer.pull()
        assert successor.value().tolist() == seen["__value__"].tolist() == [7, 7]
        assert worker.value_sync().tolist() == [9, 9]


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_a_successor_keeps_the_value_with_fewer_workers_and_its_keys_reordered(name, options):
    with RunningState(name, {"a": full(0), "b": np.zeros(2)}):
        worker = RunningState.attach(name)
        worker.load({"a": full(7), "b": np.full(2, 8.0)})
        worker.update({"a": full(9), "b": np.full(2, 10.0)})
    with worker, RunningState(name, {"b": np.zeros(2), "a": full(0)}, **options) as successor:
        for state in (successor, worker):
            np.testing.assert_equal(state.value(), {"a": full(7), "b": np.full(2, 8.0)})
        successor.update({"b": np.full(2, 20.0), "a": full(11)})
        np.testing.assert_equal(worker.value_sync(), {"a": full(10), "b": np.full(2, 15.0)})


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"workers": 5}, "workers=4, not 5"), ({"workers": 4, "finite_only": True}, "no finite_only")],
)
def test_a_successor_that_cannot_keep_the_value_is_refused(name, options, cause):
    with RunningState(name, full(7), workers=4):
        reader = weightcast.Subscriber(name)
    with reader:
        with pytest.raises(weightcast.MismatchError, match=cause):
            RunningState(name, full(0), **options)
        with RunningState(name, full(0), workers=4) as successor:
            assert successor.value().tolist() == [7] * 3
    with RunningState(name, full(0), **options) as fresh:
        assert fresh.value().tolist() == [0] * 3


def test_a_successor_on_a_gpu_does_not_drop_a_value_on_the_host(name, gpu_for_slots):
    with RunningState(name, full(7)):
        worker = RunningState.attach(name)
    with worker:
        with pytest.raises(weightcast.MismatchError, match="host memory"):
            RunningState(name, full(0), memory=gpu_for_slots)
        assert worker.value().tolist() == [7] * 3


def test_a_successor_logs_that_it_resumed(name, caplog):
    with RunningState(name, full(7)) as first:
        worker = RunningState.attach(name)
    assert not first.resumed
    assert not caplog.records
    with worker, RunningState(name, full(0)) as successor:
        assert successor.resumed
        ((logger, _, message),) = caplog.record_tuples
        assert logger == "weightcast"
        assert repr(name) in message
        assert "resume=False" in message


@pytest.mark.parametrize("options", [{"workers": 4}, {"workers": 9, "finite_only": True}])
def test_a_successor_starts_afresh_on_request(name, options, caplog):
    with RunningState(name, {"a": full(7), "b": full(7)}, workers=4):
        worker = RunningState.attach(name)
        worker.update({"a": full(9), "b": full(9)})
    initial = {"b": full(1), "a": full(2)}
    with worker, RunningState(name, initial, resume=False, **options) as successor:
        assert not successor.resumed
        assert not caplog.records
        assert not successor.sync()
        np.testing.assert_equal(worker.value_sync(), initial)
        worker.update({"a": full(3), "b": full(4)})
        assert successor.sync()
        np.testing.assert_equal(successor.value(), {"a": full(3), "b": full(4)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_number_is_taken_for_a_scalar_of_the_states_dtype(name, dtype):
    with RunningState(name, torch.zeros((), dtype=dtype)) as state:
        for number in (3, 4.0, np.float64(5), np.int8(6), True):
            state.update(number)
            value = state.value_sync()
            assert (value.dtype, value.item()) == (dtype, number)
        state.load(7)
        assert state.value() == 7


def test_numbers_may_make_the_state_and_stand_in_a_dict(name):
    with RunningState(name, {"return": 0, "steps": np.int32(0), "w": full(0)}) as state:
        state.update({"return": 0.5, "steps": 3, "w": full(1)})
        expected = {"return": 0.5, "steps": 3, "w": full(1)}
        np.testing.assert_equal(state.value_sync(), expected)
        for steps in (0.5, 2**40, math.nan, 1j):
            with pytest.raises(weightcast.MismatchError, match="stored as int32"):
                state.update({**expected, "steps": steps})
        with pytest.raises(weightcast.MismatchError, match=r"stored as float32\[3\]"):
            state.update({**expected, "w": 1.0})


def test_a_lost_owner_of_gpu_memory_says_whether_it_had_finished(name, gpu_for_slots):
    with RunningState(name, full(0), memory=gpu_for_slots):
        worker = RunningState.attach(name)
    with worker:
        with pytest.raises(weightcast.PeerLostError) as lost:
            worker.update(full(1))
        assert lost.value.finished
        with pytest.raises(KeyError), RunningState(name, full(0), memory=gpu_for_slots):
            raise KeyError
        with pytest.raises(weightcast.PeerLostError) as lost:
            worker.update(full(1))
        assert not lost.value.finished
