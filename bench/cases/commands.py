"""The command, in a shared-memory folder of its own that has many channels."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np

import weightcast
from cases import Row
from turns import measure

CHANNELS = 300
COMMAND = os.path.join(weightcast.cmake_prefix_path, "bin", "weightcast")


def output_of(*words: str) -> bytes:
    return subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout


def rows(rounds: int) -> Iterator[Row]:
    names = [f"channel-{i:03}" for i in range(CHANNELS)]
    with contextlib.ExitStack() as stack:
        parent = os.environ.get("WEIGHTCAST_DIR") or "/dev/shm"
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
        stack.enter_context(mock.patch.dict(os.environ, WEIGHTCAST_DIR=folder))
        for name in names:
            stack.enter_context(weightcast.Publisher(name, {"w": np.zeros(4)})).publish()
        ours, theirs = lambda: output_of(COMMAND, "ls"), lambda: output_of("ls", "-ln", folder)
        times = measure({"ours": ours, "theirs": theirs}, rounds)
        if [each["name"] for each in json.loads(output_of(COMMAND, "ls", "--json"))] != names:
            raise AssertionError("ls has not listed each channel once")
    case = f"`weightcast ls` with {CHANNELS} channels"
    yield Row(case, times["ours"], "`ls -ln` of their files", times["theirs"])
