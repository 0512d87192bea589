"""weightcast.compat.elf: the wrapper, its games, and Batch."""

import collections
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import weightcast
from support import PATIENCE, Child, interrupt_soon
from weightcast.compat.elf import Batch, Client, GameContext, GCWrapper, tensor_slice

FIELDS = {"s": ((2, 3), np.float32), "a": ((), np.int64), "V": ((), np.float32)}
SPEC = {
    "actor": {"input": ["s", "a"], "reply": ["a", "V"]},
    "end": {"input": [], "reply": None, "batchsize": 4, "timeout_usec": 100},
}


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def act(batch, bonus=0):
    return {"a": batch["a"] + 1, "V": batch["s"].sum((1, 2)).reshape(-1, 1) + bonus}


def wrap(name, callback=act, batchsize=1, **options):
    wrapper = GCWrapper(GameContext(name, FIELDS), batchsize, SPEC, **options)
    wrapper.reg_callback("actor", callback)
    wrapper.reg_callback("end", None)
    wrapper.start()
    return wrapper


def move(client, value):
    inputs = {"s": np.full((2, 3), value, np.float32), "a": value}
    reply = client.send_wait("actor", inputs, timeout=PATIENCE)
    return int(reply["a"]), float(reply["V"])


def play(client, first):
    yield [move(client, value) for value in range(first, first + 10)]


@pytest.mark.parametrize(("use_numpy", "num_recv"), [(False, 1), (True, 2)])
def test_games_in_threads_and_processes_get_their_replies(name, threads, use_numpy, num_recv):
    wrapper = wrap(name, batchsize=2, use_numpy=use_numpy, num_recv=num_recv)
    assert wrapper.name2idx["end"] == list(range(num_recv, 2 * num_recv))
    assert wrapper.idx2name[num_recv] == "end"
    assert wrapper.batches[0]["input"]["a"] is wrapper.batches[0]["reply"]["a"]
    assert isinstance(wrapper.batches[0]["input"]["s"], np.ndarray if use_numpy else torch.Tensor)
    client = Client(name)
    with Child(play, client, 50) as child:
        child.begin()
        local = threads.submit(next, play(client, 0))
        for _ in range(10):
            wrapper.run(bonus=0.5)
        for first, moves in (0, local.result()), (50, child.result()):
            assert moves == [(n + 1, 6 * n + 0.5) for n in range(first, first + 10)]
    wrapper.stop()


def test_a_partial_batch_goes_out_at_its_timeout(name, threads, capsys):
    wrapper, seen = wrap(name), []
    wrapper.reg_callback("end", seen.append)
    reply = threads.submit(Client(name).send_wait, "end", {})
    wrapper.run()
    assert reply.result() == {}
    (batch,) = seen
    assert (batch.batchsize, batch.max_batchsize, batch.GC) == (1, 4, wrapper.GC)
    assert (batch.smem.effective_batchsize(), batch.smem.getSharedMemOptions().idx()) == (1, 1)
    wrapper.printSummary()
    assert "end: 1 rows in 1 batches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        (lambda batch: 1 / 0, ZeroDivisionError, "division"),
        (lambda batch: None, ValueError, r"must return \['V', 'a'\]"),
        (lambda batch: {"a": 1, "V": None}, ValueError, r"returned \['a'\]"),
        (lambda batch: {"a": 1, "V": 1, "pi": 1}, ValueError, "'pi'"),
        (lambda batch: {"a": [1, 2], "V": 1}, ValueError, "'a' has shape"),
    ],
)
def test_a_failed_callback_fails_its_games_and_no_others(name, threads, callback, error, message):
    wrapper, client = wrap(name, callback), Client(name)
    failed = threads.submit(move, client, 1)
    with pytest.raises(error, match=message):
        wrapper.run()
    with pytest.raises(weightcast.RejectedError, match=message):
        failed.result()
    wrapper.reg_callback("actor", lambda batch: {"a": [9], "V": 0.25})
    served = threads.submit(move, client, 2)
    wrapper.run()
    assert served.result() == (9, 0.25)


def test_ctrl_c_and_stop_end_the_games_with_an_error(name, threads):
    wrapper, client = wrap(name, batchsize=2), Client(name)
    waiting = threads.submit(move, client, 1)
    with pytest.raises(KeyboardInterrupt), interrupt_soon():
        wrapper.run()
    before = signal.getsignal(signal.SIGINT)
    wrapper.reg_sig_int()
    with pytest.raises(SystemExit), interrupt_soon(signal.signal(signal.SIGINT, before)):
        wrapper.run()
    with pytest.raises(weightcast.PeerLostError):
        waiting.result()
    wrapper.stop()
    with pytest.raises(weightcast.ClosedError):
        wrapper.run()


def test_rows_can_lie_along_another_dimension(name, threads):
    spec = {"train": {"input": ["s"], "reply": ["s"], "timeout_usec": 1}}
    wrapper = GCWrapper(GameContext(name, FIELDS), 4, spec, batchdim=1, histdim=0)

    def callback(batch):
        assert batch["s"].shape == (2, 1, 3)
        return {"s": batch["s"] + batch.hist(1, "s")}

    wrapper.reg_callback("train", callback)
    reply = threads.submit(Client(name).send_wait, "train", {"s": [[1, 2, 3], [10, 20, 30]]})
    wrapper.run()
    assert reply.result()["s"].tolist() == [[11, 22, 33], [20, 40, 60]]


@pytest.mark.parametrize("stack", [list, collections.deque])
def test_a_stack_of_frames_is_sent_without_a_python_object_for_each_pixel(name, threads, stack):
    frames = stack(np.full((256, 256), value, np.float32) for value in range(4))
    context = GameContext(name, {"s": ((4, 256, 256), np.float32), "V": ((), np.float32)})
    wrapper = GCWrapper(context, 1, {"actor": {"input": ["s"], "reply": ["V"]}})
    wrapper.reg_callback("actor", lambda batch: {"V": batch["s"].mean((1, 2, 3))})
    served, client = threads.submit(wrapper.run), Client(name)
    tracemalloc.start()
    try:
        assert client.send_wait("actor", {"s": frames}, timeout=PATIENCE)["V"] == 1.5
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    served.result()
    assert peak_bytes < 4 * sum(frame.nbytes for frame in frames)


def test_mistakes_in_setting_up_are_named(name):
    with pytest.raises(ValueError, match="'pi'"):
        GCWrapper(GameContext(name, FIELDS), 1, {"actor": {"input": ["pi"]}})
    with pytest.raises(ValueError, match="too few dimensions"):
        GCWrapper(GameContext(name, FIELDS), 1, SPEC, batchdim=1)
    wrapper = GCWrapper(GameContext(name, FIELDS), 1, SPEC)
    assert wrapper.reg_callback_if_exists("actor", act)
    assert not wrapper.reg_callback_if_exists("critic", act)
    with pytest.raises(ValueError, match="'critic'"):
        wrapper.reg_callback("critic", act)
    with pytest.raises(ValueError, match="'end' has no callback"):
        wrapper.start()
    with pytest.raises(ValueError, match=r"cannot hold 1\.5"):
        move(Client(name), 1.5)


def test_a_batch_slices_copies_and_falls_back_to_last():
    batch = Batch(_histdim=1, s=torch.arange(6.0).view(3, 2), last_r=torch.arange(3.0))
    assert "r" in batch
    assert "q" not in batch
    assert batch["r"].tolist() == [1, 2]
    with pytest.raises(KeyError):
        batch["q"]
    assert batch.first_k(2)["s"].data_ptr() == batch["s"].data_ptr()
    assert (
        batch.hist(1, "s").tolist() == tensor_slice(batch["s"], 1, -1).tolist() == [[1], [3], [5]]
    )
    assert batch.half()["s"].dtype == torch.float16
    assert batch.empty_copy().add("x", 1).batch == {"x": 1}

    saved = batch.cpu2cpu()
    assert batch.copy_from({"last_r": [7, 8, 9], "x": 0}) == (["x"], ["s"])
    assert batch.to_numpy()["last_r"].tolist() == [7, 8, 9]
    batch.setzero()
    assert not batch["s"].any()
    saved.transfer_cpu2cpu(batch)
    assert batch["r"].tolist() == [1, 2]
