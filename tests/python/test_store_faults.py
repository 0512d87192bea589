"""What the HTTP and S3 stores send, and what they make of a server that misbehaves."""

import base64
import os
import socket
import time

import pytest

import faulty
import servers
from faulty import endless, hang, hang_up, reply, s3_error
from stores import Driver, or_skip

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module", autouse=True)
def network():
    with or_skip(servers.network()):
        yield


@pytest.fixture
def server():
    with faulty.Server() as it:
        yield it


def open_http(url, **options):
    return Driver(url, servers.clean_environment(), **options)


def open_s3(url, variables=servers.KEY, **options):
    variables = servers.clean_environment() | variables | {"AWS_ENDPOINT_URL": url}
    return Driver("s3://bucket/run", variables, **options)


@pytest.fixture(params=[open_http, open_s3])
def open_store(request):
    return request.param


@pytest.fixture
def store(server, open_store):
    with open_store(server.url) as it:
        yield it


@pytest.fixture
def s3(server):
    with open_s3(server.url) as it:
        yield it


def short_body(request):
    request.reply(200, b"half", {"Content-Length": 8, "ETag": '"half"'})
    request.close_connection = True


def stalled_body(request):
    request.reply(200, b"half", {"Content-Length": 8})
    request.hang()


def endless_headers(pause):
    def answer(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n")
        while not request.server.has_ended.wait(pause):
            request.wfile.write(b"More: " + b"x" * 100 + b"\r\n")

    return answer


def test_one_connection_serves_every_request(server, store):
    server.answers += [server.usual, reply(404), reply(503, b"busy")]
    assert store("get a").heard
    store("get b", "not found")
    store("poll c")
    assert len(server.seen) == 4 and len({seen.connection for seen in server.seen}) == 1


def test_a_program_that_the_process_starts_would_not_inherit_the_connection(store):
    store("get a")
    folder = f"/proc/{store.process.pid}"
    with open(f"{folder}/net/tcp") as table:
        connections = {f"socket:[{line.split()[9]}]" for line in table}
    (fd,) = (
        it for it in os.listdir(f"{folder}/fd") if os.readlink(f"{folder}/fd/{it}") in connections
    )
    with open(f"{folder}/fdinfo/{fd}") as about:
        assert int(about.read().split()[3], 8) & os.O_CLOEXEC


@pytest.mark.parametrize(
    "fault",
    [*map(reply, (408, 429, 500, 502, 503, 504)), hang_up, short_body, endless(500)],
    ids=["408", "429", "500", "502", "503", "504", "hang-up", "short", "endless-error"],
)
def test_a_passing_fault_is_retried(server, store, fault):
    server.answers += [fault, fault]
    store("poll head")
    assert len(server.seen) == 3 and store.file.read_bytes() == b"usual"


@pytest.mark.parametrize("code", [204, 206, 304, 400, 401, 403, 501])
def test_any_other_answer_fails_at_once(server, store, code):
    server.answers += [reply(code)]
    store("poll head", "invalid", f"HTTP {code}")
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("fault", "saying"),
    [
        (reply(503), "HTTP 503"),
        (hang, "did not answer"),
        (stalled_body, "stalled"),
        (endless(500, b"x", pause=0.01), "stalled"),
        (endless_headers(0.01), "stalled"),
        (endless_headers(0), "headers do not end"),
    ],
    ids=["503", "silence", "stall", "dripping-error", "dripping-headers", "endless-headers"],
)
def test_a_lasting_fault_ends_with_the_timeout(server, open_store, fault, saying):
    server.usual = fault
    with open_store(server.url, timeout=0.5) as store:
        assert 0.1 < store("get part", "timeout", saying).seconds < 2


def test_a_stalled_attempt_is_given_up_for_a_new_connection(server):
    server.answers += [stalled_body]
    with open_http(server.url, timeout=60) as store:
        assert 4 <= store("get part").seconds < 8
        assert store.file.read_bytes() == b"usual"


def test_a_slow_transfer_may_outlast_the_timeout(server):
    def drip(request):
        request.begin(200, {"Content-Length": 15})
        for _ in range(15):
            time.sleep(0.1)
            request.wfile.write(b"x")

    def sip(request):
        request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        for _ in range(24):
            time.sleep(0.1)
            request.rfile.read(1 << 18)
        request.reply(200, b"", {})

    server.answers += [drip, sip]
    with open_s3(server.url, timeout=0.8) as store:
        assert store("get part").seconds > 1.4
        store.file.write_bytes(bytes(24 << 18))
        assert store("put part").seconds > 2
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "too_much",
    [endless(200), endless(200, b"x", pause=0.01, **{"Content-Length": 1 << 60})],
    ids=["unannounced", "announced"],
)
def test_an_object_past_its_limit_is_refused(server, store, too_much):
    server.answers += [too_much]
    store("get part", "refused", "longer than")
    store("get part")


def stops_in_time(store, line):
    store("stop 300")
    assert 0.3 <= store(line, "interrupted").seconds < 0.6


@pytest.mark.parametrize("fault", [hang, stalled_body, reply(503)], ids=["silence", "stall", "503"])
def test_a_request_can_be_stopped(server, store, fault):
    server.usual = fault
    stops_in_time(store, "get part")


def test_an_upload_can_be_stopped(server, s3):
    server.usual = hang
    s3.file.write_bytes(bytes(32 << 20))
    stops_in_time(s3, "put part")


def test_connecting_can_be_stopped():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with (
            socket.create_connection(address),
            open_http(f"http://127.0.0.1:{address[1]}") as store,
        ):
            stops_in_time(store, "get part")


def test_looking_up_a_name_can_be_stopped(tmp_path):
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    before = ["unshare", "--mount", "sh", "-c", script, tmp_path / "resolv.conf"]
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 53))
        with open_http("http://web.example", before=before) as store:
            stops_in_time(store, "get part")
        assert b"example" in silent.recv(512, socket.MSG_DONTWAIT)


def test_the_secrets_of_an_address_are_sent_but_never_shown(server):
    url = server.url.replace("//", "//me:hunter2%2F@") + "/run/?token=hunter2/"
    with open_http(url, name="a b?") as store:
        assert store.opened.message == f"{server.url}/run/a b?"
        for fault, status in (reply(403, b"hunter2"), "invalid"), (reply(404), "not found"):
            server.answers += [fault]
            assert "hunter2" not in store("get hosts/1f", status).message
        store("poll head")
    assert server.seen[0].path == "/run/a%20b%3F/hosts/1f?token=hunter2/"
    assert server.seen[2].path.startswith("/run/a%20b%3F/head?token=hunter2/&fresh=")
    assert base64.b64decode(server.seen[0].headers["Authorization"].split()[1]) == b"me:hunter2/"


def test_the_password_of_a_proxy_is_never_shown(server):
    variables = servers.clean_environment() | {"http_proxy": "odd://me:hunter2@127.0.0.1:1"}
    with Driver(server.url, variables, timeout=0.1) as store:
        assert "hunter2" not in store("get part", "timeout").message


def test_http_is_polled_without_conditions_under_urls_that_never_repeat(server):
    for _ in range(2):
        with open_http(server.url) as store:
            store("poll head")
            store("poll head")
    assert len({seen.path for seen in server.seen}) == 4
    assert not [name for seen in server.seen for name in seen.headers if name.startswith("If-")]


def test_a_redirect_is_followed_without_the_password(server):
    with faulty.Server() as other, open_http(server.url.replace("//", "//me:hunter2@")) as store:
        elsewhere = other.url.replace("127.0.0.1", "localhost")
        server.answers += [reply(302, b"moved", Location=f"{elsewhere}/part")]
        store("get part")
        assert store.file.read_bytes() == b"usual"
        assert "Authorization" in server.seen[0].headers
        assert "Authorization" not in other.seen[0].headers


def test_a_redirect_leads_to_no_file_and_in_no_circle(server, tmp_path):
    (tmp_path / "private").write_text("private")
    with open_http(server.url) as store:
        for target in f"file://{tmp_path}/private", "/again":
            server.usual = reply(302, Location=target)
            store("get part", "invalid")


def test_s3_follows_no_redirect_and_names_the_right_region(server, s3):
    server.answers += [
        s3_error(301, "PermanentRedirect", Location="/there", x_amz_bucket_region="eu-west-2")
    ]
    s3("get part", "invalid", "HTTP 301 PermanentRedirect; set AWS_REGION to eu-west-2")


@pytest.mark.parametrize(
    ("code", "name", "status"),
    [
        (400, "RequestTimeout", "ok"),
        (503, "SlowDown", "ok"),
        (409, "ConditionalRequestConflict", "ok"),
        (412, "PreconditionFailed", "exists"),
        (404, "NoSuchKey", "exists"),
        (404, "NoSuchBucket", "invalid"),
        (400, "AuthorizationHeaderMalformed", "invalid"),
        (400, "ExpiredToken", "invalid"),
        (403, "RequestTimeTooSkewed", "invalid"),
        (501, "NotImplemented", "invalid"),
    ],
)
def test_each_error_of_a_conditional_write_has_its_status(server, s3, code, name, status):
    s3("replace head")
    server.answers += [s3_error(code, name)]
    assert "writers" not in s3("replace head", status, name if status == "invalid" else "").message
    assert server.seen[0].headers["If-None-Match"] == "*"
    conditions = [seen.headers["If-Match"] for seen in server.seen[1:]]
    assert conditions == ['"1"'] * (2 if status == "ok" else 1)


def test_s3_is_polled_by_etag_and_a_failure_forgets_it(server, s3):
    s3("poll head")
    server.answers += [reply(304), short_body]
    for _ in range(2):
        s3("poll head")
        assert s3.file.read_bytes() == b"usual"
    assert [seen.headers["If-None-Match"] for seen in server.seen] == [None, '"1"', '"1"', None]


@pytest.mark.parametrize("headers", [{}, {"ETag": "x" * 200}, {"ETag": "a\x1bb"}])
def test_an_etag_that_cannot_be_sent_back_is_an_error(server, s3, headers):
    server.answers += [reply(200, **headers)]
    s3("replace head", "invalid", "no usable ETag")


def test_a_large_body_is_sent_without_waiting_for_leave(s3):
    s3.file.write_bytes(bytes(2 << 20))
    assert min(s3("put part").seconds for _ in range(3)) < 0.5


def test_a_server_that_hangs_up_during_an_upload_gets_it_again(server, s3):
    bodies = []
    server.answers += [hang_up, lambda it: (bodies.append(it.read_body()), it.reply(200, b"", {}))]
    s3.file.write_bytes(data := os.urandom(8 << 20))
    s3("put part")
    assert bodies == [data]


def test_s3_signs_for_the_region_with_the_token_and_without_a_key_not_at_all(server):
    for variables in servers.KEY | {"AWS_REGION": "eu-west-2", "AWS_SESSION_TOKEN": "t+/=\n"}, {}:
        with open_s3(server.url, variables) as store:
            store("get part")
    signed, unsigned = (seen.headers for seen in server.seen)
    assert "/eu-west-2/s3/aws4_request" in signed["Authorization"]
    assert "x-amz-content-sha256;x-amz-date;x-amz-security-token" in signed["Authorization"]
    assert signed["x-amz-security-token"] == "t+/="
    assert "Authorization" not in unsigned


def page(keys, token=None, end="</ListBucketResult>"):
    text = f"<ListBucketResult><IsTruncated>{'false' if token is None else 'true'}</IsTruncated>"
    text += f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
    text += "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    return reply(200, (text + end).encode())


def test_a_listing_goes_on_past_an_empty_page_and_keeps_to_its_folder(server, s3):
    strangers = ["run/log/", "run/log/hosts/1f", "run/log2/a", "run/log/head&#0;x", "a"]
    server.answers += [
        page([], "", end=""),
        page(["run/log/a&amp;b", *strangers], "1/=&amp;"),
        page([], "2"),
        page(["run/log/z"]),
    ]
    assert s3("list").keys == ["a&b", "z"]
    query = "continuation-token=1%2F%3D%26&delimiter=%2F&list-type=2&prefix=run%2Flog%2F"
    assert server.seen[2].path == f"/bucket?{query}"


def test_a_listing_sends_no_plus_which_some_releases_of_libcurl_sign_wrongly(server, s3):
    server.answers += [page(["run/log/a", "run/log/b+"], "1+"), page(["run/log/b+", "run/log/c"])]
    assert set(s3("list").keys) == {"a", "b+", "c"}
    query = "delimiter=%2F&list-type=2&prefix=run%2Flog%2F&start-after=run%2Flog%2Fa"
    assert server.seen[1].path == f"/bucket?{query}"


def test_no_listing_is_endless(server, s3):
    def one_more(request):
        page([], str(len(server.seen)))(request)

    for answer, saying in [
        (page([], ""), "where its next page begins"),
        (page([], "same"), "where its next page begins"),
        (endless(200), "longer than"),
        (one_more, "more than 10000 pages"),
    ]:
        server.usual = answer
        s3("list", "refused", saying)
