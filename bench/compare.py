"""Compares weightcast with its peers between real processes: a learner and its actors.

Prints Markdown, and writes that, JSON and a plot to a folder.
docs/reference/performance.md has the method.
"""

import argparse
import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import sys
import warnings
from pathlib import Path

import tables

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PARTS = ("delivery", "pulls", "contention")


def leave_network():
    """Enters a network namespace with only loopback, and tells whether that was permitted.

    Without privileges it takes a user namespace too, which only a process of one thread may do.
    """
    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    if unshare(CLONE_NEWNET) != 0:
        if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return False
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        try:
            for name, text in maps.items():
                Path("/proc/self", name).write_text(text)
        except PermissionError:
            sys.exit("user namespaces here have no rights, so loopback is down: use --no-namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    return True


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(models, contenders):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", nargs="+", choices=models, default=list(models))
    add("--peer", nargs="+", choices=contenders, default=list(contenders), help="ours included")
    add("--actors", nargs="+", type=positive, default=[1, 4, 16])
    add("--busy-actors", type=positive, default=16, help="in the contention part (16)")
    add("--part", nargs="+", choices=PARTS, default=PARTS)
    add("--seconds", type=float, default=3, help="for each model and count of actors (3)")
    add("--out", type=Path, default=Path("build/bench"), help="the folder (build/bench)")
    add("--no-namespace", action="store_true", help="stay on the network, and leave Ray out")
    return parser.parse_args()


def main():
    is_offline = "--no-namespace" not in sys.argv and leave_network()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # gigabytes are to be given back
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.filterwarnings("ignore", ".*use of fork")  # actors use none of the learner's threads
    import contest  # only now, because importing PyTorch starts threads
    import networks

    options = parse(networks.MODELS, contest.CONTENDERS)
    options.out.mkdir(parents=True, exist_ok=True)
    names = [name for name in options.peer if is_offline or not name.startswith("ray")]
    run = contest.Contest(options.model, names, options.seconds)
    if names != options.peer:
        run.results["left_out"].append("Ray: it is started only in a network namespace")
    if "delivery" in options.part:
        run.delivery(sorted(set(options.actors)))
    if "pulls" in options.part:
        run.pulls()
    if "contention" in options.part:
        run.contention(options.busy_actors)
    text = tables.markdown(run.results)
    print(text, end="")
    (options.out / "results.md").write_text(text, encoding="utf-8")
    (options.out / "results.json").write_text(json.dumps(run.results, indent=1) + "\n")
    if run.results["delivery"]:
        tables.plot(run.results, options.out / "results.png")
    return 1 if tables.wrong_elements(run.results) else 0


if __name__ == "__main__":
    sys.exit(main())
