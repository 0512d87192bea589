"""A slot on a GPU stays pinned until the work that reads its views has ended."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
import torch

from weightcast import Publisher, Subscriber


def filled(byte):
    return {"w": torch.full((1000,), byte, dtype=torch.uint8)}


@pytest.fixture
def channel(name, gpu_for_slots):
    """Two slots, of which one holds ones. Gives the publisher and a subscriber."""
    with (
        Publisher(name, filled(1), memory=gpu_for_slots, slots=2) as pub,
        Subscriber(name, device=gpu_for_slots) as sub,
    ):
        pub.publish()
        pub.flush()
        yield pub, sub


def try_to_overwrite(pub):
    """Publishes twos into both slots, unless one is still pinned."""
    with contextlib.suppress(TimeoutError):
        for _ in range(2):
            pub.publish(filled(2), timeout=0.05)
    pub.flush()


def by_pytorch(view):
    return torch.from_dlpack(view)


def as_jax_does(view):
    """It names a side stream, and reads on another."""
    return torch.from_dlpack(view.__dlpack__(stream=torch.cuda.Stream().cuda_stream))


def naming(stream):
    return lambda view: torch.from_dlpack(view.__dlpack__(stream=stream))


def by_pytorch_on_two_streams(view):
    tensor = torch.from_dlpack(view)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.from_dlpack(view)
    return tensor


CONSUMERS = {
    "PyTorch": by_pytorch,
    "PyTorch on two streams": by_pytorch_on_two_streams,
    "JAX": as_jax_does,
    "no stream": naming(None),
    "legacy stream": naming(1),
    "per-thread stream": naming(2),
    "no ordering": naming(-1),
}


@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
def test_a_tensor_dropped_under_queued_work_keeps_its_slot(channel, gpu, consume):
    pub, sub = channel
    seen = gpu.tensor(np.zeros(1000, np.uint8))
    with gpu.busy_stream():
        seen.copy_(consume(sub.snapshot()["w"]))
        with torch.cuda.stream(torch.cuda.default_stream()):
            try_to_overwrite(pub)
    assert (gpu.read(seen) == 1).all()
    assert pub.publish() < pub.publish()  # so both slots are free again


def test_an_actor_that_moves_to_another_stream_keeps_its_old_slot(channel, gpu):
    pub, sub = channel
    seen = gpu.tensor(np.zeros(1000, np.uint8))
    weight = torch.from_dlpack(sub.snapshot()["w"])
    pub.publish(filled(2))
    pub.flush()
    with gpu.busy_stream():
        seen.copy_(weight)
        weight = torch.from_dlpack(sub.snapshot()["w"])
        with torch.cuda.stream(torch.cuda.default_stream()):
            try_to_overwrite(pub)
    assert (gpu.read(seen) == 1).all()


def new_stream(simulated):
    """Not in order with the legacy stream."""
    stream = ctypes.c_void_p()
    simulated.call("cudaStreamCreateWithFlags", ctypes.byref(stream), 1)
    return stream


def test_a_stream_that_is_gone_is_not_used(channel, simulated):
    """CuPy destroys a stream with its object. The simulator ends a process that then uses it."""
    pub, sub = channel
    stream = new_stream(simulated)
    capsule = sub.snapshot()["w"].__dlpack__(stream=stream.value)
    simulated.call("cudaStreamDestroy", stream)
    del capsule
    assert (pub.publish(), pub.publish()) == (2, 3)


def test_dropping_pytorchs_tensor_leaves_a_graph_capture_intact(channel, gpu, simulated):
    pub, sub = channel
    weight = torch.from_dlpack(sub.snapshot()["w"])
    stream, graph = new_stream(simulated), ctypes.c_void_p()
    simulated.call("cudaStreamBeginCapture", stream, 0)
    del weight
    simulated.call("cudaStreamEndCapture", stream, ctypes.byref(graph))
    simulated.call("cudaStreamDestroy", stream)
    assert (pub.publish(), pub.publish()) == (2, 3)


def test_other_threads_run_while_the_last_view_waits_for_the_gpu(channel, simulated):
    pub, sub = channel
    stream = new_stream(simulated)
    capsule = sub.snapshot()["w"].__dlpack__(stream=stream.value)
    sub.close()
    simulated.runtime.gpusim_hold(stream)
    simulated.call("cudaLaunchHostFunc", stream, ctypes.CDLL(None).getpid, None)  # any work
    resume = threading.Timer(0.05, simulated.runtime.gpusim_resume, [stream])
    resume.start()
    del capsule  # which would never return if it kept the GIL
    resume.join()
    simulated.call("cudaStreamDestroy", stream)
    assert (pub.publish(), pub.publish()) == (2, 3)
