"""The stores against real servers: SeaweedFS, nginx and Python's own."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import servers
from offline import run
from stores import Driver, built, or_skip

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
OLD_LIBCURL = servers.TOOLS / "old-libcurl/lib"
ODD = "run 7/100%+é"


@pytest.fixture(scope="module", autouse=True)
def network():
    with or_skip(servers.network()):
        yield


@pytest.fixture(scope="module")
def s3(network):
    with or_skip(servers.s3()) as server:
        yield server


@pytest.fixture
def old_libcurl():
    """The variables with which a program gets the release that Ubuntu 22.04 has."""
    if not OLD_LIBCURL.is_dir():
        pytest.skip("there is no old libcurl; .ci/install.sh installs it")
    return {"LD_LIBRARY_PATH": OLD_LIBCURL}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/head").write_bytes(b"first")
    return tmp_path


def conforms(environment):
    cases = re.findall(r"^TEST\((\w+)\)", (ROOT / "tests/store/conformance.c").read_text(), re.M)
    command = [built("tests/store/test_store"), *cases]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert f"{len(cases)} passed, 0 failed" in done.stdout, done.stdout


def test_s3_conforms(s3):
    # SeaweedFS keeps each loser of a race waiting for a second.
    conforms(s3.environment(STORE_WRITTEN=s3.remote(f"{ODD}?"), STORE_RACES=4))


def test_s3_conforms_through_an_old_libcurl(s3, old_libcurl):
    conforms(s3.environment(STORE_WRITTEN=s3.remote(f"old {ODD}?"), STORE_RACES=1, **old_libcurl))
    with Driver(s3.remote("p"), s3.environment(AWS_SESSION_TOKEN="t", **old_libcurl)) as store:
        assert store.opened.status == "unavailable"
        assert "needs libcurl 7.86 or later, and this is 7.81.0" in store.opened.message


def conforms_in_front_of(folder, server):
    (folder / "run 7").mkdir()
    read = f"{server.url}/run%207/100%+é"  # an escape stays one, and the rest is text
    conforms(server.environment(STORE_WRITTEN=folder / ODD, STORE_READ=read, STORE_RACES=10))


def test_pythons_server_conforms(tmp_path):
    with servers.http_server(tmp_path) as server:
        conforms_in_front_of(tmp_path, server)


def test_nginx_conforms(tmp_path):
    with or_skip(servers.nginx(root=tmp_path)) as server:
        conforms_in_front_of(tmp_path, server)


def test_a_cache_that_keeps_everything_conforms(tmp_path):
    with servers.http_server(tmp_path) as origin:
        location = f"proxy_pass {origin.url}; proxy_cache weights; proxy_cache_valid any 1h;"
        with or_skip(servers.nginx(location=location)) as cache:
            conforms_in_front_of(tmp_path, cache)
            assert "HIT" in {verdict for _, verdict, _ in cache.requests()}


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "hunter2"}, "SignatureDoesNotMatch; check AWS_SECRET_ACCESS"),
        ({"AWS_ACCESS_KEY_ID": "hunter2"}, "InvalidAccessKeyId; check AWS_ACCESS_KEY_ID"),
        (dict.fromkeys(servers.KEY), "AccessDenied; AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_a_refused_key_fails_at_once_and_is_not_shown(s3, changes, saying):
    with Driver(s3.remote("keys"), s3.environment(**changes), timeout=30) as store:
        for line in "poll head", "replace head", "put part", "remove part", "list":
            answer = store(line, "invalid", saying)
            assert answer.seconds < 5 and not re.search("hunter2|writers", answer.message)


def test_a_key_that_may_only_read_reads(s3):
    with (
        Driver(s3.remote("reading"), s3.environment()) as writer,
        Driver(s3.remote("reading"), s3.environment(**servers.READING_KEY)) as reader,
    ):
        writer("put part")
        reader("put other", "invalid", "AccessDenied")
        assert reader("list").keys == ["part"]
        reader("get part")


def test_a_missing_bucket_is_not_taken_for_a_missing_log(s3):
    with Driver("s3://absent/run", s3.environment()) as store:
        for line in "poll head", "list":
            store(line, "invalid", "NoSuchBucket; make the bucket first")
        store("replace head", "invalid")


def test_only_a_trusted_certificate_for_the_right_name_is_accepted(folder, tmp_path_factory):
    with or_skip(servers.nginx(root=folder)) as server, servers.nginx(root=folder) as other:
        ours, theirs = (it.variables["SSL_CERT_FILE"] for it in (server, other))
        hashed = tmp_path_factory.mktemp("authorities")
        shutil.copy(ours, hashed)
        run(["openssl", "rehash", hashed])
        by_name = server.url.replace("127.0.0.1", "localhost")
        for url, status, variables in [
            (server.url, "invalid", {"SSL_CERT_FILE": None}),
            (server.url, "invalid", {"SSL_CERT_FILE": theirs}),
            (server.url, "invalid", {"SSL_CERT_FILE": folder / "absent"}),
            (server.url, "invalid", {"SSL_CERT_FILE": None, "AWS_CA_BUNDLE": ours}),
            (by_name, "invalid", {}),
            (server.url, "ok", {}),
            (server.url, "ok", {"SSL_CERT_FILE": theirs, "CURL_CA_BUNDLE": ours}),
            (server.url, "ok", {"SSL_CERT_FILE": None, "SSL_CERT_DIR": hashed}),
        ]:
            with Driver(url, server.environment(**variables)) as store:
                store("get head", status, "" if status == "ok" else "cannot verify")

        variables = {"AWS_ENDPOINT_URL": server.url, "CURL_CA_BUNDLE": theirs}
        with Driver("s3://log", server.environment(**variables)) as store:
            store("get head", "invalid", "cannot verify")
        with Driver("s3://log", server.environment(**variables, AWS_CA_BUNDLE=ours)) as store:
            store("get head", "not found")


def test_https_is_never_redirected_to_http(folder):
    with (
        servers.http_server(folder) as plain,
        or_skip(servers.nginx(location=f"return 302 {plain.url}$request_uri;")) as server,
        Driver(server.url, server.environment()) as store,
    ):
        store("get head", "invalid", "not HTTPS")
        assert "GET" not in plain.log.read_text()
