"""Whole jobs through real servers, also while requests fail, and on a host without libcurl."""

import collections
import contextlib
import itertools
import os
import re
import subprocess
import tempfile

import pytest
import torch

import faulty
import manual
import servers
import weightcast
from stores import built, or_skip
from support import PATIENCE, assert_same

heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def network():
    with or_skip(servers.network()):
        yield


def new_host():
    """The folder for the shared memory of another host."""
    return tempfile.TemporaryDirectory(prefix="weightcast-test-", dir="/dev/shm")


def command(*words, env):
    words = [built("weightcast"), *words]
    return subprocess.run(
        words, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


@contextlib.contextmanager
def c_actor(name, server):
    """Yields the lines of docs/examples/actor.c, on a host where only the command runs besides."""
    with new_host() as host, contextlib.ExitStack() as stack:
        processes = []
        for words in (
            [built("weightcast"), "fetch", name, server.url],
            ["stdbuf", "-oL", built("tests/examples/example_actor"), name],
        ):
            process = subprocess.Popen(
                ["timeout", str(PATIENCE), *words],
                env=server.environment(WEIGHTCAST_DIR=host),
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield processes[-1].stdout
        assert [process.wait() for process in processes] == [0, 0]
        assert os.listdir(host) == []


def teach(name, folder, actors):
    """Each actor answers with every version, and ends when the learner has finished."""
    policy = {"weight": torch.zeros(1, 4), "bias": torch.zeros(1)}
    with weightcast.Publisher(name, policy, remote=folder) as publisher:
        for number in range(1, 11):
            policy["weight"][0, number % 4] += number
            publisher.publish()
            answer = float(policy["weight"] @ torch.tensor([1.0, 2, 3, 4]))
            for lines in actors:
                assert lines.readline() == f"version {number}: {answer:.4f}\n"
    assert [lines.read() for lines in actors] == [""] * len(actors)


@heavy
def test_a_c_actor_follows_through_pythons_server(network, name, tmp_path):
    with servers.http_server(tmp_path) as server, c_actor(name, server) as lines:
        teach(name, tmp_path, [lines])


@heavy
def test_c_actors_follow_through_a_cache_that_fetches_each_part_once(network, name, tmp_path):
    with (
        servers.http_server(tmp_path) as origin,
        or_skip(servers.nginx(origin=origin.url)) as cache,
    ):
        with c_actor(name, cache) as first, c_actor(name, cache) as second:
            teach(name, tmp_path, [first, second])
        parts = [(verdict, uri) for _, verdict, uri in cache.requests() if "/head" not in uri]
        fetched = re.findall(r'"GET (\S+) HTTP', origin.log.read_text())
    assert len({uri for verdict, uri in parts if verdict == "HIT"}) >= 9
    assert {fetched.count(uri) for _, uri in parts} == {1}


@heavy
def test_a_wrong_certificate_or_host_name_is_refused(network, name, tmp_path):
    teach(name, tmp_path, [])
    with or_skip(servers.nginx(root=tmp_path)) as server, servers.nginx(root=tmp_path) as other:
        for url, trusted in (
            (server.url, other),
            (server.url.replace("127.0.0.1", "localhost"), server),
        ):
            with new_host() as host:
                done = command("fetch", name, url, env=trusted.environment(WEIGHTCAST_DIR=host))
            assert done.returncode == 1 and "cannot verify the server's certificate" in done.stderr
        assert server.requests() == []
        assert command("log", name, server.url, env=server.environment()).returncode == 0


def test_without_libcurl_a_folder_works_and_the_error_names_the_package(name, tmp_path):
    teach(name, tmp_path, [])
    for file in "libcurl.so.4", "libcurl-gnutls.so.4":  # the loader looks no further than these
        (tmp_path / file).touch()
    env = servers.clean_environment() | {"LD_LIBRARY_PATH": str(tmp_path)}
    env["AWS_ENDPOINT_URL"] = "http://127.0.0.1:0"
    assert command("log", name, tmp_path, "--verify", env=env).returncode == 0
    for remote in "http://127.0.0.1:0", "s3://bucket":
        done = command("log", name, remote, env=env)
        assert done.returncode == 1 and "install the package libcurl4 on Debian" in done.stderr
        assert not re.search(r"\bpip\b|nvidia", done.stderr)


@pytest.fixture(scope="module")
def s3(network):
    with or_skip(servers.s3()) as server:
        yield server


@pytest.fixture
def proxy(s3, monkeypatch):
    """This process's remotes go through it."""
    with faulty.Server(s3.url) as server:
        for variable in os.environ.keys() - servers.clean_environment().keys():
            monkeypatch.delenv(variable)
        for variable, value in (s3.variables | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(variable, value)
        yield server


@pytest.fixture(scope="module")
def versions():
    """Three, of which the first takes two parts and the others are patches."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (11 << 18,), dtype=torch.int32, generator=generator)
    all_bits = [bits, bits.clone(), bits.clone()]
    all_bits[1][::100] += 1
    all_bits[2][::50] += 2
    return [{"bits": each} for each in all_bits]


def push(name, remote, versions):
    with weightcast.Publisher(name, versions[0], remote=remote) as publisher:
        for weights in versions:
            publisher.publish(weights, keep=True)


def check_fetch(name, remote, versions):
    """Nothing of the learner is left on this host, so this fetches each of them."""
    got = {"bits": torch.zeros_like(versions[0]["bits"])}
    with weightcast.Subscriber(name, got, remote=remote) as subscriber:
        subscriber.pull(at_least=len(versions), timeout=PATIENCE)
        for number, weights in enumerate(versions, 1):
            subscriber.pull(version=number)
            assert_same(got, weights)


def each_request(proxy, fault):
    """Yields once for each request of the loop's body, having arranged for that one to fail."""
    for nth in itertools.count():
        proxy.answers += [*[faulty.forward] * nth, fault]
        yield nth
        if proxy.answers:
            assert nth >= 5
            return


FAULTS = {
    "busy": faulty.s3_error(503, "SlowDown"),
    "hung-up": faulty.hang_up,
    "reply-lost": faulty.lose_reply,
    "reply-cut": faulty.cut_reply,
}


@heavy
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_push_through_s3_survives_a_fault_in_each_request(s3, proxy, name, versions, fault):
    for nth in each_request(proxy, FAULTS[fault]):
        remote = s3.remote(f"push-{nth}")
        push(name, remote, versions)
        with proxy.paused():
            check_fetch(name, remote, versions)


@heavy
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fetch_through_s3_survives_a_fault_in_each_request(s3, proxy, name, versions, fault):
    push(name, s3.remote("fetch"), versions)
    for _ in each_request(proxy, FAULTS[fault]):
        check_fetch(name, s3.remote("fetch"), versions)


@heavy
def test_a_host_that_joins_builds_each_kept_version_on_the_one_before(name, network, tmp_path):
    weights, versions = {"w": torch.ones(100_000, dtype=torch.bfloat16)}, {}
    with weightcast.Publisher(name, weights, remote=tmp_path) as publisher:
        for i in range(6):
            weights["w"][i] = 2
            versions[publisher.publish(keep=True)] = weights["w"].clone()
    with (
        or_skip(servers.http_server(tmp_path)) as server,
        weightcast.Subscriber(name, weights, remote=server.url) as subscriber,
    ):
        for number, expected in versions.items():
            subscriber.pull(version=number)
            assert torch.equal(weights["w"], expected)
        parts = collections.Counter(re.findall(r"GET (\S+\.0) ", server.log.read_text()))
    assert sorted(parts.values()) == [1, 2, 2, 2, 2, 2]  # for the newest, and for the kept ones


@heavy
def test_a_server_that_ignores_conditions_is_refused(name, network):
    def answer(request):
        faulty.reply(404 if request.command == "GET" else 200, ETag='"1"')(request)

    with faulty.Server() as server:
        server.usual = answer
        environment = servers.clean_environment() | {"AWS_ENDPOINT_URL": server.url}
        result = command("push", name, "s3://bucket/run", env=environment)
    assert result.returncode == 1 and "ignores If-Match" in result.stderr


LEAVES_A_FETCHER_OPEN = """
#include <stdlib.h>
#include <unistd.h>
#include <weightcast/remote.h>

static void linger(void) { usleep(300000); }

int main(int count, char **words) {
    wcast_fetcher *fetcher;
    atexit(linger);
    return wcast_fetcher_open("policy", words[1], NULL, &fetcher) ||
           wcast_fetcher_wait(fetcher, WCAST_SECOND / 5, NULL) != WCAST_ERR_TIMEOUT;
}
"""


@heavy
def test_a_process_may_exit_while_its_thread_polls_over_https(network, tmp_path):
    """OpenSSL's exit handler frees what that thread uses, and the program's own gives it time."""
    library, program = built("libweightcast.so"), tmp_path / "program"
    compiler = [os.environ.get("CC", "cc"), f"-I{manual.ROOT / 'include'}", "-xc", "-", "-xnone"]
    compiler += [library, f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(compiler, input=LEAVES_A_FETCHER_OPEN, text=True, check=True)
    with or_skip(servers.nginx(tmp_path)) as server, new_host() as host:
        environment = server.environment(WEIGHTCAST_DIR=host)
        for _ in range(5):
            subprocess.run([program, server.url], env=environment, timeout=PATIENCE, check=True)
