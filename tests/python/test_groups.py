"""A learner of two ranks on two hosts, and a reader of two ranks with another sharding.

The hosts are network namespaces where those are permitted, and always have folders of their own.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hosts
import weightcast
from support import PATIENCE, Child, assert_same, interrupt_soon, until
from weightcast._ranks import buckets as _buckets

NAME = "policy"


def serve(host, meeting):
    """One rank, which calls each order with its own state and yields the result or the error."""
    host.enter()
    host.join(meeting)
    own, result = types.SimpleNamespace(rank=host.rank), None
    while True:
        order = yield result
        try:
            result = order(own)
        except weightcast.Error as error:
            result = error


class Job:
    def __init__(self, stack, among, meeting):
        places = [dataclasses.replace(host, rank=i, count=2) for i, host in enumerate(among)]
        self.ranks = [stack.enter_context(Child(serve, host, meeting)) for host in places]
        self.begin(None)
        self.results()

    def begin(self, order, **arguments):
        for rank in self.ranks:
            rank.begin(order and functools.partial(order, **arguments))

    def results(self):
        return [rank.result() for rank in self.ranks]

    def do(self, order, **arguments):
        self.begin(order, **arguments)
        return self.results()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def cluster(stack, monkeypatch):
    found = stack.enter_context(hosts.cluster(2))
    monkeypatch.setenv("WEIGHTCAST_DIR", found[0].folder)
    return found


@pytest.fixture
def start(stack, cluster, tmp_path_factory):
    """Starts a job whose two ranks are on the hosts with these numbers."""
    return lambda *numbers: Job(
        stack, [cluster[i] for i in numbers], tmp_path_factory.mktemp("job") / "meeting"
    )


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 10), nn.ReLU(), nn.Linear(10, 5))


FIRST = make_model().state_dict()


def weights_at(step):
    return {key: value + step for key, value in FIRST.items()}


def part_of(whole, dtensor):
    """The shard of `whole` that this rank would hold in the DTensor's place."""
    placement = dtensor.placements[0]
    return whole.chunk(2, placement.dim)[dist.get_rank()] if placement.is_shard() else whole


def two_ranks():
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2,))


def bare_group():
    """One without a back end, whose every collective fails. So none of NCCL's would be called."""
    store = dist.PrefixStore("bare", dist.group.WORLD.get_group_store())
    return dist.ProcessGroup(store, dist.get_rank(), 2)


# The learner's orders.


def open_learner(own, group=None):
    from torch.distributed.fsdp import fully_shard

    own.model = fully_shard(make_model(), mesh=two_ranks())
    own.publisher = weightcast.Publisher(NAME, own.model, group=group or dist.group.WORLD)


def publish(own, **options):
    step = own.publisher.version + 1
    with torch.no_grad():
        for key, parameter in own.model.named_parameters():
            parameter.to_local().copy_(part_of(FIRST[key] + step, parameter))
    return own.publisher.publish(step=step, **options)


def publish_until(own, signal_file):
    """Never pauses. Rank 0 ends the loop for both."""
    is_over = torch.zeros(1)
    while not is_over:
        version = publish(own)
        dist.broadcast(is_over.fill_(signal_file.exists()), 0)
    own.publisher.close()
    return version


def publish_and_lose(own, victim, how):
    """The victim is lost with some of its shards across, and some not."""
    calls = itertools.count()
    view = _buckets.Bucket._view

    def fatal_view(*arguments):
        if own.rank == victim and next(calls) == 2:
            os.kill(os.getpid(), how)
        return view(*arguments)

    with mock.patch.object(_buckets.Bucket, "_view", fatal_view):
        return publish(own, timeout=PATIENCE if how == signal.SIGKILL else 1)


def open_learner_with_small_buckets(own):
    with mock.patch.object(_buckets, "BUCKET_BYTES", 64):
        open_learner(own, bare_group())


# The reader's orders.


def open_reader(own, parallel=True):
    own.model = make_model()
    if parallel:
        from torch.distributed.tensor import parallel as tp

        plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
        tp.parallelize_module(own.model, two_ranks(), plan)
    group = dist.group.WORLD if parallel else bare_group()
    own.subscriber = weightcast.Subscriber(NAME, own.model, group=group)


def check(own):
    number, step = own.subscriber.held[:2]
    expected = weights_at(step)
    for key, value in own.model.named_parameters():
        if hasattr(value, "to_local"):
            assert_same({key: value.to_local()}, {key: part_of(expected[key], value)})
        else:
            assert_same({key: value}, {key: expected[key]})
    return number


def pull(own, **options):
    version = own.subscriber.pull(**options)
    assert check(own) == version
    return version


def pull_often(own, count):
    return [pull(own) for _ in range(count)]


def snapshot(own):
    with own.subscriber.snapshot() as views:
        assert_same({k: torch.from_dlpack(v) for k, v in views.items()}, weights_at(views.step))
        return views.version


def follow(own, **options):
    return [check(own) for _ in own.subscriber.follow(**options)]


def assert_agree(results, at_least):
    assert results[0] == results[1] == sorted(results[0])
    assert len(set(results[0])) >= at_least


def test_a_learner_on_two_hosts_feeds_a_tensor_parallel_reader(start, tmp_path):
    learner, reader = start(0, 1), start(0, 0)
    learner.begin(open_learner)
    assert reader.do(open_reader) == learner.results() == [None, None]
    reader.begin(pull)  # which waits for a first version
    assert learner.do(publish, keep=True) == reader.results() == [1, 1]
    assert (
        learner.do(publish) == reader.do(snapshot) == reader.do(pull) == reader.do(pull) == [2, 2]
    )
    assert reader.do(pull, version=1) == [1, 1]

    learner.begin(publish_until, signal_file=tmp_path / "over")
    assert_agree(reader.do(pull_often, count=1000), at_least=10)
    reader.begin(follow, wait=True)
    (tmp_path / "over").touch()
    followed = reader.results()
    assert_agree(followed, at_least=1)
    assert learner.results() == [followed[0][-1]] * 2


@contextlib.contextmanager
def restless(publisher):
    """Publishes on a thread, without a pause."""
    is_over = threading.Event()

    def run():
        while not is_over.is_set():
            step = publisher.version + 1
            publisher.publish(weights_at(step), step=step)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def step_relay(own):
    if not hasattr(own, "relay"):
        own.relay = weightcast.Relay(NAME, timeout=PATIENCE)
    return own.relay.step()


def run_relay(own):
    step_relay(own)
    own.relay.run()


def test_ranks_agree_though_one_is_behind_a_relay_that_skips_versions(start):
    start(0, 1).begin(run_relay)
    reader = start(0, 1)
    with weightcast.Publisher(NAME, FIRST) as publisher:
        with restless(publisher):
            reader.do(open_reader, parallel=False)
            assert_agree(reader.do(pull_often, count=30), at_least=3)
        last = publisher.version
        reader.begin(follow, wait=True)
    assert [versions[-1] for versions in reader.results()] == [last, last]


def test_versions_flow_through_a_single_slot_to_ranks_on_both_sides_of_a_relay(start):
    """The relay steps only once the learner waits for the rank beside it to leave the slot. That
    rank keeps its pin until the other has the same version, which only the relay can bring."""
    relays, reader = start(0, 1), start(0, 1)
    with weightcast.Publisher(NAME, FIRST, slots=1) as publisher, ThreadPoolExecutor() as threads:
        watcher = weightcast.Subscriber(NAME)
        publisher.publish(weights_at(1), step=1)
        assert relays.do(step_relay) == [1, 1]
        reader.do(open_reader, parallel=False)
        assert reader.do(pull) == [1, 1]

        publisher.publish(weights_at(2), step=2)
        reader.begin(pull)
        until(lambda: any(reader.pins for reader in weightcast.stat(NAME).channel.readers))
        third = threads.submit(publisher.publish, weights_at(3), step=3, timeout=PATIENCE)
        until(lambda: watcher.version == 0)  # the learner has taken the head off the slot
        assert relays.do(step_relay) == reader.results() == [2, 2]
        assert third.result() == 3

        relays.begin(run_relay)
        with restless(publisher):
            assert_agree(reader.do(pull_often, count=30), at_least=3)
        watcher.close()


def pull_wrongly(own):
    return own.subscriber.pull({"0.bias": torch.zeros(3)} if own.rank else None)


def pull_own_number(own):
    return own.subscriber.pull(version=1 + own.rank)


def open_wrongly(own):
    weightcast.Subscriber(NAME, {"x": torch.ones(1)} if own.rank else None, group=dist.group.WORLD)


def pull_until_interrupted(own):
    with pytest.raises(KeyboardInterrupt), interrupt_soon():
        own.subscriber.pull()
    return own.subscriber.pull()


def test_one_readers_error_reaches_all_and_a_single_slot_serves_them(start):
    reader = start(0, 0)
    with weightcast.Publisher(NAME, FIRST, slots=1) as publisher:
        publisher.publish(weights_at(1), step=1)
        reader.do(open_reader, parallel=False)
        for order in (open_wrongly, pull_wrongly):
            theirs, own = reader.do(order)
            assert type(theirs) is type(own) is weightcast.MismatchError
            assert str(theirs) == f"rank 1 gave up: {own}"
        assert all("different versions: 1, 2" in str(e) for e in reader.do(pull_own_number))
        assert list(map(type, reader.do(pull, version=7))) == [weightcast.NotFoundError] * 2
        with restless(publisher):
            assert_agree(reader.do(pull_often, count=100), at_least=3)
        assert isinstance(reader.ranks[0].step(pull_until_interrupted), weightcast.PeerLostError)


def assert_lost(error):
    assert type(error) is weightcast.PeerLostError, error


LOSSES = [
    pytest.param(1, signal.SIGKILL, id="rank 1 dies"),
    pytest.param(0, signal.SIGKILL, id="rank 0 dies", marks=pytest.mark.heavy),
    pytest.param(1, signal.SIGSTOP, id="rank 1 stops", marks=pytest.mark.heavy),
    pytest.param(0, signal.SIGSTOP, id="rank 0 stops", marks=pytest.mark.heavy),
]


@pytest.mark.heavy  # each case imports FSDP twice
@pytest.mark.parametrize(("victim", "how"), LOSSES)
def test_a_lost_rank_of_the_learner_leaves_no_half_version(start, victim, how):
    learner, model = start(0, 1), make_model()
    learner.do(open_learner_with_small_buckets)
    with weightcast.Subscriber(NAME, model) as subscriber:
        assert learner.do(publish) == [1, 1]
        learner.begin(publish_and_lose, victim=victim, how=how)
        survivor = learner.ranks[1 - victim]
        assert_lost(survivor.result())
        assert_lost(survivor.step(publish))
        assert subscriber.pull() == 1
        assert_same(model, weights_at(1))


def shorten_timeout(own):
    """A short one from the start would strike on a busy machine."""
    own.subscriber._readers._group.timeout = 1


@pytest.mark.parametrize(("victim", "how"), LOSSES)
def test_a_lost_rank_of_the_reader_ends_the_others_sleep(start, victim, how):
    reader = start(0, 0)
    with weightcast.Publisher(NAME, FIRST) as publisher:
        publisher.publish(weights_at(1), step=1)
        reader.do(open_reader, parallel=False)
        assert reader.do(pull) == [1, 1]
        if how == signal.SIGSTOP:
            reader.do(shorten_timeout)
        reader.begin(follow, wait=True)
        time.sleep(0.1)  # any moment will do, but most likely they are asleep by now
        os.kill(reader.ranks[victim].process.pid, how)
        survivor = reader.ranks[1 - victim]
        assert_lost(survivor.result())
        assert publisher.publish(weights_at(2), step=2) == 2
        assert_lost(survivor.step(pull))
        assert survivor.step(check) == 1


def shards_on_gpus(own, folder):
    """Each rank has a GPU of its own where there are two. Only dense copies run on them."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    torch.cuda.set_device(own.rank % torch.cuda.device_count())
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    whole = torch.arange(240.0).view(6, 40)

    def cut(tensor, axis):
        shard = tensor.chunk(2, axis)[own.rank].contiguous().cuda()
        return DTensor.from_local(shard, mesh, [Shard(axis)])

    weights = {"w": cut(whole, 1)}
    with (
        mock.patch.object(_buckets, "BUCKET_BYTES", 192),
        weightcast.Publisher(NAME, weights, group=dist.group.WORLD) as publisher,
    ):
        publisher.publish()
        with pytest.raises(weightcast.Error, match='"w"'):
            publisher.publish({"w": cut(whole.int() if own.rank else whole, 1)})
        publisher.publish(iter([("w", cut(whole + 1, 1))]))
        os.environ["WEIGHTCAST_DIR"] = folder
        pulled = {"w": cut(torch.zeros(6, 40), 0)}
        with weightcast.Subscriber(NAME, pulled, group=dist.group.WORLD) as subscriber:
            version = subscriber.pull()
            assert_same({"w": pulled["w"].to_local()}, {"w": (whole + 1).chunk(2)[own.rank]})
            route = subscriber.transport.route
        dist.barrier()
    return version, route.startswith("cuda")


@pytest.mark.parametrize("numbers", [(0, 0), (0, 1)], ids=["one host", "two hosts"])
def test_shards_on_gpus_are_published_and_pulled_by_a_group(gpu, cluster, start, numbers):
    job = start(*numbers)
    assert job.do(shards_on_gpus, folder=cluster[0].folder) == [(2, True)] * 2


def resume_learner(own):
    own.publisher.close()
    with torch.no_grad():
        for parameter in own.model.parameters():
            parameter.to_local().zero_()
    own.publisher = weightcast.Publisher(NAME, own.model, group=dist.group.WORLD, resume=True)
    for key, value in own.model.named_parameters():
        assert_same({key: value.to_local()}, {key: part_of(FIRST[key] + 1, value)})
    return own.publisher.resumed


def follow_numbers(own):
    with weightcast.Subscriber(NAME, group=dist.group.WORLD) as own.subscriber:
        return [(n, snapshot(own)) for n in itertools.islice(own.subscriber.follow(), 2)]


@pytest.mark.parametrize("second_host", [0, 1])
def test_all_ranks_know_the_run_wait_for_a_version_and_resume_or_refuse(start, second_host):
    learner, reader = start(0, second_host), start(0, 0)
    learner.do(open_learner), reader.do(open_reader)
    assert all(
        isinstance(e, weightcast.TimeoutError) for e in reader.do(pull, at_least=1, timeout=0)
    )
    reader.begin(pull, at_least=1)
    numbers = learner.do(publish)
    assert reader.results() == reader.do(pull, at_least=numbers[1]) == numbers == [1, 1]
    assert numbers[0].run == numbers[1].run != 0
    assert reader.do(follow_numbers) == [[(1, 1)] * 2] * 2
    with weightcast.Subscriber(NAME):
        resumed = learner.do(resume_learner)
    if second_host == 0:
        assert resumed == [(1, 1, None)] * 2
    else:
        assert all("they have [1, None]" in str(error) for error in resumed)
