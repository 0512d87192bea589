"""An HTTP server on loopback that answers as a test tells it to, or passes requests on.

An answer is a function of the request. `server.answers` holds those of the next requests, and
`server.usual` serves all the rest.
"""

import contextlib
import http.client
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def handle_expect_100(self):
        """Says nothing, so a client that waits for leave to send its body loses a second."""
        return True

    def serve(self):
        server = self.server
        with server.lock:
            server.seen.append(Seen(self))
            answer = server.answers.popleft() if server.answers else server.usual
        answer(self)

    do_GET = do_PUT = do_DELETE = serve

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def begin(self, code, headers):
        self.send_response_only(code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, code, body, headers):
        self.begin(code, {"Content-Length": len(body)} | headers)
        self.wfile.write(body)

    def forward(self):
        """The code, body and headers with which the server behind answers. The Host header stays,
        so signatures hold."""
        body = self.read_body()
        if len(body) < int(self.headers.get("Content-Length", 0)):
            raise ConnectionResetError
        with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as behind:
            behind.request(self.command, self.path, body or None, dict(self.headers))
            reply = behind.getresponse()
            headers = {name: reply.headers[name] for name in ["ETag"] if name in reply.headers}
            return reply.status, reply.read(), headers

    def hang(self):
        self.server.has_ended.wait()
        self.close_connection = True


class Seen:
    """What a request was."""

    def __init__(self, request):
        self.method, self.path, self.headers = request.command, request.path, request.headers
        self.connection = request.client_address


def reply(code, body=b"", **headers):
    def answer(request):
        request.read_body()
        request.reply(code, body, {name.replace("_", "-"): headers[name] for name in headers})

    return answer


def s3_error(code, name, **headers):
    body = f"<Error><Code>{name}</Code><Message>Quoting the-writers-id</Message></Error>"
    return reply(code, body.encode(), **headers)


def forward(request):
    request.reply(*request.forward())


def hang_up(request):
    request.close_connection = True


def hang(request):
    request.hang()


def lose_reply(request):
    """A gateway's error hides that the request was done. libcurl would itself repeat a request
    whose connection merely closed."""
    request.forward()
    request.reply(502, b"", {})


def cut_reply(request):
    """Does the request, and closes the connection in the middle of the reply."""
    code, body, headers = request.forward()
    if body:
        request.reply(code, body[: len(body) // 2], headers | {"Content-Length": len(body)})
    request.close_connection = True


def endless(code, piece=b"x" * 65536, pause=0, **headers):
    def answer(request):
        request.read_body()
        request.begin(code, headers)
        while not request.server.has_ended.wait(pause):
            request.wfile.write(piece)
        request.close_connection = True

    return answer


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, behind=None):
        """`behind` is the URL of the server to which `forward` passes requests."""
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behind = behind and urlsplit(behind).netloc
        self.usual = forward if behind else reply(200, b"usual", ETag='"1"')
        self.answers = deque()
        self.seen = []
        self.lock = threading.Lock()
        self.has_ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @contextlib.contextmanager
    def paused(self):
        """Meanwhile every request gets the usual answer."""
        waiting, self.answers = self.answers, deque()
        yield
        self.answers = waiting

    def __exit__(self, *_):
        self.has_ended.set()
        self.shutdown()
        self.server_close()
