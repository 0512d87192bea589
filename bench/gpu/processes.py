"""Runs a command so that none of its processes outlives its time limit, or the caller.

As a script it is the watchdog, which ends them if the caller is killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import BinaryIO


def end_session(leader: int) -> None:
    """Kills what a command left running, which may include process groups of its own."""
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(entry)) == leader:
                os.kill(int(entry), signal.SIGKILL)


def execute(
    command: list[str], limit: float, log: BinaryIO, environment: dict[str, str]
) -> int | None:
    """The command's exit status, or None if it ran out of time."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, start_new_session=True
    ) as watchdog:
        pipe = watchdog.stdin.fileno()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | environment,
            start_new_session=True,
            # The child names itself, so that the watchdog knows it however soon the caller dies.
            preexec_fn=lambda: os.write(pipe, b"%d" % os.getpid()),  # noqa: PLW1509 (no threads)
        )
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            end_session(process.pid)
            watchdog.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may hang in a driver
                process.wait(1)


if __name__ == "__main__":
    if leader := sys.stdin.read():  # which returns once the caller has gone
        end_session(int(leader))
