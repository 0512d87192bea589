"""weightcast.Batcher between threads and processes, and its example."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import weightcast
from support import PATIENCE, Child, interrupt_soon
from weightcast import Batcher, Label


def labels(batch_size=2, deadline=None):
    return {"act": Label({"x": (3, "float32")}, {"y": ((), "float32")}, batch_size, deadline)}


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def ask(batcher, value):
    return batcher.submit("act", {"x": np.full(3, value, np.float64)}, timeout=PATIENCE)["y"]


def serve_sums(batcher):
    with batcher.next(PATIENCE) as batch:
        x = torch.from_dlpack(batch.inputs["x"])
        assert x.is_contiguous()
        batch.reply({"y": x.sum(1)})
        return batch.rows


def play(batcher, first):
    yield [float(ask(batcher, first + step)) for step in range(20)]


def test_threads_and_processes_each_get_their_own_replies(name, threads):
    with (
        Batcher(name, labels(3)) as batcher,
        Child(play, batcher, 100, method="fork") as forked,
        Child(play, batcher, 200) as pickled,
    ):
        forked.begin()
        pickled.begin()
        local = threads.submit(next, play(batcher, 0))
        assert [serve_sums(batcher) for _ in range(20)] == [3] * 20
        for first, sums in (0, local.result()), (100, forked.result()), (200, pickled.result()):
            assert sums == [3 * (first + step) for step in range(20)]


def test_several_rows_come_back_in_the_callers_framework_at_the_deadline(name, threads):
    with Batcher(name, labels(8, deadline=0.001)) as batcher:
        x = torch.arange(6.0).view(3, 2).T
        replies = threads.submit(batcher.submit, "act", {"x": x}, rows=2)
        assert serve_sums(batcher) == 2
        assert torch.equal(replies.result()["y"], x.sum(1))


def test_a_reply_may_be_written_in_place_through_tensors_made_once(name, threads):
    with Batcher(name, labels(1)) as batcher:
        buffers = [np.from_dlpack(batcher.buffer("act", index)["y"]) for index in range(3)]
        for value in range(4):
            reply = threads.submit(ask, batcher, 0)
            with batcher.next() as batch:
                buffers[batch.buffer][: batch.rows] = value
                assert np.from_dlpack(batch.replies["y"])[0] == value
                batch.reply()
            assert reply.result() == value
        with pytest.raises(weightcast.InvalidError, match="no buffer 3"):
            batcher.buffer("act", 3)
    assert max(buffer[0] for buffer in buffers) == 3  # still mapped


@pytest.mark.parametrize("buffers", [1, 3])
def test_what_a_reply_in_place_skips_is_zero_or_the_clients_own_input(name, threads, buffers):
    field = ((), "int64")
    label = Label({"state": field}, {"state": field, "value": field}, 2, buffers=buffers)
    with Batcher(name, {"act": label}) as batcher:

        def exchange(states, rows_written):
            replies = threads.submit(batcher.submit, "act", {"state": states}, rows=2)
            with batcher.next(PATIENCE) as batch:
                for view in batch.replies.values():
                    np.asarray(view)[:rows_written] = 111
                batch.reply()
            return {key: value.tolist() for key, value in replies.result().items()}

        assert exchange([1, 2], 2) == {"state": [111, 111], "value": [111, 111]}
        assert exchange([3, 4], 1) == {"state": [111, 4], "value": [111, 0]}
        assert exchange([5, 6], 0) == {"state": [5, 6], "value": [0, 0]}


def ask_once(name, value):
    with Batcher.attach(name) as client:
        yield os.getpid()
        yield float(ask(client, value))


def test_others_are_served_while_stopped_clients_hold_every_buffer(name, threads):
    label = Label({"x": (3, "float32")}, {"y": ((), "float32")}, 1, buffers=2)
    with Batcher(name, {"act": label}) as batcher, contextlib.ExitStack() as stack:
        views = [batcher.buffer("act", index) for index in range(2)]
        stopped = []
        for value in 10, 20, 30:
            child = stack.enter_context(Child(ask_once, name, value, method="fork"))
            pid = child.step()
            child.begin()
            with batcher.next(PATIENCE) as batch:
                os.kill(pid, signal.SIGSTOP)
                os.waitid(os.P_PID, pid, os.WSTOPPED)
                x, y = (np.asarray(views[batch.buffer][field]) for field in "xy")
                y[:] = x.sum(1)
                batch.reply()
            stopped.append((child, pid, value))
        for value in range(5):
            served = threads.submit(ask, batcher, value)
            serve_sums(batcher)
            assert served.result() == 3 * value
        for child, pid, value in stopped:
            os.kill(pid, signal.SIGCONT)
            assert child.result() == 3 * value


def echo(name, threads, field, inputs):
    """What comes back through fields that are both inputs and replies."""
    fields = dict.fromkeys(inputs, field)
    with Batcher(name, {"echo": Label(fields, fields, 1)}) as batcher:
        replies = threads.submit(batcher.submit, "echo", inputs)
        batcher.next(PATIENCE).reply()
        return replies.result()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", -(2**63)),
        ("uint64", [2**64 - 1, 1]),
        ("int8", (3.0, np.int64(-128), True)),
        ("bool", True),
        ("bool", [[0], [1]]),
        ("float32", 2**100),
        ("float16", [1, -0.5, float("inf")]),
        ("float64", 0.1),
        ("complex64", 2),
        ("complex64", [1j, 2]),
        ("uint8", [np.arange(2), np.arange(254, 256)]),
        ("int64", [2**53 + 1, 1.0]),
    ],
)
def test_python_numbers_and_lists_arrive_exactly(name, threads, dtype, value):
    reply = echo(name, threads, (np.shape(value), dtype), {"x": value})["x"]
    assert (reply.dtype, reply.tolist()) == (dtype, np.array(value, object).tolist())


def test_a_python_float_is_rounded_and_the_first_tensor_chooses_the_framework(name, threads):
    replies = echo(name, threads, ((), "bfloat16"), {"reward": 0.1, "x": torch.tensor(0.1)})
    assert torch.equal(replies["reward"], torch.tensor(0.1, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("int64", 1.5, "cannot hold 1.5: pass an integer"),
        ("int64", float("nan"), "cannot hold nan"),
        ("int64", 2**63, "cannot hold 9223372036854775808"),
        ("uint8", [0, -1], "cannot hold -1: pass an integer from 0 to 255"),
        ("uint8", [np.arange(2), np.arange(255, 257)], "cannot hold 256"),
        ("bool", 2, "cannot hold 2"),
        ("float64", [0.5, -(2**53) - 1], "cannot hold -9007199254740993"),
        ("float32", [0.5, 2**24 + 1], "cannot hold 16777217: pass it as a float"),
        ("float16", 2**16, "cannot hold 65536"),
        ("float32", [1, None], "but it has None"),
        ("float32", [[1], [1, 2]], "equally long"),
        ("float32", [np.zeros((1, 2)), np.zeros((1, 3))], "equally long"),
    ],
)
def test_a_number_that_its_field_cannot_hold_is_named(name, dtype, value, message):
    with (
        Batcher(name, {"act": Label({"x": ((), dtype)}, {}, 1)}) as batcher,
        pytest.raises(weightcast.Error, match=f"input 'x'.*{message}"),
    ):
        batcher.submit("act", {"x": value}, timeout=0)


def test_an_upload_and_a_reply_use_the_callers_device(name, threads, place):
    with Batcher(name, labels(4, deadline=0)) as batcher:
        reply = threads.submit(ask, batcher, 2)
        x = place.tensor(np.zeros((1, 3), np.float32))
        with batcher.next() as batch:
            batch.upload({"x": x})
            batch.reply({"y": place.tensor(place.read(x).sum(1))})
        assert reply.result() == 6


def raise_inside(batcher):
    with pytest.raises(ZeroDivisionError), batcher.next():
        raise ZeroDivisionError("no move")


def reply_wrongly(batcher):
    with batcher.next() as batch, pytest.raises(weightcast.MismatchError, match=r"float32\[2\]"):
        batch.reply({"y": torch.zeros(2)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (raise_inside, "ZeroDivisionError.*no move"),
        (reply_wrongly, "left unanswered"),
        (Batcher.next, "dropped unanswered"),
        (lambda batcher: batcher.next().reject("é\0\udc80" * 200), "é"),
    ],
)
def test_a_servers_mistake_rejects_that_batch_alone(name, threads, mistake, message):
    with Batcher(name, labels(1)) as batcher:
        failed = threads.submit(ask, batcher, 1)
        mistake(batcher)
        with pytest.raises(weightcast.RejectedError, match=message):
            failed.result()
        served = threads.submit(ask, batcher, 2)
        serve_sums(batcher)
        assert served.result() == 6


def take_a_batch(name):
    with Batcher(name, labels(1)) as batcher:
        yield
        batch = batcher.next()
        yield batch.rows
    yield


@pytest.mark.parametrize("end", [Child.kill, Child.step])
def test_a_client_outlasts_a_server_that_dies_or_closes(name, threads, end):
    with Child(take_a_batch, name) as server:
        server.step()
        with Batcher.attach(name) as client:
            lost = threads.submit(ask, client, 1)
            assert server.step() == 1
            end(server)
            with pytest.raises(weightcast.PeerLostError) as error:
                lost.result()
            assert error.value.finished == (end is Child.step)
            with Batcher(name, client.labels) as successor:
                served = threads.submit(ask, client, 2)
                serve_sums(successor)
                assert served.result() == 6


@pytest.mark.parametrize(
    ("ending", "finished"), [(SystemExit(0), True), (SystemExit(1), False), (KeyError(), False)]
)
def test_a_server_has_finished_only_if_its_block_ended_well(name, ending, finished):
    with contextlib.suppress(type(ending)), Batcher(name, labels()) as batcher:
        client, view = Batcher.attach(name), batcher.buffer("act", 0)
        raise ending
    del view  # which kept the server's handle open
    with client, pytest.raises(weightcast.PeerLostError) as error:
        ask(client, 1)
    assert error.value.finished == finished


def act_until_finished(client):
    sums = []
    with contextlib.suppress(weightcast.PeerLostError):
        while True:
            sums.append(float(client.submit("act", {"x": [len(sums)] * 3}, retry=True)["y"]))
    return sums


def test_an_actor_with_retry_outlasts_a_killed_server_and_ends_with_the_last(name, threads, caplog):
    with Child(take_a_batch, name, method="fork") as server:
        server.step()
        with Batcher.attach(name) as client:
            sums = threads.submit(act_until_finished, client)
            server.step()
            server.kill()
            with pytest.raises(TimeoutError, match="a new server"):
                client.submit("act", {"x": [0, 0, 0]}, timeout=0.01, retry=True)
            with Batcher(name, client.labels) as successor:
                for _ in range(4):
                    serve_sums(successor)
            assert sums.result(PATIENCE) == [0, 3, 6, 9]
    assert "died or given up; waiting for a new server" in caplog.text


def test_waits_end_on_ctrl_c_a_timeout_and_a_close(name):
    with Batcher(name, labels()) as batcher:
        with pytest.raises(KeyboardInterrupt), interrupt_soon():
            ask(batcher, 1)
        with pytest.raises(TimeoutError):
            batcher.next(timeout=0.01)
        with pytest.raises(weightcast.ClosedError), interrupt_soon(lambda *_: batcher.close()):
            batcher.next()


@pytest.mark.parametrize(
    ("label", "inputs", "rows", "message"),
    [
        ("think", {}, None, 'no label "think"'),
        ("act", {}, None, 'input "x" is missing'),
        ("act", {"x": np.zeros(4, np.float32)}, None, r"needs float32\[3\]"),
        ("act", {"x": np.zeros(3, np.int32)}, None, "int32"),
        ("act", {"x": "123"}, None, "not a tensor"),
        ("act", {"x": 1.5}, None, r"needs float32\[3\]"),
        ("act", {"z": 1}, None, 'no input "z"'),
        ("act", [], None, "mapping"),
        ("act", {}, 0, "at least one row"),
        ("act", {}, 2**31, "do not fit"),
    ],
)
def test_a_wrong_request_is_named(name, label, inputs, rows, message):
    with Batcher(name, labels()) as batcher, pytest.raises(weightcast.Error, match=message):
        batcher.submit(label, inputs, rows=rows, timeout=0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({}, "1 to 256 labels"),
        ({"act": {}}, "must be a weightcast.Label"),
        ({"act": Label({}, {}, 0)}, "1 to 65536 rows"),
        ({"act": Label({}, {}, 1, buffers=0)}, "one buffer"),
        ({"act": Label({}, {}, 1, deadline=-1)}, "at least 0 seconds"),
    ],
)
def test_a_wrong_label_is_named(name, wrong, message):
    with pytest.raises(weightcast.Error, match=message):
        Batcher(name, wrong)


def test_the_example_teaches_games_in_c_through_a_batcher_and_a_channel(tmp_path):
    game = Path(weightcast._native.__file__).parents[2] / "tests/batcher/example_game"
    if not game.exists():
        pytest.skip("this build has no C tests, whose example_game is needed")
    train = Path(__file__).parents[2] / "docs/examples/batched_games/train.py"
    environment = {**os.environ, "WEIGHTCAST_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, train, game], text=True, env=environment)
    for seed in range(4):
        rounds = re.findall(rf"game {seed}: won (\d+) of 100, now against version (\d+)", output)
        wins, versions = np.array(rounds, int).T
        assert wins[-1] >= 80
        assert versions[-1] > 1
        assert (np.diff(versions) > 0).all()
    assert not list(tmp_path.iterdir())
