"""Runs commands as steps, each with a time limit and a log, and keeps what became of them."""

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

ROW_START = '{"table":'


@dataclasses.dataclass
class Step:
    name: str
    result: str  # "ok", "skipped", "failed" or "timed out"
    note: str = ""
    seconds: float = 0
    text: str = ""  # what it printed, apart from its rows
    rows: list = dataclasses.field(default_factory=list)
    quoted: bool = False  # whether the report shows the text of a success

    @property
    def is_bad(self):
        return self.result not in ("ok", "skipped")

    def read(self, output):
        """A row that a kill has cut short stays text."""
        for line in output.splitlines(keepends=True):
            with contextlib.suppress(ValueError):
                if line.startswith(ROW_START):
                    self.rows.append(json.loads(line))
                    continue
            self.text += line


def end_session(leader):
    """Kills what a step left running, which may include process groups of its own."""
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(entry)) == leader.pid:
                os.kill(int(entry), signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that hangs in a driver cannot die
        leader.wait(1)


def execute(command, limit, log, environment):
    """The command's exit status, or None if it ran out of time."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=os.environ | environment,
        start_new_session=True,
    )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        end_session(process)


class Runner:
    """Runs steps until `budget` seconds have passed, and skips the rest."""

    def __init__(self, folder, budget):
        self.folder = Path(folder)
        self.deadline = time.monotonic() + budget
        self.steps = []

    def add(self, name, result, note=""):
        self.steps.append(Step(name, result, note))
        return self.steps[-1]

    def run(self, name, limit, command, *, environment=None, quoted=False):
        start = time.monotonic()
        limit = min(limit, self.deadline - start)
        if limit <= 0:
            return self.add(name, "timed out", "earlier steps used up the time")
        command = [str(word) for word in command]
        print(f"{name} ...", flush=True)
        step = self.add(name, "failed", "interrupted")
        path = self.folder / f"{name.replace(' ', '-')}.log"
        with path.open("wb", buffering=0) as log:
            heading = log.write(os.fsencode(f"$ {shlex.join(command)}\n"))
            try:
                status = execute(command, limit, log, environment or {})
            except OSError as error:
                step.note = f"cannot run {command[0]}: {error.strerror}"
                return step
        step.seconds, step.quoted = time.monotonic() - start, quoted
        step.read(path.read_bytes()[heading:].decode(errors="replace"))
        step.result, step.note = judge(step, status, limit)
        return step


def judge(step, status, limit):
    wrong = sum(row.get("wrong", 0) for row in step.rows)
    if status is None:
        return "timed out", f"killed after {limit:.0f} s"
    if status == 77:  # the tests' way to skip, after a line that says why
        return "skipped", step.text.partition("skipped: ")[2].partition("\n")[0]
    if status != 0:
        return "failed", f"signal {-status}" if status < 0 else f"exit status {status}"
    return ("failed", f"{wrong} wrong elements") if wrong else ("ok", "")
