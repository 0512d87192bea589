"""Real servers for remotes: SeaweedFS for S3, nginx for HTTPS and as a cache, and Python's own.

They start only inside `network()`, so nothing listens on the machine's own network or can reach
out of it. Each dies with the thread that started it.

    with servers.network(), servers.s3() as s3:
        subprocess.run(["weightcast", "log", "policy", s3.remote("run7")], env=s3.environment())
"""

import contextlib
import ctypes
import fcntl
import http.client
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
LOOPBACK = "127.0.0.1"
PATIENCE = 120  # seconds for a server to start
TOOLS = Path(__file__).parents[1] / "build/tools"
FOLDERS = [TOOLS / "seaweedfs/bin", TOOLS / "nginx/sbin", "/usr/sbin"]  # searched after PATH

_libc = ctypes.CDLL(None, use_errno=True)
_thread = threading.local()


class UnavailableError(Exception):
    """This machine lacks a server's program, or does not permit namespaces."""


@contextlib.contextmanager
def network(holder=None):
    """Moves this thread into a new network namespace that has only loopback, or into that of the
    process `holder`, as of a host of bench/hosts.py. Threads and processes that it starts meanwhile
    are there too. Yields the `holder` by which others can join it."""
    was_inside = getattr(_thread, "is_inside", False)
    with open("/proc/thread-self/ns/net") as before:
        if holder is None:
            failed = _libc.setns(before.fileno(), CLONE_NEWNET) or _libc.unshare(CLONE_NEWNET)
        else:
            with open(f"/proc/{holder}/ns/net") as namespace:
                failed = _libc.setns(namespace.fileno(), CLONE_NEWNET)
        if failed:
            raise UnavailableError("servers need network namespaces, which are not permitted")
        try:
            _thread.is_inside = True
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield threading.get_native_id()
        finally:
            _thread.is_inside = was_inside
            if _libc.setns(before.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the namespace")


def clean_environment():
    """This process's variables, without the user's own keys, proxies and certificates."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "SSL_CERT_", "CURL_"))
        and not name.lower().endswith("_proxy")
    }


@dataclass(frozen=True)
class Server:
    url: str
    variables: dict[str, str]  # what a client needs
    log: Path

    def environment(self, **changes):
        """All the variables of a client's process. A change to None removes one."""
        merged = clean_environment() | self.variables | changes
        return {name: str(value) for name, value in merged.items() if value is not None}


class S3(Server):
    bucket = "weights"

    def remote(self, prefix):
        return f"s3://{self.bucket}/{prefix}"


class Nginx(Server):
    def requests(self):
        """The HTTP code, the cache's verdict such as "HIT", and the URI of each request so far."""
        return [tuple(line.split(" ", 2)) for line in self.log.read_text().splitlines()]


def _program(name):
    path = shutil.which(name, path=os.pathsep.join(map(str, [*os.get_exec_path(), *FOLDERS])))
    if not path:
        raise UnavailableError(f"there is no {name}; .ci/install.sh installs it")
    return path


@contextlib.contextmanager
def _workplace():
    assert getattr(_thread, "is_inside", False), "servers start only inside network()"
    with tempfile.TemporaryDirectory(prefix="weightcast-server-") as folder:
        yield Path(folder)


def _free_port(address):
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@contextlib.contextmanager
def _running(command, folder, is_ready):
    """Runs a server, whose own output goes to `folder`/output."""
    with (
        open(folder / "output", "w") as output,
        subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            cwd=folder,
            env=clean_environment() | {"HOME": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready():
                is_starting = process.poll() is None and time.monotonic() < deadline
                assert is_starting, (folder / "output").read_text()[-4000:]
                time.sleep(0.05)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def http_server(root, address=LOOPBACK):
    """`python -m http.server` in front of the folder `root`. It logs each request."""
    with _workplace() as folder:
        port = _free_port(address)
        command = [sys.executable, "-m", "http.server", "-b", address, "-d", root, str(port)]
        with _running(command, folder, lambda: _listens(address, port)):
            yield Server(f"http://{address}:{port}", {}, folder / "output")


def _make_certificate(folder, address):
    """A throw-away authority in ca.pem, which signs server.pem for that IP address alone."""
    common = [_program("openssl"), "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
    common += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        f" -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{address}",
    ):
        subprocess.run([*common, *options.split()], cwd=folder, check=True, capture_output=True)


NGINX = """
daemon off;
master_process off;
user root root;
pid nginx.pid;
events {{}}
http {{
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    log_format short "$status $upstream_cache_status $request_uri";
    access_log access.log short;
    proxy_cache_path cache keys_zone=weights:1m;
    server {{
        listen {address}:{port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        location / {{ {location} }}
    }}
}}
"""

# As in docs/reference/storage.md.
CACHE = """
    proxy_pass {origin};
    proxy_cache weights;
    proxy_cache_valid 200 1h;
    proxy_cache_lock on;
    proxy_no_cache $arg_fresh;
"""


@contextlib.contextmanager
def nginx(root=None, origin=None, location=None, address=LOOPBACK):
    """HTTPS in front of the folder `root`, or as a cache of the URL `origin`, or with any other
    directives for its one `location`. SSL_CERT_FILE names its authority."""
    if location is None:
        location = CACHE.format(origin=origin) if origin else f'root "{root}";'
    with _workplace() as folder:
        _make_certificate(folder, address)
        port = _free_port(address)
        settings = folder / "nginx.conf"
        settings.write_text(NGINX.format(address=address, port=port, location=location))
        command = [_program("nginx"), "-p", folder, "-c", settings, "-e", "stderr"]
        with _running(command, folder, lambda: _listens(address, port)):
            variables = {"SSL_CERT_FILE": str(folder / "ca.pem")}
            yield Nginx(f"https://{address}:{port}", variables, folder / "access.log")


KEY = {"AWS_ACCESS_KEY_ID": "the-writers-id", "AWS_SECRET_ACCESS_KEY": "the/writers+secret"}
READING_KEY = {"AWS_ACCESS_KEY_ID": "the-readers-id", "AWS_SECRET_ACCESS_KEY": "the-readers-secret"}


def _identity(name, key, actions):
    pair = {"accessKey": key["AWS_ACCESS_KEY_ID"], "secretKey": key["AWS_SECRET_ACCESS_KEY"]}
    return {"name": name, "credentials": [pair], "actions": actions}


def _filer_accepts(address, method, path, body=None):
    """The filer lies behind the S3 port and asks for no key. A bucket is a folder there."""
    with contextlib.closing(http.client.HTTPConnection(address, 8888, timeout=PATIENCE)) as filer:
        try:
            filer.request(method, f"/buckets/{S3.bucket}/{path}", body)
            return filer.getresponse().status < 300
        except OSError:
            return False


@contextlib.contextmanager
def s3(address=LOOPBACK):
    """SeaweedFS with one empty bucket, which `KEY` may write and `READING_KEY` only read. Its ports
    are fixed, so each needs an address of its own."""

    def is_ready():
        """It takes a first object at once, but no other until 15 s after its start."""
        put = "PUT", f"first?collection={S3.bucket}", os.urandom(1 << 16)
        return _listens(address, 8333) and all(
            _filer_accepts(address, *request) for request in (put, put, ("DELETE", "first"))
        )

    with _workplace() as folder:
        identities = [
            _identity("writer", KEY, ["Read", "List", "Write"]),
            _identity("reader", READING_KEY, ["Read", "List"]),
        ]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))
        # It binds sockets of fixed names in /tmp, so it gets its own folder mounted there.
        script = 'exec 3< "$0" && mount --bind . /tmp && cd /tmp && exec /proc/self/fd/3 "$@"'
        command = ["unshare", "--mount", "sh", "-c", script, _program("weed"), "server", "-s3"]
        command += [f"-ip={address}", "-dir=/tmp", "-s3.config=keys.json", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.peers=none", "-volume.max=64"]
        with _running(command, folder, is_ready):
            url = f"http://{address}:8333"
            yield S3(url, KEY | {"AWS_ENDPOINT_URL": url}, folder / "output")
