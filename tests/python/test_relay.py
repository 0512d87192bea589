"""Relays over real Gloo between hosts: network namespaces where permitted, and else loopback.

Those over an NCCL group run on the simulator, with its stand-in for NCCL.
"""

import contextlib
import ctypes
import dataclasses
import os
import pickle
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hosts
import places
import weightcast
from support import PATIENCE, Child, assert_same, interrupt_soon, policy

NAME = "policy"


def rank_of(host, meeting):
    """Steps as told, and yields each result or error."""
    host.enter()
    host.join(meeting)
    with weightcast.Relay(NAME, timeout=PATIENCE) as relay:
        order = yield
        while order:
            try:
                result = order(relay, host)
            except weightcast.Error as error:
                result = error
            order = yield result


def step(relay, _):
    return relay.step()


def run(relay, _):
    return relay.run()


def step_impatiently(relay, _):
    """A short timeout from the start would strike on a busy machine."""
    relay._link.set_timeout(1)
    return relay.step()


def step_as_in_a_large_group(relay, _):
    """Gives the version, and how many all-to-alls and all-reduces it took."""
    relay._link._process_group = group = mock.Mock(wraps=relay._link._process_group)
    with mock.patch("weightcast._ranks.group._MOST_RANKS_FOR_ALL_TO_ALL", 2):
        return relay.step(), group.alltoall_base.call_count, group.allreduce.call_count


def collective(ranks, order=step):
    for rank in ranks:
        rank.begin(order)
    return [rank.result() for rank in ranks]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def cluster(stack):
    return stack.enter_context(hosts.cluster(3))


@pytest.fixture
def start(stack, cluster, tmp_path_factory):
    def start(among=cluster):
        meeting = tmp_path_factory.mktemp("group") / "meeting"
        ranks = [stack.enter_context(Child(rank_of, host, meeting)) for host in among]
        collective(ranks, None)
        return ranks

    return start


@pytest.fixture
def on(stack, monkeypatch):
    """Opens an object in a host's folder. Learners and actors use no network."""

    def on(host, kind, *arguments, **options):
        monkeypatch.setenv("WEIGHTCAST_DIR", host.folder)
        return stack.enter_context(kind(NAME, *arguments, **options))

    return on


def assert_has(actor, version, weights):
    with actor.snapshot() as snapshot:
        assert snapshot.version == version
        assert_same({key: torch.from_dlpack(view) for key, view in snapshot.items()}, weights)


def test_versions_reach_every_host_with_their_numbers_and_steps(cluster, start, on):
    ranks = start()
    assert collective(ranks) == [0, 0, 0]
    learner = on(cluster[0], weightcast.Publisher, policy(0))
    assert collective(ranks) == [0, 0, 0]
    models = [policy(9), policy(9)]
    actors = [on(cluster[i + 1], weightcast.Subscriber, models[i]) for i in range(2)]
    for seeds in ([1], [], [2, 3, 4]):
        for seed in seeds:
            version = learner.publish(policy(seed), step=-seed)
        assert collective(ranks) == [version] * 3
        for actor, model in zip(actors, models, strict=True):
            assert (actor.pull(), actor.step) == (version, -version)
            assert_same(model, policy(version))
    learner.publish(policy(5))
    assert collective(ranks, step_as_in_a_large_group) == [(5, 0, 2)] * 3
    assert_has(actors[1], 5, policy(5))
    learner.close()
    assert collective(ranks) == [5, 5, 5]
    assert not any(actor.publisher_alive for actor in actors)
    for actor in actors:
        actor.close()
    assert not any(os.listdir(host.folder) for host in cluster)


def test_a_version_crosses_each_link_once_however_many_actors_read_it(cluster, start, on):
    if not cluster[0].holder:
        pytest.skip("counting bytes needs network namespaces")
    weights = {"w": torch.rand(1 << 21)}
    ranks = start()
    on(cluster[0], weightcast.Publisher, weights).publish()
    assert collective(ranks) == collective(ranks) == [1, 1, 1]
    for host in cluster[1:]:
        for _ in range(3):
            assert_has(on(host, weightcast.Subscriber), 1, weights)
        assert 1 < host.received_bytes() / weights["w"].nbytes < 1.5


def test_only_what_changed_crosses_and_kept_versions_keep_their_meta(cluster, start, on):
    bits = torch.randint(-(1 << 15), 1 << 15, (100, 40_000), dtype=torch.int16)  # NaNs included
    weights = {str(i): row.view(torch.bfloat16) for i, row in enumerate(bits)}
    ranks = start()
    learner = on(cluster[0], weightcast.Publisher, weights)
    first = bits.clone()
    learner.publish(keep=True, meta={"lr": 0.1})
    assert collective(ranks) == [1, 1, 1]
    actors = [on(host, weightcast.Subscriber) for host in cluster[1:]]

    def assert_bits(version, expected):
        for actor in actors:
            with actor.snapshot(version=version) as snapshot:
                rows = [torch.from_dlpack(snapshot[key]).view(torch.int16) for key in weights]
                assert torch.equal(torch.stack(rows), expected)
                assert snapshot.meta == ({"lr": 0.1} if version == 1 else None)

    for changed, only in (bits[7], ["7"]), (bits[:, ::200], None):
        before = cluster[2].holder and cluster[2].received_bytes()
        changed.bitwise_not_()
        version = learner.publish(only=only)
        assert collective(ranks) == [version] * 3
        assert_bits(version, bits)
        if before:  # counting needs network namespaces
            assert cluster[2].received_bytes() - before < 0.02 * bits.nbytes
    assert_bits(1, first)
    learner.release(1)
    assert [actor.kept for actor in actors] == [[1], [1]]
    collective(ranks)
    assert [actor.kept for actor in actors] == [[], []]


@pytest.mark.gpu
def test_the_last_version_of_a_learner_on_a_gpu_crosses_after_it_has_finished(
    stack, start, on, gpu_for_slots
):
    cluster = stack.enter_context(hosts.cluster(2, namespaces=False))
    ranks = start(cluster)
    learner = on(cluster[0], weightcast.Publisher, policy(1), memory=gpu_for_slots)
    learner.publish()
    learner.flush()
    assert collective(ranks) == [1, 1]
    model = policy(9)
    actor = on(cluster[1], weightcast.Subscriber, model)
    learner.publish(policy(2))
    learner.close()
    assert collective(ranks) == collective(ranks) == [2, 2]
    assert list(actor.follow(wait=True)) == [2]
    assert_same(model, policy(2))


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_learner_and_actors_outlive_a_lost_rank_and_a_new_count(cluster, start, on, fault):
    ranks = start()
    learner = on(cluster[0], weightcast.Publisher, policy(1), slots=2)
    for _ in range(3):
        learner.publish()
    assert collective(ranks) == [3, 3, 3]
    actors = [on(host, weightcast.Subscriber) for host in cluster[1:]]

    unplugs = fault == "cut" and cluster[2].holder
    if unplugs:
        cluster[2].set_link(False)
    else:
        os.kill(ranks[2].process.pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    survivors = ranks if unplugs else ranks[:2]
    learner.publish(policy(2))
    for rank in survivors:
        rank.begin(step_impatiently)
    for _ in range(100):
        learner.publish(timeout=0)
    for rank in survivors:
        assert isinstance(rank.result(), weightcast.PeerLostError)
    for rank in ranks:
        rank.kill()
    for actor in actors:
        assert_has(actor, 3, policy(1))

    if unplugs:
        cluster[2].set_link(True)
    learner.close()
    assert on(cluster[0], weightcast.Publisher, policy(5)).publish() == 1
    assert collective(start()) == [1, 1, 1]
    for actor in actors:
        assert actor.wait(timeout=0) == 1
        assert_has(actor, 1, policy(5))


def turned_round(cluster):
    return [dataclasses.replace(host, rank=rank) for rank, host in enumerate(reversed(cluster))]


def test_a_learner_moves_to_a_mirrors_host_and_the_relay_is_turned_round(
    stack, start, on, monkeypatch
):
    cluster = stack.enter_context(hosts.cluster(2, namespaces=False))
    ranks = start(cluster)
    learner = on(cluster[0], weightcast.Publisher, policy(1))
    learner.publish()
    assert collective(ranks) == [1, 1]
    for _ in range(4):
        learner.publish(policy(2))
    models = [policy(9), policy(9)]
    actors = [on(cluster[i], weightcast.Subscriber, models[i]) for i in range(2)]
    assert [actor.pull() for actor in actors] == [5, 1]
    old_run = actors[0].status().run
    assert actors[1].status().run == old_run

    pickled = pickle.dumps(learner)  # WEIGHTCAST_DIR is now the mirror's host
    for stray in (lambda: pickle.loads(pickled), lambda: weightcast.Publisher.attach(NAME)):
        with pytest.raises(weightcast.InvalidError, match=r"only a mirror.*learner's host"):
            stray()
    for rank in ranks:
        rank.kill()
    assert [actor.status().learner for actor in actors] == ["running", "unreachable"]
    learner.close()

    assert on(cluster[1], weightcast.Publisher, policy(3)).publish() == 2
    for error in collective(start(cluster)):
        assert isinstance(error, weightcast.InvalidError)
        assert "rank 1" in str(error)
        assert "with rank 0 on the learner's host" in str(error)

    assert collective(start(turned_round(cluster))) == [2, 2]
    monkeypatch.setenv("WEIGHTCAST_DIR", cluster[0].folder)
    assert [reader.version for reader in weightcast.stat(NAME).channel.readers] == [0]
    for actor, model in zip(actors, models, strict=True):
        assert actor.wait(timeout=0) == actor.pull() == 2
        assert_same(model, policy(3))
    assert actors[0].status()[:3] == actors[1].status()[:3]
    assert actors[0].status().run != old_run


def await_learner(actor, state):
    deadline = time.monotonic() + PATIENCE
    while actor.status().learner != state:
        assert time.monotonic() < deadline, f"the learner never became {state}"
        time.sleep(0.01)


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["cut", "rank 0 stops", "own rank stops"])
def test_a_silent_relay_makes_the_learner_unreachable_until_it_is_back(cluster, start, on, fault):
    ranks = start()
    for rank in ranks:
        rank.begin(run)
    learner = on(cluster[0], weightcast.Publisher, policy(1))
    learner.publish()
    actor = on(cluster[2], weightcast.Subscriber)
    assert actor.wait(timeout=PATIENCE) == 1

    def set_working(works):
        if fault == "cut" and cluster[2].holder:
            cluster[2].set_link(works)
        else:
            stopped = ranks[2 if fault == "own rank stops" else 0]
            os.kill(stopped.process.pid, signal.SIGCONT if works else signal.SIGSTOP)

    set_working(False)
    await_learner(actor, "unreachable")
    assert weightcast.stat(NAME).channel.learner == "unreachable"
    learner.publish(policy(2))
    assert_has(actor, 1, policy(1))
    set_working(True)  # the ranks go on, so none had reached its timeout
    await_learner(actor, "running")
    learner.close()
    await_learner(actor, "finished")
    assert_has(actor, 2, policy(2))
    for rank in ranks:
        rank.kill()


def run_until_interrupted(relay, _):
    with interrupt_soon(), pytest.raises(KeyboardInterrupt):
        relay.run()


def test_run_follows_the_learner_on_loopback_until_a_rank_goes(stack, start, on):
    cluster = stack.enter_context(hosts.cluster(2, namespaces=False))
    ranks = start(cluster)
    for rank in ranks:
        rank.begin(run)
    learner = on(cluster[0], weightcast.Publisher, policy(0))
    actor = on(cluster[1], weightcast.Subscriber)
    for seed in (1, 2, 3):
        learner.publish(policy(seed))
        assert actor.wait(timeout=PATIENCE) == seed
        assert_has(actor, seed, policy(seed))
    ranks[0].kill()
    assert isinstance(ranks[1].result(), weightcast.PeerLostError)
    assert_has(actor, 3, policy(3))


def test_ctrl_c_ends_a_wait_for_a_rank_that_never_steps(start):
    assert start()[1].step(run_until_interrupted) is None


def alone(host, meeting):
    host.enter()
    with pytest.raises(weightcast.InvalidError, match="init_process_group"):
        weightcast.Relay(NAME)
    host.join(meeting)
    for wrong in ({"group": "gloo"}, {"slots": 0}, {"timeout": -1}, {"timeout": 0}):
        with pytest.raises(weightcast.InvalidError):
            weightcast.Relay(NAME, **wrong)
    with weightcast.Publisher(NAME, policy(0)) as learner, weightcast.Relay(NAME) as relay:
        with pytest.raises(weightcast.InvalidError, match="cannot leave"):
            pickle.dumps(relay)
        run_until_interrupted(relay, host)
        relay.connect(dist.new_group(backend="gloo"))
        assert learner.publish() == relay.step() == 1
        threading.Timer(0.2, relay.close).start()
        relay.run()
        with pytest.raises(weightcast.ClosedError):
            relay.step()
    yield


def test_misuse_interruption_and_closing(tmp_path):
    with hosts.cluster(1, namespaces=False) as [host], Child(alone, host, tmp_path / "m") as child:
        child.step()


class NcclGroup(dist.ProcessGroup):
    """Has what a relay may use of an NCCL group. PyTorch's watchdog watches its collectives."""

    def __init__(self, host, meeting):
        super().__init__(host.rank, host.count)
        self.store = dist.FileStore(str(meeting), host.count)

    def name(self):
        return "nccl"

    def get_group_store(self):
        return self.store

    def broadcast(self, *_):
        pytest.fail("the watchdog would end the process if this lost a rank")

    allreduce = broadcast


def nccl_rank(host, stand_in, meeting, timeout):
    """Steps, first over a new group if given a meeting place, and yields each result or error."""
    host.enter()
    os.environ["NCCL_HOSTID"] = f"host {host.rank}"
    ctypes.CDLL(str(stand_in))
    with weightcast.Relay(NAME, NcclGroup(host, meeting), timeout=timeout) as relay:
        result = None
        while True:
            if meeting := (yield result):
                relay.connect(NcclGroup(host, meeting))
            try:
                result = relay.step()
            except weightcast.Error as error:
                result = error


@pytest.fixture
def nccl_ranks(stack, tmp_path):
    """Two hosts, and a function that starts a rank on one."""
    stand_in = Path(weightcast._native.__file__).parents[2] / "tests/gpusim/nccl/libnccl.so.2"
    if not places.IS_SIMULATED or torch.version.cuda:
        pytest.skip("needs the simulator and PyTorch's CPU build; gpu-check tries the real NCCL")
    if not hasattr(ctypes.CDLL(str(stand_in)), "ncclBroadcast"):
        pytest.skip("the stand-in for NCCL was built without nccl.h")

    def start(host, meeting, timeout):
        rank = stack.enter_context(Child(nccl_rank, host, stand_in, tmp_path / meeting, timeout))
        rank.step()
        return rank

    return stack.enter_context(hosts.cluster(2, namespaces=False)), start


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_over_nccl_a_lost_rank_is_an_error_and_a_new_group_goes_on(nccl_ranks, on, tmp_path, fault):
    cluster, start = nccl_ranks
    learner = on(cluster[0], weightcast.Publisher, policy(1))
    learner.publish()
    ranks = [start(cluster[0], "first", PATIENCE), start(cluster[1], "first", 3)]
    assert collective(ranks, None) == [1, 1]
    model = policy(9)
    actor = on(cluster[1], weightcast.Subscriber, model)
    assert actor.pull() == 1

    os.kill(ranks[0].process.pid, fault)
    learner.publish(policy(2))
    error = ranks[1].step()
    assert isinstance(error, weightcast.PeerLostError)
    assert "timed out after 3 s" in str(error)
    assert actor.status().learner == "unreachable"
    assert actor.pull() == 1
    assert_same(model, policy(1))

    ranks[0].kill()
    ranks[0] = start(cluster[0], "second", PATIENCE)
    assert collective(ranks, tmp_path / "second") == [2, 2]
    assert actor.wait(timeout=PATIENCE) == actor.pull() == 2
    assert actor.status().learner == "running"
    assert_same(model, policy(2))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 1])
def test_over_nccl_a_rank_that_never_comes_is_an_error(nccl_ranks, rank):
    cluster, start = nccl_ranks
    assert isinstance(start(cluster[rank], "first", 0.1).step(), weightcast.PeerLostError)


@pytest.mark.heavy
def test_a_real_checkpoint_arrives_bit_for_bit(cluster, start, on):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    weights = load_file(path)
    ranks = start()
    on(cluster[0], weightcast.Publisher, weights, slots=2).publish()
    assert collective(ranks) == [1, 1, 1]
    for host in cluster[1:]:
        assert_has(on(host, weightcast.Subscriber), 1, weights)
