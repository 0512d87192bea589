"""Runs commands as steps, each with a time limit and a log, and keeps what became of them."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from processes import execute

ROW_START = '{"table":'


class OutOfTimeError(Exception):
    """The budget of this call is spent."""


class Allowance(NamedTuple):
    share: float  # the seconds that a step gets, even at the cost of later steps
    limit: float  # a step that takes this long has hung


@dataclasses.dataclass
class Step:
    name: str
    result: str  # "ok", "skipped", "failed", "timed out" at its limit, or "cut short" before that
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


class Runner:
    """Runs the steps of a plan within a budget of seconds.

    A step may go on past its share, up to its limit, but not into the shares of those still to
    come. So no hang costs another step its turn. A budget too small for all the shares goes to the
    first steps.
    """

    def __init__(self, folder: Path, plan: dict[str, Allowance], budget: float) -> None:
        self.folder = folder  # for the logs
        self.plan = plan
        self.deadline = time.monotonic() + budget
        self.steps: dict[str, Step] = {}

    def changed(self) -> None:
        """Called when a step begins or is skipped, by which time the one before has its verdict."""

    def to_come(self) -> list[str]:
        return [name for name in self.plan if name not in self.steps]

    def is_complete(self) -> bool:
        return not self.to_come() and all(s.result != "cut short" for s in self.steps.values())

    def resume(self, earlier: list[Step]) -> list[str]:
        """Adopts an earlier call's verdicts, and gives their steps' names. Skips are tried again.
        A step that was cut short now gets its whole limit, or it might never come to a verdict."""
        adopted = []
        for step in earlier:
            if step.result == "cut short":
                limit = self.plan[step.name].limit
                self.plan[step.name] = Allowance(limit, limit)
            elif step.result != "skipped" and step.name not in self.steps:
                self.steps[step.name] = step
                adopted.append(step.name)
        return adopted

    def seconds_for(self, name: str) -> float:
        left = self.deadline - time.monotonic()
        spare = max(0, left - sum(self.plan[each].share for each in self.to_come()))
        return min(self.plan[name].share + spare, self.plan[name].limit, left)

    def add(self, name: str, result: str, note: str = "") -> Step:
        self.steps[name] = Step(name, result, note)
        self.changed()
        return self.steps[name]

    def run(
        self,
        name: str,
        command: Sequence[object],
        *,
        environment: dict[str, str] | None = None,
        quoted: bool = False,
    ) -> Step:
        """Runs the command, unless an earlier call has."""
        if name in self.steps:
            return self.steps[name]
        start, seconds = time.monotonic(), self.seconds_for(name)
        if seconds <= 0:
            raise OutOfTimeError
        words = [str(word) for word in command]
        print(f"{name} ...", flush=True)
        step = self.add(name, "cut short", "interrupted")
        path = self.folder / f"{re.sub('[ ,]+', '-', name)}.log"
        with path.open("wb", buffering=0) as log:
            heading = log.write(os.fsencode(f"$ {shlex.join(words)}\n"))
            try:
                status = execute(words, seconds, log, environment or {})
            except OSError as error:
                step.result, step.note = "failed", f"cannot run {words[0]}: {error.strerror}"
                return step
        step.seconds, step.quoted = time.monotonic() - start, quoted
        step.read(path.read_bytes()[heading:].decode(errors="replace"))
        if status is None:
            step.result = "cut short" if seconds < self.plan[name].limit else "timed out"
            step.note = f"killed after {seconds:.0f} s"
        else:
            step.result, step.note = judge(step, status)
        return step


def judge(step: Step, status: int) -> tuple[str, str]:
    wrong = sum(row.get("wrong", 0) for row in step.rows)
    if status == 77:  # the tests' way to skip, after a line that says why
        return "skipped", step.text.partition("skipped: ")[2].partition("\n")[0]
    if status != 0:
        return "failed", f"signal {-status}" if status < 0 else f"exit status {status}"
    return ("failed", f"{wrong} wrong elements") if wrong else ("ok", "")
