"""The main job: a learner's `torch.cuda` module reaches an actor in another process."""

import contextlib

import pytest
import torch

import places
from support import Child, assert_same, policy
from weightcast import Publisher, Subscriber

WARM_VERSIONS = (1, 2)  # these may allocate and upload tables; all later ones are steady
STEADY_VERSIONS = (3, 4, 5, 6, 7)


def queue_step(model, seed):
    """Stands for an optimizer's step: changes every tensor, by work on the current stream."""
    values = policy(seed).state_dict()
    for key, tensor in model.state_dict().items():
        tensor.copy_(values[key].pin_memory(), non_blocking=True)


def stream_of(gpu, kind):
    make = torch.cuda.Stream if kind == "side" else torch.cuda.default_stream
    return make(gpu.device)


@contextlib.contextmanager
def costing(launches):
    """On the simulator: the block launches this many kernels, and never waits for the GPU."""
    if not places.IS_SIMULATED:
        yield
        return
    expected = {"launches": launches, "thread_syncs": 0, "cold_loads": 0, "device_allocations": 0}
    before = {key: places.simulated.counter(key) for key in expected}
    yield
    assert {key: places.simulated.counter(key) - before[key] for key in expected} == expected


def host_actor(name):
    model = policy(0)
    with Subscriber(name, model) as sub:
        while True:
            sub.wait()
            version = sub.pull()
            assert_same(model, policy(version))
            yield version, sub.transport.route


def gpu_actor(name, ordinal, stream_kind, copy, has_peer_access):
    if not has_peer_access:
        places.simulated.runtime.gpusim_set(b"PEER_ACCESS", 0)
    gpu = places.gpu(ordinal)
    model, stream = policy(0).to(gpu.device), stream_of(gpu, stream_kind)
    with torch.cuda.stream(stream), Subscriber(name, model, copy=copy) as sub:
        while True:
            if sub.wait() in WARM_VERSIONS:
                version = sub.pull()
            else:
                with gpu.busy_stream(stream), costing(launches=int(copy)):
                    version = sub.pull()
            assert_same(model, policy(version))
            yield version, sub.transport.route


def teach(name, gpu, stream_kind, route, actor, *arguments):
    """Publishes from behind queued work, with more queued at once that must not be included."""
    model, stream = policy(0).to(gpu.device), stream_of(gpu, stream_kind)
    with (
        torch.cuda.stream(stream),
        Publisher(name, model, slots=4) as pub,
        Child(actor, name, *arguments) as child,
    ):
        for version in WARM_VERSIONS:
            queue_step(model, version)
            assert pub.publish() == version
            assert child.step() == (version, route)
        for version in STEADY_VERSIONS:
            with gpu.busy_stream(stream):
                queue_step(model, version)
                with costing(launches=1):
                    assert pub.publish() == version
                queue_step(model, 0)
            assert child.step() == (version, route)


streams = pytest.mark.parametrize("stream", ["default", "side"])
copying = pytest.mark.parametrize("copy", [True, False], ids=["copy", "no-copy"])


@streams
@copying
def test_to_an_actor_on_the_same_gpu(name, gpu, stream, copy):
    teach(name, gpu, stream, "cuda", gpu_actor, 0, stream, copy, True)


@streams
@copying
def test_to_an_actor_on_a_peer_gpu(name, gpu, stream, copy):
    places.gpu(1)
    if not torch.cuda.can_device_access_peer(1, 0):
        pytest.skip("these GPUs have no peer access")
    teach(name, gpu, stream, "cuda-peer", gpu_actor, 1, stream, copy, True)


@streams
def test_to_an_actor_on_the_host(name, gpu, stream):
    teach(name, gpu, stream, "host-mirror", host_actor)


@streams
def test_to_an_actor_on_a_gpu_without_peer_access(name, gpu, simulated, stream):
    teach(name, gpu, stream, "host-mirror", gpu_actor, 1, stream, True, False)


def spread(model, *devices):
    for layer, device in zip((model[0], model[1], model[3]), devices, strict=True):
        layer.to(device)
    return model


@contextlib.contextmanager
def both_gpus_busy(streams):
    """On the simulator a call that waited for either stream in this block would never return."""
    with contextlib.ExitStack() as stack:
        for ordinal, stream in enumerate(streams):
            stack.enter_context(places.gpu(ordinal).busy_stream(stream))
        yield


def two_streams():
    return [torch.cuda.Stream(places.gpu(ordinal).device) for ordinal in range(2)]


def spread_actor(name, route):
    streams, model = two_streams(), spread(policy(0), "cuda:1", "cpu", "cuda:0")
    with Subscriber(name, model, device="cuda:0") as sub:
        while True:
            if sub.wait() in WARM_VERSIONS:
                version = sub.pull()
            else:
                with both_gpus_busy(streams), costing(launches=2):
                    version = sub.pull()
            assert_same(model, policy(version))
            assert sub.transport.route == route
            yield version


@pytest.mark.parametrize(("memory", "route"), [("auto", "cuda"), ("host", "host")])
def test_from_two_gpus_and_the_host_to_another_spread(name, gpu, memory, route):
    streams, model = two_streams(), spread(policy(0), "cuda:0", "cuda:1", "cpu")
    with (
        Publisher(name, model, memory=memory, slots=2) as pub,
        Child(spread_actor, name, route) as child,
    ):
        for version in WARM_VERSIONS:
            queue_step(model, version)
            assert pub.publish() == child.step() == version
        for version in STEADY_VERSIONS:
            with both_gpus_busy(streams):
                queue_step(model, version)
                with costing(launches=2):
                    assert pub.publish() == version
                queue_step(model, 0)
            assert child.step() == version


def test_a_large_model_on_the_host_passes_through_a_small_buffer(name, simulated, gpu):
    torch.manual_seed(0)
    learner = {"near": torch.ones(8).cuda(), "large": torch.randn(3, 7_000_001)}
    actor = {"near": torch.empty(8).cuda(), "large": torch.zeros(7_000_001, 3).t()}
    before = simulated.counter("pinned_bytes")
    with Publisher(name, learner) as pub, Subscriber(name, actor) as sub:
        pub.publish()
        assert (sub.wait(), sub.pull(), sub.transport.route) == (1, 1, "cuda")
    assert_same(actor, learner)
    assert 0 < simulated.counter("pinned_bytes") - before < 34 << 20  # 16 MiB for each end


def test_a_source_freed_at_once_is_safe_after_record_stream(name, gpu):
    """The manual's advice for a tensor that is published on another stream than its own."""
    mine = {"w": torch.zeros(1000)}
    with Publisher(name, {"w": mine["w"].cuda()}) as pub, Subscriber(name, mine) as sub:
        source, twos = torch.ones(1000).cuda(), torch.full((1000,), 2.0)
        with gpu.busy_stream() as side:
            pub.publish({"w": source})
            source.record_stream(side)
            del source
            with torch.cuda.stream(torch.cuda.default_stream()):
                successors = [twos.cuda() for _ in range(8)]  # which take any memory that is free
        assert (sub.wait(), sub.pull()) == (1, 1)
    assert mine["w"].unique().tolist() == [1]
    del successors


@copying
def test_the_actor_computes_what_the_learner_trained(name, gpu, copy):
    places.need_pytorch_kernels()
    learner, actor, inputs = policy(0).cuda(), policy(1).cuda(), torch.randn(5, 4).cuda()
    optimizer = torch.optim.SGD(learner.parameters(), lr=0.1)
    with Publisher(name, learner) as pub, Subscriber(name, actor, copy=copy) as sub:
        for _ in range(3):
            learner(inputs).sum().backward()
            optimizer.step()
            assert pub.publish() == sub.wait() == sub.pull()
            torch.testing.assert_close(actor(inputs), learner(inputs))


def test_zero_copy_on_a_single_slot_copies_so_that_the_learner_goes_on(name, gpu):
    actor = policy(1).to(gpu.device)
    with (
        Publisher(name, policy(0), memory=gpu.device, slots=1) as pub,
        Subscriber(name, actor, copy=False) as sub,
    ):
        for seed in 2, 3, 4:
            sub.wait(pub.publish(policy(seed), timeout=30) - 1)
            sub.pull()
            assert_same(actor, policy(seed))
