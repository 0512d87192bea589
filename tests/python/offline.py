"""Runs programs that open sockets in a network namespace with nothing but loopback.

As a script it is the inside of one: it brings loopback up and becomes the command.
"""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def run(command, timeout=600):
    """What the command printed. It must succeed, and whatever it leaves running is killed."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output


def run_offline(command):
    """The same without a network. Skips the test where that cannot be had."""
    import pytest

    privilege = [] if os.geteuid() == 0 else ["--map-root-user"]
    inside = ["unshare", "--net", *privilege, sys.executable, __file__]
    try:
        subprocess.run([*inside, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this listens on every interface, and network namespaces are not permitted")
    return run([*inside, *command])


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
