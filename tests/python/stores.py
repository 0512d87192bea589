"""The programs of tests/store, and the network in which tests of remotes run."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import servers
import weightcast

BUILD = Path(weightcast._native.__file__).parents[2]


def built(path):
    if not (BUILD / path).exists():
        pytest.skip("the package is not from a build with tests")
    return BUILD / path


@contextlib.contextmanager
def or_skip(server):
    """Enters one of the contexts of servers.py, or skips the test if this machine cannot."""
    with contextlib.ExitStack() as stack:
        try:
            entered = stack.enter_context(server)
        except servers.UnavailableError as error:
            pytest.skip(str(error))
        yield entered


class Driver:
    """One store in another process. `opened` and each call give one of driver.c's answers."""

    def __init__(self, remote, variables, timeout=2, name="log", before=()):
        self._folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.file = Path(self._folder.name) / "object"
        self.file.write_bytes(b"written")
        arguments = [remote, name, str(int(timeout * 1000)), self.file]
        self.process = subprocess.Popen(
            [*before, built("tests/store/store_driver"), *arguments],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.opened = self._answer()

    def _answer(self):
        return SimpleNamespace(**json.loads(self.process.stdout.readline()))

    def __call__(self, line, status="ok", saying=""):
        print(line, file=self.process.stdin, flush=True)
        answer = self._answer()
        assert answer.status == status and saying in answer.message, answer
        return answer

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.process, self._folder:
            if failure:
                self.process.kill()
        assert failure or self.process.returncode == 0
