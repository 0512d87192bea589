"""Several hosts on one machine, for the benchmarks and tests of relays and remotes.

Each has a shared-memory folder of its own and, where that is permitted, a network namespace joined
to the others' by a bridge. Otherwise they talk over loopback. The machine's own network is not
touched, and the namespaces end with the process that made them.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from dataclasses import dataclass
from datetime import timedelta

CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    rank: int
    count: int
    folder: str
    holder: int | None  # the process that keeps its namespace
    switch: int | None  # likewise for the bridge

    @property
    def address(self):
        return f"192.0.2.{self.rank + 1}"

    def enter(self):
        """Moves the calling process here. Call it before starting threads."""
        os.environ["WEIGHTCAST_DIR"] = self.folder
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if self.holder else "lo"
        if self.holder:
            with open(f"/proc/{self.holder}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "cannot enter the host's namespace")

    def join(self, meeting):
        """Joins the default Gloo group. Each group needs a new `meeting` path."""
        import torch.distributed as dist  # only here, so that other hosts start quickly

        store = dist.FileStore(str(meeting), self.count)
        dist.init_process_group(
            "gloo", store=store, rank=self.rank, world_size=self.count, timeout=timedelta(minutes=2)
        )

    def set_link(self, up):
        """While it is down, packets vanish and nobody is told."""
        _run(self.holder, f"ip link set eth0 {'up' if up else 'down'}")

    def limit_rate(self, rate):
        """Caps what it sends, at a rate such as "1gbit"."""
        _run(self.holder, f"tc qdisc add dev eth0 root tbf rate {rate} burst 1mb latency 50ms")

    def limit_download(self, rate):
        """Caps what it receives, or with None lifts the cap."""
        cap = f"tbf rate {rate} burst 32kb latency 200ms" if rate else ""
        _run(self.switch, f"tc qdisc {'add' if rate else 'delete'} dev port{self.rank} root {cap}")

    def received_bytes(self):
        return self._counter(1)

    def sent_bytes(self):
        return self._counter(9)

    def _counter(self, column):
        with open(f"/proc/{self.holder}/net/dev") as table:
            return next(int(line.split()[column]) for line in table if "eth0:" in line)


def _run(holder, command):
    words = ["nsenter", f"--net=/proc/{holder}/ns/net", *command.split()]
    subprocess.run(words, check=True, capture_output=True)


def _namespace(stack):
    """The pid of a process in a new namespace, which lasts until its input closes."""
    holder = stack.enter_context(
        subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    )
    stack.callback(holder.kill)
    if not holder.stdout.readline():
        raise PermissionError("network namespaces are not permitted")
    return holder.pid


def _network(stack, count):
    switch = _namespace(stack)
    _run(switch, "ip link add switch up type bridge")
    holders = [_namespace(stack) for _ in range(count)]
    for i, holder in enumerate(holders):
        _run(switch, f"ip link add port{i} up master switch type veth peer eth0 netns {holder}")
        _run(holder, f"ip address add 192.0.2.{i + 1}/24 dev eth0")
        _run(holder, "ip link set eth0 up")
        _run(holder, "ip link set lo up")
    return switch, holders


@contextlib.contextmanager
def cluster(count, namespaces=True):
    """Yields that many hosts."""
    with contextlib.ExitStack() as stack:
        switch, holders = None, [None] * count
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            if namespaces:
                switch, holders = _network(stack, count)
        folders = [
            stack.enter_context(tempfile.TemporaryDirectory(prefix="weightcast-", dir="/dev/shm"))
            for _ in range(count)
        ]
        yield [Host(i, count, folders[i], holders[i], switch) for i in range(count)]
