"""Other hosts for the tests of remotes. Each is a shared-memory folder and its processes."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np

import weightcast
from support import PATIENCE, Child, until

COMMAND = Path(weightcast.cmake_prefix_path, "bin", "weightcast")


def weights_at(step, size=4096):
    """Each step changes a few elements of the one before, so that a log stores it as a patch."""
    body = np.arange(size, dtype=np.float32)
    body[:step] += 0.5
    return {"actor.body": body, "actor.steps": np.array([step]), "critic": np.full(3, step, "f2")}


def step_in(weights):
    """Fails unless they are exactly one step's weights."""
    step = int(weights["actor.steps"][0])
    for key, expected in weights_at(step, weights["actor.body"].size).items():
        assert weights[key].tobytes() == expected.tobytes(), key
    return step


def _on_host(folder, function, *arguments):
    os.environ["WEIGHTCAST_DIR"] = folder
    yield from function(*arguments)


class Host:
    """What it has started is killed when its `with` block ends."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self.folder = self._stack.enter_context(
            tempfile.TemporaryDirectory(dir=os.environ["WEIGHTCAST_DIR"])
        )

    def child(self, function, *arguments):
        return self._stack.enter_context(Child(_on_host, self.folder, function, *arguments))

    def start(self, *words, stderr=subprocess.PIPE):
        """Starts the command."""
        process = subprocess.Popen(
            [COMMAND, *map(str, words)],
            env=os.environ | {"WEIGHTCAST_DIR": self.folder},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *words, status=0):
        return finish(self.start(*words), status)

    def json(self, *words):
        return json.loads(self.run(*words, "--json")[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def finish(process, status=0):
    """What the command printed to standard output and to standard error."""
    printed = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, printed
    return printed


def await_push(name, version):
    until(lambda: weightcast.stat(name).channel.pushed_version == version)


def learner(name, remote, options=None):
    """Publishes each step that it is sent, and yields the number. None makes it finish."""
    with weightcast.Publisher(name, weights_at(0), remote=remote, **options or {}) as publisher:
        step = yield
        while step is not None:
            version = publisher.publish(weights_at(step), step=step)
            if remote:
                await_push(name, version)
            step = yield version
    yield


def actor(name, remote, role="actor"):
    """Pulls at least each version that it is sent, and yields the number and the step."""
    weights = weights_at(0)
    with weightcast.Subscriber(name, weights, remote=remote, role=role, timeout=PATIENCE) as sub:
        version = yield
        while version is not None:
            version = yield sub.pull(at_least=version, timeout=PATIENCE), step_in(weights)
    yield


class _BucketHandler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        bucket, data = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(bucket.objects.get(self.path, b"") if self.command == "GET" else data) > 10_000:
            bucket.large_requests += 1
            bucket.may_go_on.wait(PATIENCE)
        code, body = 200, b""
        if bucket.refuses:
            code = 403
        elif self.headers["If-Match"] not in (None, f'"{hash(bucket.objects.get(self.path))}"'):
            code = 412
        elif self.command == "PUT":
            bucket.objects[self.path] = data
        elif self.command == "DELETE":
            bucket.objects.pop(self.path, None)
        elif "?" in self.path:
            body = b"<ListBucketResult></ListBucketResult>"
        elif (body := bucket.objects.get(self.path)) is None:
            code, body = 404, b""
        with contextlib.suppress(ConnectionError):
            self.send_response(code)
            self.send_header("ETag", f'"{hash(data or body)}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


class SlowBucket(http.server.ThreadingHTTPServer):
    """Just enough of S3 for one writer. It holds up keyframes while `may_go_on` is clear."""

    remote = "s3://bucket/run7"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _BucketHandler)
        self.objects, self.large_requests, self.may_go_on = {}, 0, threading.Event()
        self.refuses = False

    def handle_error(self, *_):
        """Clients hang up when they are stopped."""


@contextlib.contextmanager
def slow_bucket():
    """Points this process's variables, and so those of the commands that it starts, at one."""
    with SlowBucket() as bucket:
        variables = {k: v for k, v in os.environ.items() if not re.match("(?i)AWS_|.*_proxy$", k)}
        variables["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{bucket.server_port}"
        threading.Thread(target=bucket.serve_forever, args=[0.01], daemon=True).start()
        try:
            with mock.patch.dict(os.environ, variables, clear=True):
                yield bucket
        finally:
            bucket.may_go_on.set()
            bucket.shutdown()
