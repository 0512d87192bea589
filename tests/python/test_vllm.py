"""The updater and its ranks, around a stand-in for vLLM. test_vllm_real.py has the real one."""

import ast
import asyncio
import contextlib
import http.server
import importlib
import itertools
import json
import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hosts
import weightcast
from support import PATIENCE, Child
from weightcast.compat.vllm import Updater, _engines, _plugin, _protocol, _rank, _session


class Model:
    """One number, which a rank of `llm` loads."""

    def __init__(self, llm, index):
        self.llm, self.index = llm, index

    def names(self, source):
        return ["w", "tower"]

    def prepare(self, views, meta, source, left_alone):
        if "w" not in views:
            raise weightcast.MismatchError("'w' is missing")
        self.names_seen = sorted(views), list(left_alone)

        def load():
            self.llm.loads += self.index == 0
            self.llm.values[self.index] = self.llm.read(views["w"])

        return load


class LLM:
    """Real ranks, whose model is one number. `hosts` has the folder of each.

    With `replicas`, each rank is a data-parallel replica, so only the first one's reply arrives.
    """

    def __init__(self, hosts=(None, None), device="cpu", replicas=False):
        self.ranks = [_rank.Rank(Model(self, index), device) for index in range(len(hosts))]
        self.hosts, self.values, self.loads = hosts, [None] * len(hosts), 0
        self.before_request = lambda *_: None
        self.read = lambda view: torch.from_dlpack(view).item()
        self.vllm_config = SimpleNamespace(
            weight_transfer_config=SimpleNamespace(backend="weightcast")
        )
        self.llm_engine, self.label, self.replicas = self, "default", replicas

    def collective_rpc(self, method, args):
        request, replies = json.loads(*args), []
        for index, (rank, host) in enumerate(zip(self.ranks, self.hosts, strict=True)):
            self.before_request(index, request["name"])
            with pytest.MonkeyPatch.context() if host else contextlib.nullcontext() as patch:
                if host:
                    patch.setenv("WEIGHTCAST_DIR", host)
                replies.append(json.loads(json.dumps(rank.answer(request))))
        if self.replicas:
            _protocol.raise_objection(replies[1:])
        return [[reply] for reply in replies[: 1 if self.replicas else None]]

    def update_weight_version(self, label):
        self.label = label

    def reset_prefix_cache(self, **_):
        return True

    reset_encoder_cache = reset_prefix_cache


class Server:
    """vLLM's routes in front of an `LLM`. Until `start`, its port refuses connections."""

    def __init__(self):
        self.restart()
        self.is_thawed, self.is_down = threading.Event(), False
        self.paths, self.aborted, self.on_abort = [], [], lambda: None
        self.is_thawed.set()
        lock, server = threading.Lock(), self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                server.is_thawed.wait()
                with lock, contextlib.suppress(OSError):
                    try:
                        answer = {} if server.is_down else server.answer(self.path, body)
                        status, text = 503 if server.is_down else 200, json.dumps(answer)
                    except weightcast.Error as error:
                        status, text = 500, str(error)
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(text.encode())

            do_GET, log_message = do_POST, lambda *_: None

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, False)
        self._http.server_bind()
        self._thread = threading.Thread(target=self._http.serve_forever, args=[0.01])
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"

    def start(self):
        self._http.server_activate()
        self._thread.start()
        return self

    def restart(self):
        self.llm, self.is_paused = LLM(), False

    def answer(self, path, body):
        route = path.partition("?")[0]
        self.paths.append(path)
        pauses = {"/pause": True, "/sleep": True, "/resume": False, "/wake_up": False}
        self.is_paused = pauses.get(route, self.is_paused)
        if route == "/update_weight_version":
            self.llm.update_weight_version(body["new_version"])
        if route == "/abort_requests":
            self.aborted.append(body["request_ids"])
            self.on_abort()
        if route == "/collective_rpc":
            return {"results": self.llm.collective_rpc(**body)}
        return {"is_paused": self.is_paused, "success": True, "data": []}

    def close(self):
        self.is_thawed.set()
        if self._thread.is_alive():
            self._http.shutdown()
        self._http.server_close()
        for rank in self.llm.ranks:
            rank.close()


@pytest.fixture
def server():
    with contextlib.closing(Server()) as made:
        yield made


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


@contextlib.contextmanager
def two_mirrors(name, monkeypatch):
    """Two channels of one name, which stand for mirrors of one run. It gives their publishers and
    the second one's folder."""
    status = weightcast.Subscriber.status
    monkeypatch.setattr(weightcast.Subscriber, "status", lambda s: status(s)._replace(run=7))
    monkeypatch.setattr(_rank, "id_of", lambda snapshot: [snapshot.version, 7])
    with (
        tempfile.TemporaryDirectory(dir=os.environ["WEIGHTCAST_DIR"]) as other,
        weightcast.Publisher(name, number(1)) as ahead,
    ):
        with monkeypatch.context() as patch:
            patch.setenv("WEIGHTCAST_DIR", other)
            behind = weightcast.Publisher(name, number(1))
        with behind:
            yield ahead, behind, other


@pytest.mark.parametrize("lagging_rank", [0, 1])
def test_ranks_wait_for_a_host_that_is_behind(name, monkeypatch, lagging_rank):
    """Both have the older version, which must not be chosen."""
    with two_mirrors(name, monkeypatch) as (ahead, behind, other):
        llm = LLM(hosts=[None, other] if lagging_rank else [other, None])
        requests = iter(range(100))
        ahead.publish(keep=True), ahead.publish(number(2)), behind.publish()
        llm.before_request = lambda *_: next(requests) == 12 and behind.publish(number(2))
        with Updater(llm, name) as updater:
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
            rank.set_asleep(True)
        yield from range(3)
        assert llm.loads == 1
        for rank in llm.ranks:
            rank.set_asleep(False)
        yield
        publisher.close()

    llm, steps = LLM(), script()
    llm.before_request = lambda *request: request == (0, "look") and next(steps, None)
    monkeypatch.setattr(_engines.Offline, "is_shared", True)
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name, poll=0) as updater:
        publisher.publish()
        assert (updater.run(), llm.loads) == (1, 2)


def test_run_outlasts_a_sleep_that_begins_in_mid_update(name, server):
    def script(index, request):
        if (index, request) == (0, "load") and not sleeps:
            sleeps.append(True)
            for rank in llm.ranks:
                rank.set_asleep(True)
        elif (index, request) == (0, "look") and sleeps and next(looks) == 3:
            assert server.is_paused  # as the sleep left it
            for rank in llm.ranks:
                rank.set_asleep(False)
            server.is_paused = False
            publisher.close()

    llm, sleeps, looks = server.start().llm, [], itertools.count()
    llm.before_request = script
    with weightcast.Publisher(name, number(1)) as publisher:
        publisher.publish()
        with Updater(server.url, name, poll=0, timeout=PATIENCE) as updater:
            assert (updater.run(), llm.loads, server.is_paused) == (1, 1, False)


def test_a_sleep_that_was_queued_behind_the_load_is_not_resumed(name, server, monkeypatch):
    """A request would crash an engine that runs while its memory is unmapped."""

    def sleep(_):
        for rank in server.llm.ranks:
            rank.set_asleep(True)

    monkeypatch.setattr(server.start().llm, "update_weight_version", sleep)
    with weightcast.Publisher(name, number(1)) as publisher, Updater(server.url, name) as updater:
        with pytest.raises(weightcast.InvalidError, match="asleep"):
            updater.update(at_least=publisher.publish())
        assert (server.llm.loads, server.is_paused) == (1, True)


def test_an_update_of_sleeping_weights_is_refused(name):
    llm = LLM()
    llm.ranks[1].set_asleep(True)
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

        task = asyncio.ensure_future(updater._exclusively(work, 0))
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
    def read(view):
        learner.process.kill(), learner.process.join(PATIENCE)

    llm = LLM(hosts=[None], device=gpu_for_slots)
    llm.read = read
    with Updater(llm, name) as updater, Child(gpu_learner, name, gpu_for_slots) as learner:
        learner.step()
        with pytest.raises(weightcast.PublisherLostError, match="must not run"):
            updater.update()
        assert (updater.held.number, llm.label) == (0, "default")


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
        llm.ranks[0].forget_weights()  # as after a sleep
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
        ("http://127.0.0.1:80o0", {}, weightcast.InvalidError, "80o0"),
        (LLM(), {"pause": "drain"}, weightcast.InvalidError, "drain"),
        (LLM(), {"timeout": -1}, weightcast.InvalidError, "timeout"),
        (LLM(), {"remote": 7}, weightcast.InvalidTypeError, "remote"),
        (LLM(), {"poll": None}, weightcast.InvalidError, "poll"),
        (LLM(), {"min_interval": -1}, weightcast.InvalidError, "min_interval"),
        (LLM(), {"adapter": True}, weightcast.InvalidTypeError, "adapter"),
        (LLM(), {"prefix": None}, weightcast.InvalidTypeError, "prefix"),
        (LLM(), {"rename": {}}, weightcast.InvalidTypeError, "rename"),
    ):
        with pytest.raises(error, match=text):
            Updater(engine, "policy", **options)
    with pytest.raises(weightcast.InvalidError, match=r"\.\./x"):
        Updater(LLM(), "../x").update()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_an_updater_waits_for_a_server_that_is_starting(name, server, caplog):
    with weightcast.Publisher(name, number(1)) as publisher, ThreadPoolExecutor() as threads:
        publisher.publish()
        with Updater(server.url, name, poll=0.01) as updater:
            with pytest.raises(weightcast.PeerLostError, match=server.url):
                updater.update(timeout=0)
            version = threads.submit(updater.update)
            until(lambda: caplog.messages)
            server.start()
            assert version.result(PATIENCE) == 1 and server.llm.values == [1, 1]
    assert len(caplog.messages) == 1 and "waiting" in caplog.text


@pytest.mark.parametrize("request_name", ["pin", "begin", "load"])
def test_an_update_begins_again_if_the_server_is_restarted(name, server, request_name):
    first = server.start().llm
    first.before_request = lambda _, request: request == request_name and server.restart()
    with weightcast.Publisher(name, number(1)) as publisher:
        with Updater(server.url, name, poll=0) as updater:
            assert updater.update(at_least=publisher.publish()) == 1
        assert (server.llm.values, server.llm.label, server.is_paused) == ([1, 1], "1", False)
    assert server.llm is not first
    for rank in first.ranks:
        rank.close()


def test_run_refills_a_restarted_server_though_nothing_is_new(name, server, caplog):
    with Updater(server.start().url, name, poll=0.01) as updater, ThreadPoolExecutor() as threads:
        with weightcast.Publisher(name, number(1)) as publisher:
            publisher.publish()
            last = threads.submit(updater.run)
            publisher.wait_for_readers(2, PATIENCE)
            first, server.is_down = server.llm, True
            until(lambda: "503" in caplog.text)
            server.restart()
            server.is_down = False
            until(lambda: server.llm.label == "1")
        assert last.result(PATIENCE) == 1 and server.llm.values == [1, 1]
    for rank in first.ranks:
        rank.close()


def test_a_frozen_server_holds_up_no_call_for_ever(name, server, monkeypatch):
    with weightcast.Publisher(name, number(1)) as publisher:
        updater = Updater(server.start().url, name, timeout=0.05)
        assert publisher.publish() == updater.update()
        monkeypatch.setattr(_engines, "_QUICK_SECONDS", 0.02)
        server.is_thawed.clear()
        for call in updater.status, updater.update, updater.run:
            with pytest.raises(weightcast.PeerLostError, match="timed out"):
                call()
        updater.close()


class Killed(BaseException):
    pass


def cut_off_after(steps, monkeypatch):
    """Lets updaters reach a server only that many more times, as if they were then killed."""
    exchange, count = _engines.Server._exchange, itertools.count()

    def limited(self, verb, route, body, is_slow):
        if "beat" not in str(body) and next(count) >= steps:
            raise Killed
        return exchange(self, verb, route, body, is_slow)

    monkeypatch.setattr(_engines.Server, "_exchange", limited)


@pytest.mark.parametrize("adapter", [None, "math"])
@pytest.mark.parametrize("way_out", ["successor", "close"])
def test_an_update_cut_off_at_any_step_leaves_no_pause_behind(name, server, adapter, way_out):
    """No later update is needed for that, since the learner may have nothing to load."""
    llm, was_paused = server.start().llm, []
    with weightcast.Publisher(name, number(0)) as publisher:
        for steps in itertools.count():
            first = Updater(server.url, name, adapter=adapter)
            old = first.update(at_least=publisher.publish(number(publisher.version + 1)))
            publisher.publish(number(old + 1))
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
                cut_off_after(steps, patch)
                first.update()
                break
            was_paused.append(server.is_paused)
            if way_out == "successor":
                _session._live.clear()
                with Updater(server.url, name, adapter=adapter) as second:
                    second.status()
                    assert second.held.number == llm.values[0]
            first.close()
            assert not server.is_paused and llm.values in ([old] * 2, [old + 1] * 2)
            assert int(llm.label) == llm.values[0]
        first.close()
    assert any(was_paused)


def test_a_second_updater_in_the_process_is_refused_while_the_first_lives(name):
    llm = LLM()
    with weightcast.Publisher(name, number(1)) as publisher:
        first, second = Updater(llm, name), Updater(llm, name)
        assert publisher.publish() == first.update()
        with pytest.raises(weightcast.ExistsError, match="another Updater"):
            second.update()
        second.close()
        assert publisher.publish() == first.update()
        del first  # without a close
        with Updater(llm, name) as third:
            assert (third.update(), llm.loads) == (2, 2)


def test_an_updater_elsewhere_is_refused_while_the_first_beats(name, server, monkeypatch):
    monkeypatch.setattr(_session, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(_session, "_LOOK_SECONDS", 0.01)
    with weightcast.Publisher(name, number(1)) as publisher:
        first = Updater(server.start().url, name)
        assert publisher.publish() == first.update()
        monkeypatch.setattr(_session, "_PROGRAM", "another")
        with Updater(server.url, name) as second:
            monkeypatch.setattr(_session, "_SILENT_LOOKS", 10_000)
            with pytest.raises(weightcast.ExistsError, match="another Updater"):
                second.update()
            del first  # which ends its beats, as its death would
            until(lambda: "weightcast" not in (thread.name for thread in threading.enumerate()))
            monkeypatch.setattr(_session, "_SILENT_LOOKS", 3)
            assert publisher.publish() == second.update()


def test_a_version_counts_as_read_only_once_it_is_loaded(name):
    llm = LLM()
    with Updater(llm, name) as updater, weightcast.Publisher(name, {"v": torch.ones(1)}) as refused:
        refused.publish()
        with pytest.raises(weightcast.MismatchError, match=f"{name}.*'w' is missing"):
            updater.update()
        readers = weightcast.stat(name).channel.readers
        assert [(reader.version, reader.pins) for reader in readers] == [(0, 0)] * 2
    with weightcast.Publisher(name, number(1)) as publisher:
        publisher.publish()
        for _ in range(2):  # the second updater finds the version loaded
            with Updater(llm, name) as updater:
                updater.update()
                publisher.wait_for_readers(2, timeout=0)
    assert llm.loads == 1


def test_held_and_the_label_tell_runs_apart(name):
    llm, seen = LLM(), []
    for step in (10, 20):
        with weightcast.Publisher(name, number(step)) as publisher, Updater(llm, name) as updater:
            assert updater.held.number == 0
            version = publisher.publish(step=step, meta={"lr": step})
            assert updater.status()[:3] == (1, version.run, "running")
            assert updater.held.run != version.run
            assert updater.update() == 1
            assert (*updater.held, updater.held.run) == (1, step, {"lr": step}, version.run)
            seen.append(llm.label)
    assert seen == ["1", f"1@{version.run}"]
    with Updater(llm, name) as updater, pytest.raises(weightcast.NotFoundError, match=name):
        updater.status()


def test_update_logs_a_lost_learner_once(name, caplog):
    with Updater(LLM(), name) as updater:
        with pytest.raises(KeyError), weightcast.Publisher(name, number(1)) as publisher:
            assert publisher.publish() == updater.update()
            raise KeyError
        assert (updater.update(), updater.update(), updater.status().learner) == (1, 1, "lost")
    assert caplog.messages == [f"the learner of channel {name!r} is lost"]


def test_a_failed_reload_leaves_the_label_and_the_pause(name, server):
    llm = server.start().llm
    with weightcast.Publisher(name, number(1)) as publisher, Updater(server.url, name) as updater:
        assert publisher.publish() == updater.update()
        read, llm.read = llm.read, lambda _: 1 / 0
        with pytest.raises(weightcast.Error, match="must not run: ZeroDivisionError"):
            updater.update(at_least=publisher.publish(number(2)))
        assert (llm.label, server.is_paused, updater.held.number) == ("1", True, 0)
        llm.read = read
        assert (updater.update(), llm.label, server.is_paused) == (2, "2", False)


def test_an_exception_of_another_library_comes_as_a_reply(name):
    llm = LLM()
    llm.ranks[0].model.prepare = lambda *_: 1 / 0
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name) as updater:
        with pytest.raises(weightcast.Error, match="ZeroDivisionError"):
            updater.update(at_least=publisher.publish())
        del llm.ranks[0].model.prepare
        assert updater.update() == 1


@pytest.mark.parametrize("arriving", [2, 3], ids=["catches up", "skips it"])
def test_a_replica_that_lags_is_waited_for_before_the_pause(name, monkeypatch, arriving):
    def deliver(index, request):
        assert request != "begin" or behind.version == arriving
        if (index, request) == (1, "choose") and next(requests) == 2:
            for publisher in (ahead, behind):
                while publisher.version < arriving:
                    publisher.publish(number(publisher.version + 1))

    with two_mirrors(name, monkeypatch) as (ahead, behind, other):
        ahead.publish(), ahead.publish(number(2)), behind.publish()
        llm, requests = LLM(hosts=[None, other], replicas=True), itertools.count()
        llm.before_request = deliver
        with Updater(llm, name, poll=0) as updater:
            with pytest.raises(weightcast.TimeoutError, match="version 2 did not reach every rank"):
                updater.update(timeout=0)
            assert (next(updater.follow()), llm.loads) == (arriving, 1)
    assert llm.values == [arriving] * 2


def test_replicas_that_started_on_different_versions_are_brought_to_one(name):
    """The replicas of a dense model know nothing of each other, so each has its own first load."""
    llm = LLM(replicas=True)
    with weightcast.Publisher(name, number(0)) as publisher:
        for rank in reversed(llm.ranks):
            version = publisher.publish(number(publisher.version + 1))
            rank.look(None, _protocol.Source(name))
            rank.choose([version, version.run]), rank.load(), rank.end()
        with Updater(llm, name) as updater:
            updater.status()
            assert (llm.values, updater.held.number, llm.label) == ([2, 1], 0, "default")
            assert (updater.update(), llm.values, llm.label) == (2, [2, 2], "2")


@pytest.mark.parametrize("first", ["base", "adapter"])
def test_an_adapter_on_base_weights_from_a_channel_is_logged_once(name, caplog, first):
    llm, adapters = LLM(), {"base": None, "adapter": "math"}
    with contextlib.ExitStack() as stack:
        publishers = [
            (stack.enter_context(weightcast.Publisher(f"{name}-{kind}", number(1))), adapters[kind])
            for kind in sorted(adapters, key=lambda kind: kind != first)
        ]
        for turn, (publisher, adapter) in enumerate(publishers * 2):
            with Updater(llm, publisher.name, adapter=adapter) as updater:
                updater.update(at_least=publisher.publish())
            assert len(caplog.messages) == min(turn, 1)
    assert "'math'" in caplog.text and f"channel '{name}-base'" in caplog.text


@pytest.mark.parametrize("is_found", [True, False])
def test_a_replicas_preempted_request_is_aborted_before_the_load(name, server, is_found):
    """If the server never finds that request, every request is aborted."""
    server.start().llm = LLM(replicas=True)
    requests = server.llm.ranks[1].preempted_requests
    requests.add("1_cmpl-7-0badf00d")
    server.on_abort = requests.clear if is_found else lambda: None
    with weightcast.Publisher(name, number(1)) as publisher, Updater(server.url, name) as updater:
        assert publisher.publish() == updater.update()
    assert "cmpl-7" in server.aborted[0] and (len(server.aborted) == 1) == is_found
    assert any("mode=abort" in path for path in server.paths) != is_found


def test_a_long_pause_outlasts_the_timeout_and_ends_with_the_newest(name, server, monkeypatch):
    def exchange(self, verb, route, *rest, exchange=_engines.Server._exchange):
        answer = exchange(self, verb, route, *rest)
        if route.startswith("/pause") and publisher.version == 1:
            publisher.publish(number(2))
            raise weightcast.PeerLostError("no answer yet") from TimeoutError()
        return answer

    monkeypatch.setattr(_session, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(_engines.Server, "_exchange", exchange)
    server.start()
    with weightcast.Publisher(name, number(1)) as publisher, Updater(server.url, name) as updater:
        assert updater.update(at_least=publisher.publish(), timeout=0) == 2
    assert (server.llm.loads, server.is_paused) == (1, False)


def test_a_newer_version_that_one_replica_lacks_does_not_undo_the_pause(name, monkeypatch):
    """Otherwise a mirror that always lags would keep every update from its end."""
    monkeypatch.setattr(_session, "_FRESH_SECONDS", 0)
    with two_mirrors(name, monkeypatch) as (ahead, behind, other):
        ahead.publish(), behind.publish()
        llm = LLM(hosts=[None, other], replicas=True)
        llm.before_request = lambda _, request: request == "preempted" and ahead.publish(number(2))
        with Updater(llm, name, rename=lambda name: name) as updater:
            assert (updater.update(timeout=0), llm.values) == (1, [1, 1])


def relay_on(host, meeting, name):
    host.enter()
    host.join(meeting)
    with weightcast.Relay(name, timeout=PATIENCE) as relay:
        relay.run()
    yield


def learner_on(host, name):
    host.enter()
    with weightcast.Publisher(name, number(0)) as publisher:
        for value in itertools.count(1):
            yield publisher.publish(number(value))


@pytest.mark.heavy
def test_an_engine_behind_a_relay_gets_each_version_and_notices_its_death(name, tmp_path, caplog):
    with contextlib.ExitStack() as stack:
        near, far = stack.enter_context(hosts.cluster(2))
        learner = stack.enter_context(Child(learner_on, near, name))
        version, meeting = learner.step(), tmp_path / "meeting"
        relays = [stack.enter_context(Child(relay_on, h, meeting, name)) for h in (near, far)]
        for relay in relays:
            relay.begin()
        llm = LLM(hosts=[far.folder] * 2)
        updater = stack.enter_context(Updater(llm, name, poll=0.001))
        for _ in range(10):
            assert updater.update(at_least=version) == version and llm.values == [version] * 2
            version = learner.step()
        updater.update(at_least=version)
        relays[1].process.kill()
        until(lambda: updater.status().learner == "unreachable")
        with pytest.raises(weightcast.TimeoutError, match="unreachable"):
            updater.update(at_least=learner.step(), timeout=0)
        assert updater.update() == version
    assert caplog.messages == [f"the learner of channel {name!r} is unreachable"]


def test_host_slots_are_pinned_for_the_gpu_before_the_pause(name, simulated, gpu_for_slots):
    llm, pinned = LLM(hosts=[None], device=gpu_for_slots), {}
    llm.before_request = lambda _, step: pinned.setdefault(step, simulated.counter("registrations"))
    with weightcast.Publisher(name, number(1)) as publisher, Updater(llm, name) as updater:
        assert publisher.publish() == updater.update()
    assert pinned["look"] < pinned["begin"] == pinned["end"]


def test_min_interval_spaces_the_updates(name, monkeypatch):
    llm, clock = LLM(), SimpleNamespace(monotonic=lambda: now[0])
    now = [0.0]
    monkeypatch.setattr(_session, "time", clock)
    updater = Updater(llm, name, min_interval=10, poll=0)
    with weightcast.Publisher(name, number(1)) as publisher, updater:
        assert publisher.publish() == updater.update()
        newer, now[0] = publisher.publish(number(2)), 9
        assert (updater.update(), next(updater.follow()), llm.loads) == (1, 1, 1)
        llm.before_request = lambda *_: now.append(now.pop() + 0.1)
        assert updater.update(at_least=newer, timeout=0) == 2
        loaded_at = now[0]
        publisher.publish(number(3)), publisher.close()
        assert updater.run() == 3 and now[0] >= loaded_at + 10


def test_prefix_and_rename_lead_to_the_models_names(name):
    llm = LLM()
    model, tensors = llm.ranks[0].model, {"critic.w": 1, "actor.w": 2, "actor.x": 3, "actor.y": 4}
    with weightcast.Publisher(name, {k: torch.tensor([v]) for k, v in tensors.items()}) as learner:
        learner.publish()
        for options, value, names in (
            ({"prefix": "critic."}, 1, (["w"], [])),
            ({"prefix": "actor."}, 2, (["w", "x", "y"], [])),
            ({"prefix": "actor.", "rename": {"w": "x"}.get}, 3, (["w"], ["tower"])),
            ({"prefix": "actor.", "rename": lambda n: n}, 2, (["w", "x", "y"], [])),
        ):
            with Updater(llm, name, **options) as updater:
                assert (updater.update(), llm.values, model.names_seen) == (1, [value] * 2, names)
        for options, error, text in (
            ({"prefix": "actro."}, weightcast.MismatchError, "'actro.'"),
            ({"rename": lambda _: 7}, weightcast.InvalidTypeError, "7"),
            ({"rename": lambda _: "actor.w"}, weightcast.InvalidError, "both 'w' and 'tower'"),
        ):
            with Updater(llm, name, **options) as updater, pytest.raises(error, match=text):
                updater.update()
            assert not any(reader.pins for reader in weightcast.stat(name).channel.readers)


def service(*arguments):
    command = [sys.executable, "-m", "weightcast.compat.vllm", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_the_service_waits_for_the_server_and_logs_each_update_once(name, server):
    with weightcast.Publisher(name, number(1)) as publisher:
        process = service(server.url, name, "--poll=0.01")
        assert "waiting" in process.stderr.readline()
        server.start()
        for step in (10, 20):
            publisher.publish(number(step), step=step)
            publisher.wait_for_readers(2, PATIENCE)
    lines = process.communicate(timeout=PATIENCE)[1].splitlines()
    assert (process.returncode, len(lines), server.llm.values) == (0, 3, [20, 20])
    assert "version 1 (step 10)" in lines[0] and "version 2 (step 20)" in lines[1]


def test_the_service_ends_with_its_cause_or_with_the_engine_running(name, server):
    process = service(server.url, name, "--timeout=0")
    (line,) = process.communicate(timeout=PATIENCE)[1].splitlines()
    assert process.returncode == 1 and f"{server.url} does not answer" in line
    with weightcast.Publisher(name, number(1)) as publisher:
        publisher.publish()
        process = service(server.url, name, "--poll=0.01")
        stop = lambda *request: request == (0, "load") and process.send_signal(signal.SIGTERM)  # noqa: E731
        server.llm.before_request = stop
        server.start()
        process.communicate(timeout=PATIENCE)
        assert (process.returncode, server.llm.label, server.is_paused) == (0, "1", False)
        assert not weightcast.stat(name).channel.readers


def test_only_the_updaters_successful_requests_are_kept_from_the_servers_log(caplog, monkeypatch):
    logger = logging.getLogger("uvicorn.access")
    monkeypatch.setattr(logger, "filters", [])
    _plugin._quieten_server()
    for path, status in (_protocol.ROUTE, 200), (_protocol.ROUTE, 500), ("/collective_rpc", 200):
        logger.warning('%s - "%s %s HTTP/%s" %d', "127.0.0.1:1", "POST", path, "1.1", status)
    assert [record.args[2::2] for record in caplog.records] == [
        (_protocol.ROUTE, 500),
        ("/collective_rpc", 200),
    ]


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
    `self`, apart from the three of vLLM's that an adapter needs."""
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
    needed = {"_adapter_manager", "_load_adapter", "_validate_moe_lora_format"}
    assert {name.rpartition(".")[2] for name in private} == needed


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
