"""weightcast.Pool: how long a set is held, and what travels between processes."""

import itertools
import os
import pickle
import sys

import numpy as np
import pytest
import torch

import weightcast
from support import Child, interrupt_soon

SPEC = {"image": ((2, 3), np.float32), "label": (2, torch.int64)}


def is_exhausted(pool):
    try:
        pool.acquire(timeout=0)
    except weightcast.TimeoutError:
        return True
    return False


def send_filled(pool, value):
    with pool.acquire() as buffers:
        for view in buffers.values():
            np.from_dlpack(view)[...] = value
        return buffers.send()


def fill_and_send(pool):
    yield send_filled(pool, 7)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_ticket_outlives_its_sender_and_is_good_once(name, method):
    with weightcast.Pool(name, SPEC, sets=2) as pool:
        with Child(fill_and_send, pool, method=method) as child:
            ticket = child.step()
            child.finish()
        buffers = pool.redeem(ticket)
        assert torch.equal(torch.from_dlpack(buffers["image"]), torch.full((2, 3), 7.0))
        with pytest.raises(weightcast.InvalidError, match="stale"):
            pool.redeem(ticket)


@pytest.mark.parametrize("convert", [lambda view: view, np.from_dlpack, torch.from_dlpack])
def test_a_set_is_held_while_any_view_or_slice_lives(name, convert):
    with weightcast.Pool(name, SPEC, sets=1) as pool:
        with pool.acquire() as buffers:
            kept = convert(buffers["image"])
            kept = kept if isinstance(kept, weightcast.View) else kept[1:, 0]
            pool.redeem(buffers.send())
        assert is_exhausted(pool)
        with pytest.raises(weightcast.ClosedError):
            buffers["image"]
        del kept
        assert not is_exhausted(pool)


def test_a_tensor_outlives_its_pool_and_then_takes_the_files_along(name):
    with weightcast.Pool(name, SPEC) as pool:
        label = torch.from_dlpack(pool.redeem(send_filled(pool, 3))["label"])
    assert label.tolist() == [3, 3]
    with pytest.raises(weightcast.ClosedError):
        pool.acquire()
    del label
    assert f"weightcast.{name}" not in os.listdir(os.environ["WEIGHTCAST_DIR"])


def act(name):
    """An actor's whole loop."""
    with weightcast.Pool.attach(name) as pool:
        yield
        try:
            for step in itertools.count():
                with pool.acquire(timeout=None) as buffers:
                    buffers["label"] = [step, step]
                    buffers.put()
        except weightcast.PeerLostError as error:
            yield error.finished


def take_step(pool):
    with pool.get() as buffers:
        return int(np.from_dlpack(buffers["label"])[0])


def learn(name):
    with weightcast.Pool(name, SPEC, sets=2) as pool:
        yield
        with pool.get():
            yield take_step(pool)


def test_an_actor_lives_through_its_learners_restarts_and_ends_with_it(name):
    with Child(learn, name) as learner, Child(act, name) as actor:
        learner.step()
        actor.step()
        actor.begin()
        assert learner.step() == 1
        learner.kill()
        with pytest.raises(ZeroDivisionError), weightcast.Pool(name, SPEC, sets=2) as pool:
            assert [take_step(pool) for _ in range(3)] == [2, 3, 4]
            raise ZeroDivisionError
        with pytest.raises(SystemExit), weightcast.Pool(name, SPEC, sets=2) as pool:
            assert [take_step(pool) for _ in range(3)] == [5, 6, 7]
            sys.exit(0)
        assert actor.result() is True
        actor.finish()


def test_an_exception_in_the_owners_block_is_no_finish(name):
    with pytest.raises(ZeroDivisionError), weightcast.Pool(name, SPEC, sets=1):
        actor = weightcast.Pool.attach(name)
        raise ZeroDivisionError
    with actor:
        actor.acquire().put()
        with pytest.raises(TimeoutError, match="the queue holds 1; its owner is lost"):
            actor.acquire(timeout=0)


def test_a_put_releases_the_set_but_not_its_views(name):
    with weightcast.Pool(name, SPEC, sets=1) as pool:
        buffers = pool.acquire()
        label = np.from_dlpack(buffers["label"])
        buffers.put()
        for use in buffers.put, buffers.__enter__, lambda: buffers.__setitem__("label", [1, 2]):
            with pytest.raises(weightcast.ClosedError, match="released or put"):
                use()
        assert pool.get(timeout=0).index == buffers.index
        assert is_exhausted(pool)
        del label
        assert not is_exhausted(pool)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_get_ends_on_a_timeout_on_ctrl_c_and_on_a_shutdown(name, monkeypatch):
    with weightcast.Pool(name, SPEC) as pool:
        with pytest.raises(TimeoutError, match="a set to be put"):
            pool.get(timeout=0.01)
        with pytest.raises(KeyboardInterrupt), interrupt_soon():
            pool.get()
        monkeypatch.setattr(weightcast._buffers.pool, "PATIENCE", 0.01)
        with pytest.raises(RuntimeWarning, match="still waiting"):
            pool.get(timeout=None)
        shut_down = interrupt_soon(lambda *_: pool.shutdown())
        with pytest.raises(weightcast.PeerLostError) as raised, shut_down:
            pool.get()
        assert raised.value.finished


def test_a_buffer_takes_a_tensor_by_assignment(name, place):
    values = np.arange(6, dtype=np.float64).reshape(2, 3)
    with weightcast.Pool(name, {**SPEC, "step": ((), "int32")}) as pool:
        with pool.acquire() as buffers:
            buffers["image"] = place.tensor(values)
            buffers["label"] = torch.tensor([[1, 2], [3, 4]])[:, 1]
            buffers["step"] = 7
            buffers.put()
        got = {key: np.from_dlpack(view).tolist() for key, view in pool.get().items()}
        assert got == {"image": values.tolist(), "label": [2, 4], "step": 7}


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("imag", np.zeros((2, 3)), weightcast.MissingKeyError, "no buffer 'imag'.*'image'"),
        ("image", np.zeros((3, 2)), weightcast.MismatchError, r"image.*\[2, 3\]"),
        ("image", 0.5, weightcast.MismatchError, r"image.*\[2, 3\]"),
        ("label", np.zeros(2), weightcast.MismatchError, "label.*int64"),
        ("label", [1, 2.5], weightcast.MismatchError, "label.*2.5"),
        ("label", "12", weightcast.InvalidTypeError, "label"),
    ],
)
def test_a_wrong_assignment_is_named(name, key, value, error, message):
    with weightcast.Pool(name, SPEC) as pool, pytest.raises(error, match=message):
        pool.acquire()[key] = value


def test_a_ticket_travels_in_an_int64_array_or_tensor(name):
    for make in (np.array, torch.tensor) * 10:
        with weightcast.Pool(name, SPEC) as pool:
            tickets = make([0, 0])
            tickets[1] = send_filled(pool, 1)
            assert pool.redeem(tickets[1]).index == 0


def hold(pool):
    with pool.acquire():
        yield os.getpid()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_exhausted_pool_names_the_holder_and_outlasts_its_death(name, monkeypatch):
    monkeypatch.setattr(weightcast._buffers.pool, "PATIENCE", 0.01)
    with weightcast.Pool(name, SPEC, sets=1) as pool, Child(hold, pool) as child:
        holder = f"pid {child.step()} holds 1"
        with pytest.raises(TimeoutError, match=holder):
            pool.acquire(timeout=0.01)
        with pytest.raises(RuntimeWarning, match=holder):
            pool.acquire(timeout=None)
        child.kill()
        assert pool.acquire(timeout=None).index == 0


def test_a_wait_ends_on_ctrl_c_and_on_a_shutdown(name):
    with weightcast.Pool(name, SPEC, sets=1) as pool, pool.acquire():
        with pytest.raises(KeyboardInterrupt), interrupt_soon():
            pool.acquire()
        with pytest.raises(weightcast.PeerLostError), interrupt_soon(lambda *_: pool.shutdown()):
            pool.acquire()


def test_an_exhausted_pool_voids_an_expired_ticket(name):
    with weightcast.Pool(name, SPEC, sets=1, expiry=0.01) as pool:
        ticket = send_filled(pool, 1)
        pool.acquire()
        with pytest.raises(weightcast.InvalidError, match="expired"):
            pool.redeem(ticket)


def test_an_upload_casts_into_the_callers_tensors(name, place):
    with weightcast.Pool(name, SPEC) as pool:
        image = place.tensor(np.zeros((2, 3), np.float16))
        pool.redeem(send_filled(pool, 5)).upload({"image": image})
        assert (place.read(image) == 5).all()


def test_a_set_is_not_reused_before_its_late_upload(name, gpu):
    with weightcast.Pool(name, SPEC, sets=1) as pool:
        pool.pin(gpu.device)
        image = gpu.tensor(np.zeros((2, 3), np.float32))
        pool.redeem(send_filled(pool, 4)).upload({"image": image})
        pool.acquire()
        with gpu.busy_stream():
            pool.redeem(send_filled(pool, 5)).upload({"image": image})
            assert is_exhausted(pool)
        send_filled(pool, 6)
        assert (gpu.read(image) == 5).all()


def test_a_spec_may_have_tensors_scalars_and_empty_buffers(name):
    spec = {"half": torch.ones(3, dtype=torch.bfloat16), "é": ((), "bool"), "none": (0, "uint8")}
    with weightcast.Pool(name, spec, sets=3) as pool, pickle.loads(pickle.dumps(pool)) as other:
        expected = {"half": ((3,), "bfloat16"), "é": ((), "bool"), "none": ((0,), "uint8")}
        assert (other.sets, other.tensors) == (3, expected)
        assert [torch.from_dlpack(view).numel() for view in other.acquire().values()] == [3, 1, 0]


@pytest.mark.parametrize(
    ("spec", "sets", "message"),
    [
        ({}, 1, "at least one tensor"),
        ([1], 1, "mapping"),
        ({"a": 3}, 1, "'a' must be described"),
        ({"a": ((2,), object)}, 1, "not a dtype"),
        ({"a": ((-1,), "int8")}, 1, "negative"),
        ({"a": ((1,) * 9, "int8")}, 1, "rank 9"),
        ({"a": ((2.5,), "int8")}, 1, "integer"),
        ({1: ((2,), "int8")}, 1, "must be a str"),
        (SPEC, 0, "1 to 4096 sets"),
        (SPEC, 2**32 + 1, "too large"),
    ],
)
def test_a_wrong_spec_is_named(name, spec, sets, message):
    with pytest.raises(weightcast.Error, match=message):
        weightcast.Pool(name, spec, sets=sets)


@pytest.mark.parametrize("ticket", [None, "1", -1, 2**64, 0])
def test_a_wrong_ticket_is_an_error(name, ticket):
    with (
        weightcast.Pool(name, SPEC) as pool,
        pytest.raises(weightcast.InvalidError, match="ticket"),
    ):
        pool.redeem(ticket)


def test_arrays_are_writable_where_numpy_takes_views_to_be_read_only(name, monkeypatch):
    from_dlpack = np.from_dlpack

    def as_before_numpy_2(view):
        array = from_dlpack(view)
        array.flags.writeable = False
        return array

    monkeypatch.setattr(np, "from_dlpack", as_before_numpy_2)
    with weightcast.Pool(name, SPEC, sets=1) as pool:
        label = weightcast._weights.dlpack.to_numpy(pool.acquire()["label"])
        label[:] = 9
        assert is_exhausted(pool)
        del label
        assert from_dlpack(pool.acquire()["label"]).tolist() == [9, 9]
