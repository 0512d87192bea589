"""weightcast.compat.crumpets, alone and inside crumpets' own pipeline."""

import itertools
import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

import weightcast
from support import PATIENCE, Child
from weightcast.compat.crumpets import DummyTensorManager, SharedTensorManager, shared_tensor

SPECS = {"image": ((3, 4), np.uint8, 0), "label": ((), torch.int64)}


def make_manager(buffers=2):
    return SharedTensorManager(buffers, 5, SPECS, device="cpu")


def produce(manager, value):
    arrays = manager.next()
    for array in arrays.values():
        array[...] = value
    return manager.pack(arrays)


def free_sets(manager):
    held = []
    with pytest.raises(weightcast.TimeoutError):
        while True:
            held.append(manager._pool.acquire(timeout=0))
    return len(held)


def test_the_wire_format_and_attributes_are_crumpets():
    manager = make_manager()
    message = produce(manager, 1)
    assert message.hex() == "82a5696d616765d7739200a5696d616765a56c6162656cd7739200a56c6162656c"
    assert manager.buffer_specs == {"image": ((5, 3, 4), np.uint8), "label": ((5,), torch.int64)}
    assert (manager.num_buffers, manager.batch_size, manager.device.type) == (2, 5, "cpu")
    assert torch.equal(manager.unpack(memoryview(message))["label"], torch.ones(5).long())


def test_a_message_is_unpacked_once_even_after_its_set_is_sent_again():
    manager = make_manager()
    old = produce(manager, 1)
    manager.unpack(old)
    new = produce(manager, 2)
    with pytest.raises(weightcast.InvalidError, match="stale"):
        manager.unpack(old)
    assert manager.unpack(new)["label"][0] == 2
    assert free_sets(manager) == 2


def work(manager):
    value = yield
    while True:
        value = yield produce(manager, value)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_kept_slices_are_never_overwritten(method):
    manager = make_manager(4)
    kept = {}
    with Child(work, manager, method=method) as worker:
        worker.step()
        for value in range(200):
            kept[value] = manager.unpack(worker.step(value))["image"][1:2, 0]
            assert all((part == value).all() for value, part in kept.items())
            kept.pop(value - 3, None)
    assert free_sets(manager) == 1


def hoard(manager):
    arrays = manager.next()
    yield len(arrays)
    yield manager.next()


def test_killed_workers_lose_nothing_and_a_close_ends_the_others():
    manager = make_manager()
    with Child(hoard, manager) as killed, Child(hoard, manager) as waiting:
        assert killed.step() == waiting.step() == 2
        killed.begin()
        killed.kill()
        arrays = manager.next()
        waiting.begin()
        manager.close()
        assert waiting.result() is None
    assert manager.next() is None
    assert manager.unpack(manager.pack(arrays))["label"].shape == (5,)


def pack_both(manager):
    yield produce(manager, 1), produce(manager, 2)


def test_a_worker_killed_after_pack_loses_neither_its_sets_nor_a_delivered_message():
    manager = make_manager()
    for _ in range(3):
        with Child(pack_both, manager) as worker:
            delivered, _lost = worker.step()
            assert free_sets(manager) == 0
            worker.kill()
        later = [produce(manager, value) for value in (3, 4) if free_sets(manager)]
        assert [manager.unpack(message)["label"][0] for message in later] == [3, 4]
        batch = manager.unpack(delivered)
        assert torch.equal(batch["image"], torch.ones(5, 3, 4, dtype=torch.uint8))
        assert torch.equal(batch["label"], torch.ones(5, dtype=torch.int64))
        assert free_sets(manager) == 2
        with pytest.raises(weightcast.InvalidError, match="stale"):
            manager.unpack(delivered)


def test_a_set_returns_from_any_thread_and_after_a_pack_that_fails():
    manager = make_manager()
    batches = [manager.unpack(produce(manager, 1))]
    with pytest.raises(TypeError, match="object"):
        manager.pack([manager.next(), object()])
    assert free_sets(manager) == 1
    thread = threading.Thread(target=batches.clear)
    thread.start()
    thread.join()
    assert free_sets(manager) == 2


def test_other_values_travel_in_the_message():
    manager = make_manager()
    dead = {id(array) for array in manager.next().values()}
    foreign = [np.arange(3) for _ in range(1000)]
    foreign = [array for array in foreign if id(array) in dead] or foreign[:1]
    values = [np.float32(1.5), 2j, msgpack.ExtType(7, b"x"), {"text": b"bytes"}]
    part = manager.next()["image"][:2, 1]
    got = manager.unpack(manager.pack([foreign, values, part]))
    assert all(array.tolist() == [0, 1, 2] for array in got[0])
    assert got[1] == values
    assert got[2].shape == (2, 4)
    assert free_sets(manager) == 1
    del part
    assert free_sets(manager) == 2


def test_the_dummy_manager_gives_inline_arrays_as_tensors():
    manager = DummyTensorManager("cpu")
    with pytest.raises(NotImplementedError):
        manager.next()
    got = manager.unpack(manager.pack({"a": np.eye(2, dtype=np.float32)}))
    assert torch.equal(got["a"], torch.eye(2))
    pickled = msgpack.packb({b"nd": True, b"type": [("", "|O")], b"shape": [1], b"data": b""})
    with pytest.raises(weightcast.InvalidError, match="not unpickled"):
        manager.unpack(pickled)


def test_a_shared_tensor_is_shared():
    tensor = shared_tensor((2, 3), "u1", "cpu")
    assert (tensor.shape, tensor.dtype, tensor.is_shared()) == ((2, 3), torch.uint8, True)


def test_a_shared_tensor_for_a_gpu_is_shared_as_well_as_pinned(gpu):
    tensor = shared_tensor((2,), np.int32).zero_()
    child = multiprocessing.get_context("fork").Process(target=tensor.fill_, args=(7,))
    child.start()
    child.join()
    assert tensor.tolist() == [7, 7]


@pytest.mark.heavy
def test_inline_values_are_those_of_msgpack_numpy():
    import msgpack_numpy

    manager = make_manager()
    record = np.ones(2, [("a", "<i4"), ("b", [("c", "<f8", (2,))])])
    for value in np.eye(3)[:, ::2], np.zeros((0, 2)), np.array(3), record, np.int8(3), 1 + 2j:
        message = msgpack.packb(value, default=msgpack_numpy.encode)
        assert manager.pack(value) == message
        np.testing.assert_array_equal(manager.unpack(message), value, strict=True)


def run_pipeline():
    """crumpets' loader, workers and ZeroMQ sockets, which are ipc:// files in this folder."""
    import crumpets.torch.dataloader as theirs
    from crumpets.broker import BufferWorker

    class Painter(BufferWorker):
        def prepare(self, sample, batch, buffers):
            buffers["image"][...] = sample["image"]
            buffers["label"][...] = sample["label"]
            batch["names"].append(sample["name"])

    multiprocessing.set_start_method("fork")
    theirs.SharedTensorManager = SharedTensorManager
    worker = Painter()
    worker.add_buffer("image", ((3, 8, 8), np.uint8))
    worker.add_buffer("label", ((1,), np.int64))
    pack = DummyTensorManager("cpu").pack
    samples = (
        pack({"image": np.full((3, 8, 8), n % 251, np.uint8), "label": n, "name": f"n{n}"})
        for n in itertools.count()
    )
    loader = theirs.TorchTurboDataLoader(samples, 4, worker, 2, length=800, device="cpu")
    assert isinstance(loader.consumer.buffer_manager, SharedTensorManager)
    seen, kept = [], None
    with loader:
        for _, (batch,) in loader:
            labels = batch["label"][:, 0].tolist()
            assert labels == list(range(labels[0], labels[0] + 4))
            assert batch["names"] == [f"n{n}" for n in labels]
            assert (batch["image"] == (batch["label"] % 251).view(4, 1, 1, 1)).all()
            kept = kept or (batch["label"][1:, 0], labels[1:])
            assert kept[0].tolist() == kept[1]
            seen += labels
    assert len(set(seen)) == 800


@pytest.mark.heavy
def test_crumpets_own_pipeline_delivers_correct_batches_and_leaves_nothing(tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    shared.mkdir()
    monkeypatch.setenv("WEIGHTCAST_DIR", str(shared))
    subprocess.run([sys.executable, Path(__file__)], cwd=tmp_path, check=True, timeout=PATIENCE)
    assert not list(shared.iterdir())


if __name__ == "__main__":
    run_pipeline()
