"""RunningMeanStd: its agreement with NumPy, the batches that it takes, and kills and restarts."""

import contextlib
import io
import itertools
import json
import math
import pickle
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import weightcast
from support import Child, until
from weightcast import RunningMeanStd

ROWS = np.array([[0, 1, 7], [4, 1, 2], [2, 1, 9], [8, 1, 3], [5, 1, 100], [3, 1, 0]])


def assert_moments(stats, rows):
    """`statistics` sums fractions, so it is exact. NumPy itself loses digits at a large mean."""
    rows = np.asarray(rows, np.float64).reshape(-1, math.prod(stats.shape))
    mean, var, count = stats.read()
    assert (mean.dtype, var.dtype, mean.shape, var.shape) == ("d", "d", stats.shape, stats.shape)
    assert count == stats.count == len(rows)
    np.testing.assert_equal((stats.mean, stats.var), (mean, var))
    for got, exact, plain in (mean, statistics.mean, np.mean), (var, statistics.pvariance, np.var):
        np.testing.assert_allclose(got.ravel(), [*map(exact, rows.T.tolist())], rtol=1e-13)
        np.testing.assert_allclose(got.ravel(), plain(rows, axis=0), rtol=1e-7)


def normalized(x, rows=ROWS):
    return (np.asarray(x, np.float64) - rows.mean(axis=0)) / np.sqrt(rows.var(axis=0) + 1e-8)


@pytest.fixture
def stats(name):
    with RunningMeanStd(name, 3) as stats:
        yield stats


def test_before_any_update_the_mean_is_0_and_the_variance_1(stats):
    for empty in (np.zeros((0, 3)), torch.zeros(4, 0, 3), []):
        stats.update(empty)
        assert math.prod(stats.normalize(empty).shape) == 0
    np.testing.assert_equal(stats.read(), (np.zeros(3), np.ones(3), 0))
    assert stats.normalize([1, 2, 3], epsilon=0).tolist() == [1, 2, 3]
    stats.update(ROWS[0])
    assert_moments(stats, ROWS[:1])


def update_with(stats, batches):
    yield
    for batch in batches:
        stats.update(batch)
    yield


@pytest.mark.parametrize(("first", "offset"), [(0, 0), (1e9, 1e9), (0, 1e9), (1e12, 0)])
def test_workers_with_different_counts_and_means_agree_with_numpy(name, first, offset):
    random = np.random.default_rng(0)
    batches = [
        [offset + random.normal([10 * worker, 5], [1, 0.01], (size, 2)) for size in sizes]
        for worker, sizes in enumerate([range(40), [1] * 100, (300, 7)])
    ]
    with RunningMeanStd(name, (2,)) as stats, contextlib.ExitStack() as stack:
        early = [np.full((1, 2), first)] if first != offset else []
        for batch in early:
            stats.update(batch)
        children = [stack.enter_context(Child(update_with, stats, own)) for own in batches]
        for step in Child.step, Child.begin, Child.result:
            for child in children:
                step(child)
        assert_moments(stats, np.concatenate([*early, *itertools.chain(*batches)]))


def test_many_workers_and_threads_lose_nothing(stats):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        workers = [stack.enter_context(RunningMeanStd.attach(stats.name)) for _ in range(300)]
        rows = np.arange(1200.0).reshape(-1, 3)
        list(threads.map(RunningMeanStd.update, [*workers, *[stats] * 100], rows))
    assert_moments(stats, rows)


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "float32": (lambda: ROWS.astype(np.float32), np.float32),
    "float16": (lambda: ROWS.astype(np.float16), np.float16),
    "uint8": (lambda: ROWS.astype(np.uint8), np.float64),
    "read-only int64": (lambda: read_only(ROWS.copy()), np.float64),
    "leading dimensions": (lambda: ROWS.reshape(2, 1, 3, 3).astype(np.float32), np.float32),
    "column-major": (lambda: np.asfortranarray(ROWS, np.float32), np.float32),
    "gaps": (lambda: ROWS.astype(np.uint8).repeat(2, axis=1)[::-1, ::2], np.float64),
    "torch float64": (lambda: torch.tensor(ROWS).double(), torch.float64),
    "torch bfloat16": (lambda: torch.tensor(ROWS).bfloat16(), torch.bfloat16),
    "torch uint8": (lambda: torch.tensor(ROWS.T.copy(), dtype=torch.uint8).t(), torch.float32),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_any_form_is_counted_and_comes_back_as_its_own_kind(stats, form):
    make, dtype = FORMS[form]
    batch = make()
    stats.update(batch)
    assert_moments(stats, ROWS)
    result, expected = stats.normalize(batch), normalized(batch.tolist())
    assert (type(result), result.dtype, result.shape) == (type(batch), dtype, batch.shape)
    expected = torch.tensor(expected).to(dtype) if "torch" in form else expected.astype(dtype)
    np.testing.assert_allclose(result.tolist(), expected.tolist(), rtol=1e-14)
    assert batch.tolist() == make().tolist()


@pytest.mark.heavy
def test_jax_arrays_come_back_as_jax_arrays(stats):
    jax = pytest.importorskip("jax")
    for given, dtype in ("float32", "float32"), ("bfloat16", "bfloat16"), ("uint8", "float32"):
        batch = jax.numpy.asarray(ROWS, given)
        stats.update(batch)
        result = stats.normalize(batch)
        assert isinstance(result, jax.Array)
        assert (result.dtype, result.committed) == (dtype, batch.committed)
        np.testing.assert_allclose(result.tolist(), normalized(ROWS).astype(dtype).tolist(), 1e-6)
    assert_moments(stats, [ROWS] * 3)
    with pytest.raises(weightcast.InvalidError, match=r"jax\.jit"):
        jax.jit(stats.normalize)(batch)


def test_tensors_on_a_gpu_are_counted_and_stay_there(stats, gpu):
    for batch in gpu.tensor(ROWS.astype(np.float32)), gpu.tensor(ROWS.T.astype(np.uint8)).t():
        stats.update(batch)
        result = stats.normalize(batch)
        assert (result.device, result.dtype) == (batch.device, torch.float32)
        np.testing.assert_allclose(gpu.read(result), normalized(ROWS), rtol=1e-7)
    assert_moments(stats, [ROWS] * 2)


def test_numbers_and_lists_are_taken(name):
    with RunningMeanStd(name) as stats:
        for batch in 1, 2.5, True, np.float32(4), torch.tensor(5), [6, 7.5], ((8,), (9,)), range(2):
            stats.update(batch)
        rows = np.array([1, 2.5, 1, 4, 5, 6, 7.5, 8, 9, 0, 1])
        assert_moments(stats, rows)
        assert isinstance(stats.normalize(3), float)
        assert stats.normalize(3) == pytest.approx(normalized(3, rows), rel=1e-14)
        assert stats.normalize([3, 4]) == pytest.approx(normalized([3, 4], rows), rel=1e-14)


def test_normalize_takes_an_epsilon_and_a_clip_and_keeps_nan_and_gradients(stats):
    stats.load_state_dict({"mean": [1, 1, 1], "var": [0, 3, 15], "count": 5})
    np.testing.assert_equal(stats.normalize([-8, 9, math.nan], epsilon=1), [-9, 4, math.nan])
    np.testing.assert_equal(stats.normalize([-8, 9, math.nan], clip=3), [-3, 3, math.nan])
    x = torch.tensor([9.0, 3, 3], requires_grad=True)
    result = stats.normalize(x, epsilon=1, clip=5)
    result.sum().backward()
    assert (result.dtype, result.tolist()) == (torch.float32, [5, 1, 0.5])
    assert x.grad.tolist() == [0, 0.5, 0.25]
    stats.update(x)
    assert stats.count == 6


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_traced_policy_keeps_the_statistics_that_it_was_traced_with(stats, dtype):
    stats.load_state_dict({"mean": [1, 1, 1], "var": [0, 3, 15], "count": 5})
    example = torch.zeros(1, 3, dtype=dtype)
    traced = torch.jit.trace(lambda x: stats.normalize(x, epsilon=1, clip=5), example)
    stats.update([50, 50, 50])
    result = traced(torch.tensor([[9, 3, 3], [1, 1, 5]], dtype=dtype))
    assert (result.dtype, result.tolist()) == (torch.float32, [[5, 1, 0.5], [0, 0, 1]])
    with pytest.raises(weightcast.MismatchError):
        torch.jit.trace(stats.normalize, torch.zeros(3, 1, dtype=dtype))


@pytest.mark.parametrize(
    ("batch", "error", "cause"),
    [
        ([[0, 0, 0], [0, math.nan, 0]], weightcast.InvalidError, "element 1 .* NaN"),
        (torch.tensor([0, 0, -math.inf]), weightcast.InvalidError, "element 2 .* infinite"),
        ([1e300, 0, 0], weightcast.InvalidError, "overflow"),
        (np.zeros((3, 2)), weightcast.MismatchError, r"float64\[3, 2\].* \[3\]"),
        (1.0, weightcast.MismatchError, "a row's shape"),
        (np.zeros(3, complex), weightcast.MismatchError, "complex128"),
        ([[1, 2, 3], [4]], weightcast.InvalidTypeError, "batch must be"),
        ([1, 2, None], weightcast.InvalidTypeError, "batch must be"),
        (np.ma.masked_less(ROWS, 1), weightcast.InvalidTypeError, "mask"),
        ("123", weightcast.InvalidTypeError, "batch must be"),
        ({"image": ROWS}, weightcast.InvalidTypeError, "each of its keys"),
    ],
)
def test_a_wrong_batch_is_refused_and_changes_nothing(stats, batch, error, cause):
    stats.update(ROWS)
    with pytest.raises(error, match=cause):
        stats.update(batch)
    assert_moments(stats, ROWS)


def test_wrong_arguments_are_named(stats):
    other = stats.name + "-other"
    for shape in (None, "3", (2.0,), (0,), -1, (1,) * 9):
        with pytest.raises(weightcast.InvalidError, match=r"shape|dimensions"):
            RunningMeanStd(other, shape)
    for option, value in itertools.product(("epsilon", "clip"), (-1, math.nan, "1")):
        for x in ROWS, torch.zeros(3, requires_grad=True):
            with pytest.raises(weightcast.InvalidError, match=option):
                stats.normalize(x, **{option: value})
    with pytest.raises(weightcast.MismatchError, match="shape"):
        stats.normalize(torch.zeros(1, requires_grad=True))
    with pytest.raises(weightcast.ExistsError):
        RunningMeanStd(stats.name, 3)
    with pytest.raises(weightcast.RefusedError, match="running statistics"):
        weightcast.RunningState.attach(stats.name)
    with weightcast.RunningState(other, 0), pytest.raises(weightcast.RefusedError, match="means"):
        RunningMeanStd.attach(other)
    stats.close()
    with pytest.raises(weightcast.ClosedError):
        stats.update(ROWS)


def test_a_checkpoint_restores_every_bit(stats):
    stats.update(1e9 + ROWS / 7)
    file = io.BytesIO()
    torch.save(stats.state_dict(), file)
    file.seek(0)
    with RunningMeanStd(stats.name + "-restored", (3,)) as restored:
        restored.update(ROWS)
        restored.load_state_dict(json.loads(json.dumps(torch.load(file, weights_only=True))))
        for each in stats, restored:
            each.update(1e9 + ROWS)
        assert restored.state_dict() == stats.state_dict()


def test_the_state_of_another_normaliser_loads_and_a_wrong_one_does_not(stats):
    state = {"mean": torch.tensor(ROWS.mean(axis=0)), "var": ROWS.var(axis=0), "count": 6.0001}
    stats.load_state_dict(state)
    for key, value in [("var", [1, -1, 1]), ("mean", [0, 0]), ("count", -1), ("count", math.nan)]:
        with pytest.raises(ValueError, match=key):
            stats.load_state_dict(state | {key: value})
    with pytest.raises(weightcast.MissingKeyError, match="count"):
        stats.load_state_dict({"mean": ROWS[0], "var": ROWS[0]})
    stats.update(ROWS[:2])
    assert_moments(stats, [*ROWS, *ROWS[:2]])


def test_forked_and_unpickled_copies_are_workers(stats):
    with Child(update_with, stats, ROWS[:2], method="fork") as child:
        child.step()
        child.step()
    with pickle.loads(pickle.dumps(stats)) as copy:
        copy.update(ROWS[2:])
    assert_moments(stats, ROWS)


def test_a_subscriber_follows_the_statistics(stats):
    seen = {"mean": np.zeros(3), "var": np.zeros(3), "count": np.zeros((), np.int64)}
    with weightcast.Subscriber(stats.name, seen, subset=True) as subscriber:
        for _ in range(2):
            subscriber.pull()
            np.testing.assert_equal(tuple(seen.values()), stats.read())
            stats.update(ROWS)


def batch_number(index):
    """Its rows are wide, so that a kill often falls in the middle of an update."""
    return np.full((2, 20_000), 1e9 + index % 7)


def update_for_ever(stats):
    yield
    for index in itertools.count(stats.count // 2):
        stats.update(batch_number(index))


def test_an_update_that_is_killed_counts_whole_or_not_at_all(name):
    with RunningMeanStd(name, batch_number(0).shape[1]) as stats:
        for _ in range(5):
            with Child(update_for_ever, stats) as child:
                child.step()
                before = stats.count
                child.begin()
                until(lambda before=before: stats.count > before)
            mean, var, count = stats.read()
            values = np.arange(count // 2) % 7
            assert count % 2 == 0
            np.testing.assert_allclose(mean, 1e9 + values.mean(), rtol=1e-15)
            np.testing.assert_allclose(var, values.var(), rtol=1e-12)


def own(name):
    with RunningMeanStd(name, 3) as stats:
        stats.update(ROWS[0])
        yield


def test_workers_go_on_while_the_owner_is_dead_and_its_successor_resumes(name, caplog):
    with Child(own, name) as owner:
        owner.step()
        worker = RunningMeanStd.attach(name)
    with worker:
        worker.update(ROWS[1:3])
        with RunningMeanStd.attach(name, timeout=0) as newcomer:
            assert_moments(newcomer, ROWS[:3])
        with RunningMeanStd(name, 3) as successor:
            assert successor.resumed
            assert ["resume=False" in message for message in caplog.messages] == [True]
            worker.update(ROWS[3:])
            assert_moments(successor, ROWS)


def test_a_successor_starts_afresh_on_request_or_with_another_shape(stats, caplog):
    with RunningMeanStd.attach(stats.name) as worker:
        worker.update(ROWS)
        stats.close()
        with RunningMeanStd(stats.name, 3, resume=False) as successor:
            assert (successor.resumed, worker.count) == (False, 0)
            worker.update(ROWS[:2])
            assert_moments(successor, ROWS[:2])
        with RunningMeanStd(stats.name, 4) as successor:
            assert (successor.resumed, successor.count) == (False, 0)
            with pytest.raises(weightcast.MismatchError, match="attach again"):
                worker.update(ROWS)
    assert not caplog.records
