"""What only a GPU has: streams, devices and mirrors."""

import threading

import numpy as np
import pytest
import torch

import places
import weightcast
from support import assert_same, policy
from weightcast import Publisher, Subscriber


class PlainTensor:
    """A tensor as a framework has it that offers only `__dlpack__`, and so names no stream."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self):
        return torch.utils.dlpack.to_dlpack(self.tensor)


def zeros(place):
    return {"w": place.tensor(np.zeros(1000, np.uint8))}


def test_a_publish_includes_work_still_queued_on_the_current_stream(name, gpu):
    source, mine = zeros(gpu), zeros(gpu)
    with Publisher(name, source) as pub, Subscriber(name, mine) as sub:
        with gpu.busy_stream():
            gpu.fill(source["w"], 7)
            assert pub.publish() == 1
            gpu.fill(source["w"], 9)
        assert sub.pull() == 1
        assert (gpu.read(mine["w"]) == 7).all()


def test_a_pull_is_ordered_on_the_current_stream(name, gpu):
    source, mine = zeros(gpu), zeros(gpu)
    with Publisher(name, source) as pub, Subscriber(name, mine) as sub:
        pub.publish()
        pub.flush()
        with gpu.busy_stream():
            gpu.fill(mine["w"], 9)
            assert sub.pull() == 1
        assert (gpu.read(mine["w"]) == 0).all()


def test_a_host_actor_reads_a_mirror(name, gpu_for_slots):
    mine = {"w": np.zeros(5, np.float16)}
    with Publisher(name, {"w": torch.arange(5.0)}, memory=gpu_for_slots) as pub:
        pub.publish()
        with Subscriber(name, mine) as sub:
            assert sub.pull() == 1
            assert (sub.transport.route, sub.transport.device) == ("host-mirror", "cpu")
            assert sub.transport.reason
    assert mine["w"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("memory", ["host", "cuda", "cuda:0", torch.device("cuda", 0)], ids=repr)
def test_memory_is_where_it_is_asked_to_be(name, gpu, memory):
    source = {"host": torch.arange(4.0), "gpu": gpu.tensor(np.arange(4, dtype=np.float32))}
    mine = {key: gpu.tensor(np.zeros(4, np.float32)) for key in source}
    with Publisher(name, source, memory=memory) as pub, Subscriber(name, mine) as sub:
        pub.publish()
        sub.pull()
        assert sub.transport.route == ("host" if memory == "host" else "cuda")
        assert [gpu.read(tensor).tolist() for tensor in mine.values()] == [[0, 1, 2, 3]] * 2


def test_a_second_gpu(name, gpu):
    second = places.gpu(1)
    mine = zeros(gpu)
    with Publisher(name, {"w": second.tensor(np.ones(1000, np.uint8))}, memory="cuda") as pub:
        pub.publish()
        with Subscriber(name) as sub:
            assert sub.snapshot()["w"].__dlpack_device__() == (2, 1)
        with Subscriber(name, mine) as sub:
            sub.pull()
            assert (gpu.read(mine["w"]) == 1).all()


def test_zero_copy_refuses_parameters_on_another_device(name, gpu):
    model = policy(1)
    with Publisher(name, policy(0), memory="cuda") as pub:
        pub.publish()
        with (
            Subscriber(name, model, copy=False, device="cuda") as sub,
            pytest.raises(weightcast.MismatchError, match=r"'0\.weight' must be float32 on cuda:0"),
        ):
            sub.pull()
    assert_same(model, policy(1))


@pytest.mark.parametrize("copy", [True, False])
def test_modules_in_one_process(name, gpu, copy):
    learner, actor = policy(0).cuda(), policy(1).cuda()
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copy) as sub:
        pub.publish()
        sub.pull()
        assert_same(actor, learner)
    assert_same(actor, learner)


def test_a_publish_is_one_launch_and_does_not_wait(name, gpu, simulated):
    with Publisher(name, {str(i): zeros(gpu)["w"] for i in range(20)}) as pub:
        pub.publish()
        pub.flush()
        with gpu.busy_stream():
            launches, syncs = simulated.counter("launches"), simulated.counter("thread_syncs")
            assert (pub.publish(), pub.version) == (2, 1)
            assert simulated.counter("thread_syncs") == syncs
        pub.flush()
        assert (pub.version, simulated.counter("launches")) == (2, launches + 1)


def test_a_framework_that_names_no_stream_is_waited_for(name, gpu, simulated):
    with Publisher(name, {"w": PlainTensor(gpu.tensor(np.ones(4)))}) as pub:
        simulated.runtime.gpusim_hold(None)
        resume = threading.Timer(0.05, simulated.runtime.gpusim_resume, [None])
        resume.start()
        assert (pub.publish(), pub.version) == (1, 1)
        resume.join()


def test_frameworks_on_different_streams_are_refused(name, gpu):
    with Publisher(name, {**zeros(gpu), "plain": PlainTensor(gpu.tensor(np.ones(4)))}) as pub:
        with gpu.busy_stream(), pytest.raises(weightcast.InvalidError, match=r"'plain'.*stream"):
            pub.publish()
        assert pub.publish() == 1
