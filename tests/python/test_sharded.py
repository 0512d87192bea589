"""Publishers with a `group`: FSDP2 under torchrun, every DTensor placement, and mistakes."""

import contextlib
import functools
import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import weightcast
from offline import run_offline
from support import PATIENCE, Child, assert_same, interrupt_soon
from weightcast._ranks import buckets as _buckets


def test_fully_shard_under_torchrun_publishes_the_full_tensors(name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    output = run_offline([*torchrun, *loopback, str(Path(__file__).with_name("fsdp_job.py")), name])
    assert sorted(output.splitlines()) == [
        f"rank {rank} checked version {version}" for rank in (0, 1) for version in (1, 2, 3)
    ]


def test_the_threads_of_a_group_that_is_left_open_end_before_the_interpreter(name):
    job = str(Path(__file__).with_name("open_reader_job.py"))
    assert run_offline([sys.executable, job, name]) == "no thread is left"


def read_and_give_up(rank, store, name):
    """Rank 1 is interrupted in a pull that rank 0 never joins."""
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    with weightcast.Subscriber(name, {"w": torch.zeros(2)}, group=dist.group.WORLD) as subscriber:
        yield subscriber.pull()
        with pytest.raises(KeyboardInterrupt), interrupt_soon():
            subscriber.pull()


def test_a_rank_exits_after_ctrl_c_without_waiting_for_the_others(name, tmp_path):
    store = str(tmp_path / "store")
    with (
        weightcast.Publisher(name, {"w": torch.ones(2)}) as publisher,
        Child(read_and_give_up, 0, store, name) as silent,
        Child(read_and_give_up, 1, store, name, method="spawn") as interrupted,  # shuts down fully
    ):
        publisher.publish()
        silent.begin()
        assert interrupted.step() == silent.result() == 1
        interrupted.finish()


def serve(rank, store):
    """One of four ranks, which calls each function that it is sent with a 2 by 2 mesh."""
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.FileStore(store, 4), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    result = None
    while True:
        function, name = yield result
        result = function(mesh, name)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("ranks") / "store")
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(serve, rank, store)) for rank in range(4)]

        def on_all(message):
            for child in children:
                child.begin(message)
            return [child.result() for child in children]

        on_all(None)
        yield on_all


def check_channel(name, expected):
    """On every rank that has it in its folder."""
    if dist.get_rank() == 0 or Path(os.environ["WEIGHTCAST_DIR"], f"weightcast.{name}").exists():
        with weightcast.Subscriber(name) as subscriber, subscriber.snapshot() as snapshot:
            assert_same({key: torch.from_dlpack(view) for key, view in snapshot.items()}, expected)
    dist.barrier()


def distribute(mesh, whole, *placements):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if axis is None else Shard(axis) for axis in placements]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def publish_every_placement(mesh, name):
    torch.manual_seed(0)
    wholes, weights = {}, {}
    for shape in ((7, 5, 3), (1, 2, 1), (4, 0, 2)):
        for outer in (None, 0, 1, 2):
            for inner in (None, 0, 1, 2):
                key = f"{shape} {outer} {inner}"
                wholes[key] = torch.randn(shape)
                weights[key] = distribute(mesh, wholes[key], outer, inner)
    wholes["submesh"] = torch.randn(3, 5)
    weights["submesh"] = distribute(mesh["inner"], wholes["submesh"], 1)
    with weightcast.Publisher(name, weights, dtype="bfloat16", group=dist.group.WORLD) as publisher:
        publisher.publish()
        check_channel(name, {key: whole.bfloat16() for key, whole in wholes.items()})
        for key in ("submesh", "(7, 5, 3) 0 1"):
            weights[key] *= 2
        wholes["submesh"] = wholes["submesh"] * 2
        version = publisher.publish(only=["submesh"])
        check_channel(name, {key: whole.bfloat16() for key, whole in wholes.items()})
    return version


def test_every_placement_on_a_mesh_of_two_dimensions(anywhere):
    assert anywhere(publish_every_placement) == [2] * 4


def publish_model(model, name, group, **options):
    expected = {key: value.full_tensor() for key, value in model.named_parameters()}
    if "dtype" in options:
        expected = {key: value.to(options["dtype"]) for key, value in expected.items()}
    with weightcast.Publisher(name, model, group=group, **options) as publisher:
        version = publisher.publish()
        check_channel(name, expected | dict(model.named_buffers()))
    return version


def publish_fsdp_over_tensor_parallelism(mesh, name):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 3))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])
    assert model[0].weight.placements[0].split_factor == 2
    return publish_model(model, name, dist.group.WORLD)


def test_fsdp_over_tensor_parallelism(anywhere):
    assert anywhere(publish_fsdp_over_tensor_parallelism) == [1] * 4


@contextlib.contextmanager
def own_folder(host):
    shared = os.environ["WEIGHTCAST_DIR"]
    os.makedirs(f"{shared}/host-{host}", exist_ok=True)
    os.environ["WEIGHTCAST_DIR"] = f"{shared}/host-{host}"
    try:
        yield
    finally:
        os.environ["WEIGHTCAST_DIR"] = shared


def publish_on_each_host(mesh, name):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), mesh=mesh)
    with own_folder(mesh.get_local_rank("outer")):
        return publish_model(model, name, mesh.get_group("inner"), dtype=torch.float16)


def test_hosts_that_each_hold_a_whole_copy_can_each_have_a_channel(ranks, name):
    assert ranks((publish_on_each_host, name)) == [1] * 4


def across_hosts(function, mesh, name):
    """Each row of the mesh has a shared-memory folder of its own, as a host would. The buckets are
    so small that shards are cut, and so are their rows."""
    with own_folder(mesh.get_local_rank("outer")), mock.patch.object(_buckets, "BUCKET_BYTES", 320):
        return function(mesh, name)


@pytest.fixture(params=["one host", "two hosts"])
def anywhere(request, ranks, name):
    """Calls a function on every rank."""
    if request.param == "one host":
        return lambda function: ranks((function, name))
    return lambda function: ranks((functools.partial(across_hosts, function), name))


def push_and_resume(remote, mesh, name):
    """The second learner has folders of its own, so it can resume only from the remote."""
    whole, group = torch.arange(35.0).view(7, 5), dist.group.WORLD
    weights = {"w": distribute(mesh, whole, 0, 1)}
    with pytest.raises(weightcast.InvalidError, match="ftp:"):
        weightcast.Publisher(name, weights, group=group, remote="ftp://host/run7")
    with weightcast.Publisher(name, weights, group=group, remote=remote) as publisher:
        publisher.publish(step=7)
    dist.barrier()
    weights["w"].zero_()
    with (
        own_folder("next"),
        weightcast.Publisher(name, weights, group=group, remote=remote, resume=True) as publisher,
    ):
        assert publisher.resumed[:2] == (1, 7)
        assert torch.equal(weights["w"].full_tensor(), whole)
        weights["w"] *= 2
        return publisher.publish()


def test_a_sharded_learner_pushes_and_resumes(anywhere, name, remote, tmp_path):
    from safetensors.torch import load_file

    assert anywhere(functools.partial(push_and_resume, remote)) == [2] * 4
    assert weightcast.save(name, tmp_path / "saved", remote=remote) == 2
    assert_same(load_file(tmp_path / "saved"), {"w": 2 * torch.arange(35.0).view(7, 5)})


def stream_shards(mesh, name):
    torch.manual_seed(0)
    wholes = {"rows": torch.randn(9, 70), "columns": torch.randn(3, 2, 90), "plain": torch.ones(2)}
    cuts = {"rows": (0, 1), "columns": (None, 2)}

    def pairs(scale, **changed):
        for key, whole in {**wholes, "tied": wholes["rows"], **changed}.items():
            if whole is None:
                raise ZeroDivisionError("the generator's own")
            cut = cuts.get(key.replace("tied", "rows"))
            yield key, distribute(mesh, whole * scale, *cut) if cut else whole * scale

    weights = dict(pairs(1))
    weights["tied"] = weights["rows"]
    rank = dist.get_rank()
    with weightcast.Publisher(name, weights, group=dist.group.WORLD) as publisher:
        assert publisher.publish(pairs(2), keep=True) == 1
        kind = ZeroDivisionError if rank == 3 else weightcast.InvalidError
        with pytest.raises(kind, match="the generator's own"):
            publisher.publish(pairs(3, plain=None) if rank == 3 else pairs(3))
        with pytest.raises(weightcast.Error, match='"columns" is missing'):
            publisher.publish(pair for pair in pairs(3) if rank != 1 or pair[0] != "columns")
        other = wholes["rows"].clone()
        other[-1, -1] += 1
        with pytest.raises(weightcast.Error, match="were tied at creation"):
            publisher.publish(pairs(3, tied=other))
        dist.barrier()  # or rank 2 could give up on the next before all have heard of this one
        with pytest.raises(weightcast.Error, match="tied"):
            publisher.publish(weights | {"tied": weights["rows"].clone()} if rank == 2 else None)
        with pytest.raises(weightcast.MismatchError, match="step"):
            publisher.publish(step=rank // 3)
        assert publisher.publish(pairs(4), only=["tied"]) == 2
        assert (publisher.version, publisher.kept) == (2, [1])
        assert publisher.tensors["rows"] == ((9, 70), "float32")
        expected = {key: whole * 2 for key, whole in wholes.items()}
        check_channel(name, expected | dict.fromkeys(("rows", "tied"), wholes["rows"] * 4))
        publisher.release(1)
        publisher.flush()
        assert publisher.publish() == 3
        check_channel(name, wholes | {"tied": wholes["rows"]})
        return publisher.kept


def test_shards_can_be_streamed_and_a_mistake_in_one_stream_fails_all(anywhere):
    assert anywhere(stream_shards) == [[]] * 4


def stream_gathered_tensors(mesh, name):
    whole = torch.arange(6.0)
    spec = {"w": weightcast.TensorInfo((6,), "float32")}
    with weightcast.Publisher(name, spec, group=dist.group.WORLD) as publisher:
        version = publisher.publish(iter([("w", whole)]))
        check_channel(name, {"w": whole})
    return version


def test_a_group_can_stream_whole_tensors_to_a_channel_made_from_their_shapes(anywhere):
    assert anywhere(stream_gathered_tensors) == [1] * 4


def create_wrongly(mesh, name):
    from torch.distributed.tensor import DTensor, Partial

    world, half = dist.group.WORLD, mesh.get_group("inner")
    weights = {"w": distribute(mesh, torch.ones(4, 4), 0, 1)}
    with pytest.raises(weightcast.InvalidError, match="pass group="):
        weightcast.Publisher(name, weights)
    with pytest.raises(TypeError, match="process group"):
        weightcast.Publisher(name, weights, group=mesh)
    with pytest.raises(weightcast.MismatchError, match=r'"w".* 8 of the 16 elements'):
        weightcast.Publisher(f"{name}-{mesh.get_local_rank('outer')}", weights, group=half)
    with pytest.raises(weightcast.InvalidError, match="a group cannot publish with an ema_decay"):
        weightcast.Publisher(name, weights, ema_decay=0.9, group=world)
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Partial()])
    with pytest.raises(weightcast.InvalidError, match="'w' is placed as Partial"):
        weightcast.Publisher(name, {"w": partial}, group=world)
    with pytest.raises(weightcast.InvalidError, match="'w' is not a tensor") as caught:
        weightcast.Publisher(name, {"w": 1} if dist.get_rank() == 2 else weights, group=world)
    return "rank 2 gave up" in str(caught.value)


def test_what_cannot_be_published_is_an_error_on_every_rank(ranks, name):
    assert ranks((create_wrongly, name)) == [True, True, False, True]


def create_after_one_ranks_mistakes(mesh, name):
    whole = torch.arange(16.0).reshape(4, 4)
    weights, rank = {"w": distribute(mesh, whole, 0, 1)}, dist.get_rank()
    for mistake, text in (
        ({"slots": 0}, "slots must be"),
        ({"memory": "tape"}, "tape"),
        ({"rename": lambda key: 1 / 0}, "division by zero"),
    ):
        kind = ZeroDivisionError if rank == 2 and "rename" in mistake else weightcast.InvalidError
        with pytest.raises(kind, match=text):
            weightcast.Publisher(
                name, weights, group=dist.group.WORLD, **mistake if rank == 2 else {}
            )
    with weightcast.Publisher(name, weights, group=dist.group.WORLD) as publisher:
        version = publisher.publish()
        check_channel(name, {"w": whole})
    return version


def test_a_mistake_before_the_ranks_meet_is_raised_on_all_and_the_next_attempt_works(ranks, name):
    assert ranks((create_after_one_ranks_mistakes, name)) == [1] * 4


def create_after_one_rank_stayed_away(mesh, name):
    store = dist.FileStore(f"{os.environ['WEIGHTCAST_DIR']}/{name}.store", -1)
    group, weights = dist.ProcessGroup(store, dist.get_rank(), 4), {"w": torch.ones(2)}
    store.set_timeout(timedelta(seconds=1))
    if dist.get_rank() != 2:
        with pytest.raises(weightcast.PeerLostError, match="not called in time"):
            weightcast.Publisher(name, weights, group=group)
    dist.barrier()
    store.set_timeout(timedelta(seconds=PATIENCE))
    with weightcast.Publisher(name, weights, group=group) as publisher:
        version = publisher.publish()
        dist.barrier()
    return version


def test_the_ranks_meet_again_after_one_never_came(ranks, name):
    assert ranks((create_after_one_rank_stayed_away, name)) == [1] * 4


def wait_on_every_rank(mesh, name):
    weights = {"w": distribute(mesh, torch.ones(4, 4), 0, 1)}
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(weightcast.Publisher(name, weights, group=dist.group.WORLD))
        actor = stack.enter_context(weightcast.Subscriber(name)) if dist.get_rank() == 0 else None
        for version in 1, 2:
            publisher.publish()
            publisher.flush()
            assert publisher.version == version
            with pytest.raises(weightcast.TimeoutError, match=f"version {version}"):
                publisher.wait_for_readers(1, timeout=0.05)
            dist.barrier()
            if actor:
                actor.snapshot().close()
            publisher.wait_for_readers(1, PATIENCE)
            for count, role in (2, "actor"), (1, "judge"):
                with pytest.raises(weightcast.TimeoutError):
                    publisher.wait_for_readers(count, timeout=0, role=role)
        if actor:  # nobody has to join it
            publisher.wait_for_readers(1, PATIENCE)
        dist.barrier()


def test_every_rank_waits_for_readers(anywhere):
    anywhere(wait_on_every_rank)


def run_out_of_memory_in_mid_transfer(mesh, name):
    whole = torch.arange(400.0).reshape(20, 20)
    weights, view = {"w": distribute(mesh, whole, 0, 1)}, _buckets.Bucket._view
    with weightcast.Publisher(name, weights, group=dist.group.WORLD) as publisher:
        for victim in 0, 3:  # the receiver, and a sender
            calls, is_victim = itertools.count(), dist.get_rank() == victim

            def failing_view(*arguments, calls=calls, is_victim=is_victim):
                if is_victim and next(calls) == 1:
                    raise RuntimeError("out of memory")
                return view(*arguments)

            kind = RuntimeError if is_victim else weightcast.InvalidError
            with (
                mock.patch.object(_buckets.Bucket, "_view", failing_view),
                pytest.raises(kind, match="out of memory"),
            ):
                publisher.publish()
        version = publisher.publish()
        check_channel(name, {"w": whole})
    return version


def test_a_local_error_in_a_transfer_is_not_taken_for_a_lost_rank(ranks, name):
    order = functools.partial(across_hosts, run_out_of_memory_in_mid_transfer)
    assert ranks((order, name)) == [1] * 4


def publish_wrongly(mesh, name):
    whole = torch.arange(16.0).reshape(4, 4)
    weights = {"w": distribute(mesh, whole, 0, 1)}
    moved = {"w": distribute(mesh, whole, 1, 0)}  # with shards of the same shape
    with weightcast.Publisher(name, weights, group=dist.group.WORLD) as publisher:
        with pytest.raises(weightcast.Error, match="'w' is not sharded as it was"):
            publisher.publish(moved if dist.get_rank() == 1 else weights)
        dist.barrier()
        if dist.get_rank() == 3:
            dist.barrier()
        with pytest.raises(TimeoutError, match="to call too"):
            publisher.publish(timeout=0.1)
        if dist.get_rank() != 3:
            dist.barrier()
        version = publisher.publish()
        check_channel(name, {"w": whole})
    return version


def test_a_wrong_or_late_publish_fails_on_every_rank_and_the_next_succeeds(ranks, name):
    assert ranks((publish_wrongly, name)) == [1] * 4


def publish_hand_cut_shards(mesh, name):
    """The ranks are alike when the publisher is made, as before a checkpoint is loaded."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].running_mean += dist.get_rank()
    whole = model[0].bias.detach().clone()
    for weights in model, model.state_dict():
        with weightcast.Publisher(name, weights, group=dist.group.WORLD) as publisher:
            for odd_rank in 0, 2:
                model[0].bias.data += dist.get_rank() == odd_rank
                with pytest.raises(weightcast.MismatchError, match=r"'0\.bias'.*DTensor\.from_loc"):
                    publisher.publish()
                assert publisher.version == 0
                model[0].bias.data.copy_(whole)
            version = publisher.publish()
            check_channel(name, model.state_dict() | {"1.running_mean": torch.zeros(2)})
        dist.barrier()
    return version


def test_plain_parameters_that_differ_between_ranks_are_refused_and_buffers_are_not(anywhere):
    assert anywhere(publish_hand_cut_shards) == [1] * 4


def pull_every_placement(mesh, name):
    torch.manual_seed(0)
    wholes, weights, expected = {"plain": torch.randn(3)}, {"plain": torch.zeros(3)}, {}
    for shape in ((7, 5, 3), (1, 2, 1), (4, 0, 2)):
        for outer in (None, 0, 1, 2):
            for inner in (None, 0, 1, 2):
                key = f"{shape} {outer} {inner}"
                wholes[key] = torch.randn(shape)
                weights[key] = distribute(mesh, torch.zeros(shape).half(), outer, inner)
                expected[key] = distribute(mesh, wholes[key].half(), outer, inner).to_local()
    name = f"{name}-{dist.get_rank()}"
    with weightcast.Publisher(name, wholes) as pub, weightcast.Subscriber(name, weights) as sub:
        pub.publish()
        sub.pull()
        assert_same({key: weights[key].to_local() for key in expected}, expected)
        assert torch.equal(weights["plain"], wholes["plain"])
        weights["(7, 5, 3) 1 0"].zero_()
        weights["(7, 5, 3) 0 0"].to_local().zero_()
        sub.pull()
        assert_same({key: weights[key].to_local() for key in expected}, expected)


def test_a_pull_gives_a_dtensor_its_own_shard(ranks, name):
    ranks((pull_every_placement, name))


def pull_into_parallel_modules(mesh, name):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5))

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    cut = parallel.parallelize_module(make(1), mesh["inner"], plan)
    sharded = fully_shard(make(2), mesh=mesh["outer"])
    both = fully_shard(
        parallel.parallelize_module(make(3), mesh["inner"], plan), mesh=mesh["outer"]
    )
    name, learner, x = f"{name}-{dist.get_rank()}", make(0), torch.ones(2, 6)
    with weightcast.Publisher(name, learner) as publisher, torch.no_grad():
        for actor in (cut, sharded, both):
            with weightcast.Subscriber(name, actor) as subscriber:
                for _ in range(2):
                    learner[0].weight += 1
                    assert publisher.publish() == subscriber.pull()
                    state = {key: value.full_tensor() for key, value in actor.state_dict().items()}
                    assert_same(state, learner.state_dict())
                    torch.testing.assert_close(actor(x) + 0, learner(x))
        with pytest.raises(weightcast.InvalidError, match="copy=False cannot serve DTensors"):
            weightcast.Subscriber(name, cut, copy=False)
        wider = {**cut.state_dict(), "0.bias": distribute(mesh["inner"], torch.zeros(16), 0)}
        with pytest.raises(weightcast.MismatchError, match=r"0.bias.*\[16\] here.*\[8\]"):
            weightcast.Subscriber(name, wider)


def test_a_pull_fills_tensor_parallel_and_fully_sharded_modules(ranks, name):
    ranks((pull_into_parallel_modules, name))
