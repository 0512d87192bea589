"""Runs commands as steps, each with a time limit and a log, and keeps what became of them."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

ROW_START = '{"table":'
MOST_SHARES = 3  # a step that takes this many times its share has hung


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

    def excuse(self, excuses: dict[str, str]) -> None:
        for pattern, reason in excuses.items():
            if re.search(pattern, self.text):
                self.result, self.note = "skipped", reason
                return

    def require(self, *words: str) -> None:
        """Fails a success whose output lacks any of them."""
        unseen = [word for word in words if word not in self.text]
        if self.result == "ok" and unseen:
            self.result, self.note = "failed", f"its output lacks {', '.join(unseen)}"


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
    """Runs the steps of a plan, which gives each name its share of the budget, in seconds.

    A step may go on past its share, into time that earlier steps left over, but never into the
    shares of those still to come. So no hang costs another step its turn.
    """

    def __init__(self, folder: Path, plan: dict[str, float], budget: float) -> None:
        self.folder = folder  # for the logs
        self.plan = dict(plan)  # the steps that have not begun
        self.deadline = time.monotonic() + budget
        self.steps: list[Step] = []

    def changed(self) -> None:
        """Called when a step begins or is skipped, by which time the one before has its verdict."""

    def limit(self, name: str) -> float:
        reserved = sum(self.plan.values()) - self.plan[name]
        return min(MOST_SHARES * self.plan[name], self.deadline - time.monotonic() - reserved)

    def add(self, name: str, result: str, note: str = "") -> Step:
        self.plan.pop(name, None)
        self.steps.append(Step(name, result, note))
        self.changed()
        return self.steps[-1]

    def run(
        self,
        name: str,
        command: Sequence[object],
        *,
        environment: dict[str, str] | None = None,
        quoted: bool = False,
    ) -> Step:
        start, limit = time.monotonic(), self.limit(name)
        if limit <= 0:
            return self.add(name, "timed out", "earlier steps used up the time")
        words = [str(word) for word in command]
        print(f"{name} ...", flush=True)
        step = self.add(name, "failed", "interrupted")
        path = self.folder / f"{re.sub('[ ,]+', '-', name)}.log"
        with path.open("wb", buffering=0) as log:
            heading = log.write(os.fsencode(f"$ {shlex.join(words)}\n"))
            try:
                status = execute(words, limit, log, environment or {})
            except OSError as error:
                step.note = f"cannot run {words[0]}: {error.strerror}"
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
