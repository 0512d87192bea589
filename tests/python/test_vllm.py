"""The updater and its ranks, around a stand-in for vLLM. test_vllm_real.py has the real one."""

import ast
import asyncio
import importlib
import itertools
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import weightcast
from support import PATIENCE, Child
from weightcast.compat.vllm import Updater, _engines, _rank


class LLM:
    """Real ranks, whose model is one number. `hosts` has the folder of each."""

    def __init__(self, hosts=(None, None), device="cpu"):
        self.ranks = [_rank.Rank(lambda snapshot: None, device) for _ in hosts]
        self.hosts, self.values, self.loads = hosts, [None] * len(hosts), 0
        self.before_request = lambda *_: None
        self.read = lambda view: torch.from_dlpack(view).item()
        self.vllm_config = SimpleNamespace(
            weight_transfer_config=SimpleNamespace(backend="weightcast")
        )
        self.llm_engine = self

    def collective_rpc(self, method, args):
        replies = []
        for index, (rank, host) in enumerate(zip(self.ranks, self.hosts, strict=True)):
            self.before_request(index, json.loads(args[0])[0])
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("WEIGHTCAST_DIR", host or os.environ["WEIGHTCAST_DIR"])
                replies.append(json.loads(json.dumps(rank.answer(*args))))
        return replies

    def update_weights(self, request):
        self.loads += 1
        for index, rank in enumerate(self.ranks):
            rank.held, snapshot = _rank.id_of(rank.chosen), rank.chosen
            self.values[index] = self.read(snapshot["w"])
            try:
                rank.confirm(snapshot)
            except weightcast.Error as error:
                rank.held, rank.failure = None, error

    def get_weight_version(self, *_, **__):
        return True

    start_weight_update = finish_weight_update = get_weight_version
    reset_encoder_cache = reset_prefix_cache = get_weight_version


def number(value):
    return {"w": torch.tensor([float(value)])}


def test_ranks_agree_though_the_learner_publishes_between_any_two(name):
    llm = LLM(hosts=[None] * 4)
    with weightcast.Publisher(name, number(0)) as publisher, Updater(llm, name) as updater:
        llm.before_request = lambda *_: publisher.publish(number(publisher.version + 1))
        for _ in range(5):
            before = publisher.version
            version = updater.update()
            assert version > before and llm.values == [version] * 4


@pytest.mark.parametrize("lagging_rank", [0, 1])
def test_ranks_wait_for_a_host_that_is_behind(name, monkeypatch, lagging_rank):
    """Two channels of one name stand for a relay's mirrors, which would be of one run. Both have
    the older version, which must not be chosen."""
    status = weightcast.Subscriber.status
    monkeypatch.setattr(weightcast.Subscriber, "status", lambda s: status(s)._replace(run=7))
    monkeypatch.setattr(_rank, "id_of", lambda snapshot: [snapshot.version, 7])
    with (
        tempfile.TemporaryDirectory(dir=os.environ["WEIGHTCAST_DIR"]) as other,
        weightcast.Publisher(name, number(1)) as ahead,
    ):
        llm = LLM(hosts=[None, other] if lagging_rank else [other, None])
        requests = iter(range(100))
        with monkeypatch.context() as patch:
            patch.setenv("WEIGHTCAST_DIR", other)
            behind = weightcast.Publisher(name, number(1))
        ahead.publish(keep=True), ahead.publish(number(2)), behind.publish()
        llm.before_request = lambda *_: next(requests) == 12 and behind.publish(number(2))
        with behind, Updater(llm, name) as updater:
            assert updater.update() == 2
    assert llm.values == [2, 2]


def test_follow_yields_until_the_learner_has_finished(name):
    llm, seen = LLM(), []
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name) as updater:
        publisher.publish()
        for version in updater.follow():
            seen.append(version)
            if len(seen) == 2:
                publisher.publish(number(2)), publisher.close()
    assert (seen, llm.loads, llm.values) == ([1, 1, 2], 2, [2, 2])
    assert name not in weightcast.ls()


def test_run_waits_for_the_channel_its_first_version_and_a_successor(name):
    def script():
        yield
        with pytest.raises(KeyError), weightcast.Publisher(name, number(1)) as publisher:
            yield
            publisher.publish()
            yield from range(2)
            raise KeyError
        yield from range(2)
        with weightcast.Publisher(name, number(2) | {"other": torch.ones(1)}) as publisher:
            yield from range(2)
            publisher.publish()

    llm, steps = LLM(), script()
    llm.before_request = lambda *request: request == (0, "look") and next(steps, None)
    with Updater(llm, name, poll=0) as updater:
        assert updater.run() == 2
    assert (llm.loads, llm.values) == (2, [2, 2])


def test_a_successor_may_store_the_tensors_in_another_order(name):
    llm, other = LLM(), {"other": torch.tensor([-1.0])}
    with Updater(llm, name) as updater:
        for version, weights in (1, number(1) | other), (2, other | number(2)):
            with weightcast.Publisher(name, weights) as publisher:
                assert publisher.publish() == updater.update() == version
            assert llm.values == [version] * 2


def test_run_passes_over_a_learner_that_had_gone_before_it_began(name):
    with weightcast.Publisher(name, number(1)) as publisher:
        other = weightcast.Subscriber(name)
        publisher.publish()
    llm = LLM()
    with other, Updater(llm, name, timeout=0) as updater:
        with pytest.raises(weightcast.PublisherLostError):
            updater.run()
        assert (llm.loads, updater.update()) == (0, 1)


def test_run_waits_out_a_sleep_and_then_loads_what_that_discarded(name, monkeypatch):
    def script():
        yield
        for rank in llm.ranks:
            rank.held, rank.is_asleep = None, True
        yield from range(3)
        assert llm.loads == 1
        for rank in llm.ranks:
            rank.is_asleep = False
        yield
        publisher.close()

    llm, steps = LLM(), script()
    llm.before_request = lambda *request: request == (0, "look") and next(steps, None)
    monkeypatch.setattr(_engines.Offline, "is_shared", True)
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name, poll=0) as updater:
        publisher.publish()
        assert (updater.run(), llm.loads) == (1, 2)


def test_an_update_of_sleeping_weights_is_refused(name):
    llm = LLM()
    llm.ranks[1].is_asleep = True
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name) as updater:
        publisher.publish()
        for call in updater.update, lambda: next(updater.follow()):
            with pytest.raises(weightcast.InvalidError, match="asleep"):
                call()
    assert llm.loads == 0


def test_waits_end_with_the_cause(name):
    with Updater(LLM(), name, timeout=0.05, poll=0.01) as updater:
        for call in (updater.update, updater.run):
            with pytest.raises(weightcast.TimeoutError, match=f"no channel '{name}'"):
                call()
        with pytest.raises(KeyError), weightcast.Publisher(name, number(1)):
            other = weightcast.Subscriber(name)
            raise KeyError
        with other:
            for call in (updater.update, updater.run):
                with pytest.raises(weightcast.PublisherLostError, match=name):
                    call()
    with pytest.raises(weightcast.ClosedError):
        updater.update()


def test_a_cancelled_update_still_ends(name):
    async def main():
        updater = Updater(LLM(), name)
        updater._is_async, has_begun, ended = True, asyncio.Event(), []

        async def work():
            has_begun.set()
            await asyncio.sleep(0.01)
            ended.append(True)

        task = asyncio.ensure_future(updater._exclusively(work))
        await has_begun.wait()
        task.cancel()
        await updater.close()
        assert ended

    asyncio.run(main())


def remote_learner(name, remote):
    with weightcast.Publisher(name, number(1), remote=remote) as publisher:
        yield publisher.publish()
        publisher.publish(number(2))
    yield


def test_ranks_fetch_from_a_remote_without_waiting(name, remote, new_host):
    llm = LLM()
    far = new_host().child(remote_learner, name, remote)
    with Updater(llm, name, remote=remote, poll=0.01) as updater:
        with pytest.raises(weightcast.TimeoutError, match="no channel"):
            updater.update(timeout=0)
        assert updater.update(at_least=far.step()) == 1 and llm.values == [1, 1]
        far.begin()
        assert updater.run() == 2 and llm.values == [2, 2]
    assert name not in weightcast.ls()
    with pytest.raises(weightcast.InvalidError, match='begins with "ftp:"'):
        Updater(LLM(), name, remote="ftp://host/run7").update()


def gpu_learner(name, device):
    with weightcast.Publisher(name, number(1), memory=device) as publisher:
        publisher.publish(), publisher.flush()
        yield
    yield


def test_a_rank_notices_that_the_gpu_memory_it_read_lost_its_owner(name, gpu_for_slots):
    rank = _rank.Rank(lambda snapshot: None, gpu_for_slots)
    with Child(gpu_learner, name, gpu_for_slots) as learner:
        learner.step()
        (version,) = rank.pin(name, [], and_newest=True)["pinned"]
        rank.choose(name, version)
        assert rank.chosen.version == 1
        rank.confirm(rank.chosen)
    with pytest.raises(weightcast.PublisherLostError):
        rank.confirm(rank.chosen)
    rank.close()


def test_a_version_whose_gpu_learner_finishes_in_mid_load_comes_from_the_host(name, gpu_for_slots):
    def read(view):
        if llm.loads == 1 and llm.values[0]:  # the last rank's turn
            learner.step()
        return view.device

    llm = LLM(device=gpu_for_slots)
    llm.read = read
    with Updater(llm, name) as updater, Child(gpu_learner, name, gpu_for_slots) as learner:
        learner.step()
        assert updater.update() == 1
    assert (llm.loads, llm.values) == (2, ["cpu"] * 2)


def test_an_engine_keeps_what_it_took_from_a_gpu_whose_learner_died(name, gpu_for_slots):
    llm = LLM(device=gpu_for_slots)
    llm.read = lambda view: view.device
    with Updater(llm, name) as updater:
        with Child(gpu_learner, name, gpu_for_slots) as learner:
            learner.step()
            assert updater.update() == 1 and llm.values == [gpu_for_slots] * 2
        assert (updater.update(), llm.loads) == (1, 1)
        llm.ranks[0].held = None  # as after a sleep
        with pytest.raises(weightcast.PublisherLostError):
            updater.update()


def test_bad_arguments_are_named():
    unconfigured = LLM()
    unconfigured.vllm_config.weight_transfer_config = None
    for engine, options, error, text in (
        (unconfigured, {}, weightcast.InvalidError, "weight_transfer_config"),
        (SimpleNamespace(collective_rpc=None), {}, weightcast.UnavailableError, "0.32"),
        (7, {}, weightcast.InvalidTypeError, "LLM"),
        ("127.0.0.1:8000", {}, weightcast.InvalidError, "http://"),
        (LLM(), {"pause": "drain"}, weightcast.InvalidError, "drain"),
        (LLM(), {"timeout": -1}, weightcast.InvalidError, "timeout"),
        (LLM(), {"remote": 7}, weightcast.InvalidTypeError, "remote"),
        (LLM(), {"poll": None}, weightcast.InvalidError, "poll"),
    ):
        with pytest.raises(error, match=text):
            Updater(engine, "policy", **options)
    with pytest.raises(weightcast.InvalidError, match=r"\.\./x"):
        Updater(LLM(), "../x").update()


def test_a_server_that_does_not_answer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(weightcast.PeerLostError, match=url), Updater(url, "policy") as updater:
            updater.update()


def test_the_entry_point_is_light_and_never_fails():
    program = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="weightcast")
register = entry.load()
assert not {"torch", "vllm", "numpy"} & set(sys.modules)
sys.modules["vllm"] = sys  # one with none of the interface
register(), register()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)


def test_the_plug_in_uses_only_the_public_api():
    """It imports only what `weightcast` exports, and takes no private attribute of anything but
    `self`."""
    files = sorted(Path(_rank.__file__).parent.glob("*.py"))
    assert len(files) > 5
    private = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names if alias.name.startswith("weightcast.")]
            elif isinstance(node, ast.ImportFrom) and node.module == "weightcast":
                names = [alias.name for alias in node.names if alias.name not in weightcast.__all__]
            elif isinstance(node, ast.ImportFrom):
                is_inner = node.level > 1 or (node.module or "").startswith("weightcast.")
                names = [ast.unparse(node)] * is_inner
            elif isinstance(node, ast.Attribute):
                is_private = node.attr.startswith("_") and not node.attr.endswith("__")
                names = [ast.unparse(node)] * (is_private and ast.unparse(node.value) != "self")
            private += [f"{file.name}: {name}" for name in names]
    assert private == []


def reload_calls(monkeypatch, release, **functions):
    """With a vLLM that has nothing but those functions for reloading."""
    vllm = SimpleNamespace(__version__="{}.{}".format(*release), __version_tuple__=release)
    loaders = SimpleNamespace(reload=SimpleNamespace(**functions))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader", loaders)
    return importlib.import_module("weightcast.compat.vllm._releases").reload_calls()


def test_the_newest_interface_is_used_and_others_are_refused(monkeypatch):
    older = {"initialize_layerwise_reload": id, "finalize_layerwise_reload": id}
    newer = {"start_reload": lambda model: 1, "finish_reload": lambda model, config, device: 2}
    assert reload_calls(monkeypatch, (0, 36), **older, **newer) == tuple(newer.values())
    for release, functions in (
        ((0, 31), older),
        ((0, 40), {}),
        ((0, 40), newer | {"start_reload": lambda model, mode: 1}),
    ):
        with pytest.raises(weightcast.UnavailableError, match=r"0\.32 and 0\.36.*0\.(31|40)"):
            reload_calls(monkeypatch, release, **functions)


def test_an_update_waits_for_at_least_that_version_of_that_run(name):
    llm = LLM()
    with weightcast.Publisher(name, number(0)) as earlier:
        foreign = earlier.publish()
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name, poll=0) as updater:
        publisher.publish()
        for unreached in (2, foreign):
            with pytest.raises(weightcast.TimeoutError, match="the learner is running"):
                updater.update(at_least=unreached, timeout=0.01)
        requests = itertools.count()
        llm.before_request = lambda *_: next(requests) == 6 and publisher.publish(number(2))
        assert (updater.update(at_least=2), llm.loads, llm.values) == (2, 1, [2, 2])
        assert updater.update(at_least=publisher.publish(number(3))) == 3
        publisher.close()
        with pytest.raises(weightcast.PublisherLostError) as caught:
            updater.update(at_least=4)
        assert caught.value.finished


def test_the_loop_goes_on_while_the_learner_is_lost(name, caplog):
    publisher = weightcast.Publisher(name, number(1))
    with Updater(llm := LLM(), name) as updater:
        publisher.publish()
        loop = updater.follow()
        assert next(loop) == 1
        with pytest.raises(ZeroDivisionError), publisher:
            raise ZeroDivisionError
        assert list(itertools.islice(loop, 20)) == [1] * 20
        with weightcast.Publisher(name, number(2)) as successor:
            successor.publish()
        assert (list(loop), llm.values) == ([2], [2, 2])
    assert caplog.messages == [f"the learner of channel {name!r} is lost"]


def test_the_loader_takes_a_remote_and_never_shows_it(monkeypatch):
    base = SimpleNamespace(BaseModelLoader=type("Base", (), {"__init__": lambda *_: None}))
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.base_loader", base)
    loader = runpy.run_module("weightcast.compat.vllm._loader")["Loader"]
    options = {"channel": "policy", "remote": "https://me:secret@host/run7"}
    loader(SimpleNamespace(model_loader_extra_config=options))
    with pytest.raises(weightcast.InvalidError, match="'timout'") as caught:
        loader(SimpleNamespace(model_loader_extra_config=options | {"timout": 1}))
    assert "secret" not in str(caught.value)
