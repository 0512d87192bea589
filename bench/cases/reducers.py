"""A parameter server with many keys, a small running state, and normalising."""

import functools
import os
from collections.abc import Iterator

import numpy as np

import weightcast
from cases import Row
from turns import Action, measure

KEYS = 1000
NAME = f"bench-reducers-{os.getpid()}"


def compare(case: str, ours: Action, reference: str, theirs: Action, rounds: int) -> Row:
    times = measure({"ours": ours, "theirs": theirs}, rounds)
    return Row(case, times["ours"], reference, times["theirs"])


def add_and_take(server: weightcast.ParamServer, key: tuple[int, str], grad: np.ndarray) -> object:
    server.inc_grad(*key, grad)
    return server.take_grads()


def many_keys(rounds: int) -> Iterator[Row]:
    params = {(i, "W"): np.full(256, i, np.float32) for i in range(KEYS)}
    key, copies = (KEYS // 2, "W"), {key: np.empty_like(value) for key, value in params.items()}

    def copy_each() -> None:
        for each, value in params.items():
            copies[each][...] = value

    with (
        weightcast.ParamServer(NAME, params) as large,
        weightcast.ParamServer(f"{NAME}-one", {key: params[key]}) as small,
    ):
        ours, alone = (functools.partial(add_and_take, s, key, params[key]) for s in (large, small))
        case = f"`inc_grad` and `take_grads` for 1 of {KEYS:,} keys"
        row = compare(case, ours, "A server with that key alone", alone, rounds)
        np.testing.assert_equal(ours(), {key: params[key]})
        yield row._replace(target=3)

        case, set_all = f"`set_params` of {KEYS:,} keys of 1 kB", lambda: large.set_params(params)
        row = compare(case, set_all, "A loop of NumPy copies", copy_each, rounds)
        np.testing.assert_equal(large.get_params(), copies)
        yield row


def large_gradient(rounds: int) -> Row:
    key, grad, total = (0, "W"), np.ones(1 << 20, np.float32), np.zeros(1 << 20, np.float32)
    with weightcast.ParamServer(NAME, {key: grad}) as server:
        ours, add = lambda: server.inc_grad(*key, grad), lambda: np.add(total, grad, out=total)
        row = compare("`inc_grad` of 4 MB", ours, "NumPy's `+=`", add, rounds)
        before = server.get_grad(*key)
        np.testing.assert_equal(add_and_take(server, key, grad), {key: before + 1})
    return row


def small_state(rounds: int) -> Row:
    value = np.arange(64, dtype=np.float32)
    pending, mean = np.empty_like(value), np.empty_like(value)

    def copy_and_divide() -> None:
        pending[...] = value
        np.divide(pending, 1, out=mean)

    with weightcast.RunningState(NAME, np.zeros_like(value)) as state:
        case, update = "`RunningState.update` of 64 floats", lambda: state.update(value)
        row = compare(case, update, "A copy and a division in NumPy", copy_and_divide, rounds)
        np.testing.assert_equal(state.value_sync(), mean)
    return row


def normalizing(what: str, shape: tuple[int, ...], dtype: str, rounds: int) -> Row:
    batch = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    with weightcast.RunningMeanStd(NAME, shape[1:]) as stats:
        stats.update(batch)
        mean, var, _ = stats.read()

        def theirs() -> np.ndarray:
            result = batch - mean
            return np.divide(result, np.sqrt(var + 1e-8), out=result)

        ours = functools.partial(stats.normalize, batch)
        row = compare(f"`normalize` of {what}", ours, "NumPy, dividing in place", theirs, rounds)
        np.testing.assert_equal(ours(), theirs())
    return row


def rows(rounds: int) -> Iterator[Row]:
    yield from many_keys(rounds)
    yield large_gradient(rounds)
    yield small_state(rounds)
    yield normalizing("128 images of 84 by 84 bytes", (128, 84, 84), "uint8", rounds)
    yield normalizing("100,000 float64 scalars", (100_000,), "float64", rounds)
