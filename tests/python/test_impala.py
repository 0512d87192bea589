"""The IMPALA example lives through the kill of each of its processes, and they all end with it."""

import contextlib
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import weightcast
from support import PATIENCE

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "impala.py"
SETS = 4  # of the example's pool
ENDLESS = 10**9


class Job:
    """Its processes, and the learner's log."""

    def __init__(self, name, stack, log):
        self._name, self._stack, self._log, self.processes = name, stack, log, {}

    def start(self, who, *arguments):
        command = [sys.executable, EXAMPLE, who.split()[0], self._name, *map(str, arguments)]
        with self._log.open("a") as log:
            process = self._stack.enter_context(subprocess.Popen(command, stdout=log))
        self._stack.callback(process.kill)
        self.processes[who] = process

    def kill(self, who):
        process = self.processes.pop(who)
        process.kill(), process.wait()

    def history(self):
        """The number and the return of each update so far."""
        found = re.findall(r"update (\d+): return (\d+)\n", self._log.read_text())
        return [(int(update), int(score)) for update, score in found] or [(0, 0)]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition(*self.history()[-1]):
            assert all(process.poll() is None for process in self.processes.values())
            assert time.monotonic() < deadline, self.history()[-1]
            time.sleep(0.02)

    def see_flow(self):
        """Waits for more trajectories than the pool could have had in it."""
        before = self.history()[-1][0]
        self.until(lambda update, _: update > before + SETS + 2)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(int(os.environ.get("IMPALA_SEEDS", "1"))))
def test_the_job_learns_through_kills_and_ends_with_its_learner(name, tmp_path, seed):
    """No wait of the example for a peer has a timeout, so none can have run out."""
    chance = random.Random(seed)
    with contextlib.ExitStack() as stack:
        job = Job(name, stack, tmp_path / "log")
        arguments = {"learner": [ENDLESS], "server": [], "actor 1": [], "actor 2": []}
        for who in chance.sample(list(arguments), 4):
            job.start(who, *arguments[who])
        job.until(lambda update, _: update > 0)
        first_return = job.history()[0][1]

        for who in chance.sample(["learner", "server", "actor 1"] * 2, 6):
            time.sleep(chance.random() / 10)
            job.kill(who)
            if who == "actor 1":  # so that what flows can only be the restarted actor's
                job.kill("actor 2")
            job.start(who, *arguments[who])
            job.see_flow()
            if who == "actor 1":
                job.start("actor 2")
        job.until(lambda *_: weightcast.stat(f"{name}-observations").participants == 4)
        job.until(lambda _, score: score >= 300)
        assert first_return < 50

        job.kill("learner")
        last = job.history()[-1][0] + 40
        job.start("learner", last)
        assert [process.wait(PATIENCE) for process in job.processes.values()] == [0] * 4

    updates = [update for update, _ in job.history()]
    assert updates == sorted(set(updates)) and updates[-1] == last
    assert job.history()[-1][1] > 100  # the last learner had nothing but the channel to start from
    assert not [other for other in weightcast.ls() if re.match(rf"{name}\b", other)]
