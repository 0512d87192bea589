"""Child processes, signals and small models for the tests."""

import contextlib
import multiprocessing.forkserver
import os
import signal
import threading
import time
import traceback

import torch
from torch import nn

PATIENCE = 120  # seconds; only a test that is failing waits this long

multiprocessing.set_forkserver_preload(["torch", "pytest", "weightcast"])


def start_fork_server():
    multiprocessing.forkserver.ensure_running()


def _serve(connection, function, arguments):
    torch.set_num_threads(1)
    steps = function(*arguments)
    try:
        while True:
            connection.send((True, steps.send(connection.recv())))
    except (StopIteration, EOFError):
        steps.close()
    except BaseException:
        connection.send((False, traceback.format_exc()))


class Child:
    """Runs a generator function in another process, up to its next `yield` at each `step`.

    By default the process shares nothing with this one, yet need not import PyTorch again.
    """

    def __init__(self, function, *arguments, method="forkserver"):
        context = multiprocessing.get_context(method)
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, function, arguments))
        self.process.start()
        theirs.close()

    def begin(self, value=None):
        """Resumes it without waiting. `value` is what its last `yield` gives it."""
        self._connection.send(value)

    def result(self):
        """What it yields next."""
        assert self._connection.poll(PATIENCE), "the child is stuck"
        ok, value = self._connection.recv()
        assert ok, value
        return value

    def step(self, value=None):
        self.begin(value)
        return self.result()

    def finish(self):
        """Lets it run to its end, which must be a clean one."""
        self.begin()
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0
        with contextlib.suppress(EOFError):
            raise AssertionError(self._connection.recv()[1])

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._connection.close()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextlib.contextmanager
def interrupt_soon(handler=signal.default_int_handler):
    """Presses Ctrl-C shortly after the block has begun."""
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


def policy(seed):
    """A model with parameters, running statistics and an integer counter, all set by the seed."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    for _ in range(seed + 1):
        model(torch.randn(5, 4))
    return model.eval()


def bits(tensor):
    dense = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8)


def assert_same(actual, expected):
    """Two modules or mappings hold the same names, shapes, dtypes and bits."""
    actual, expected = (
        w.state_dict() if isinstance(w, nn.Module) else w for w in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (tensor.shape, tensor.dtype), key
        assert torch.equal(bits(actual[key]), bits(tensor)), key
