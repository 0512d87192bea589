"""What importing weightcast adds to the start of a process, and what its first use then adds.

Each time is taken inside a new interpreter, whose bytecode is cached as after an installation.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from cases import Row

WARM_UP = 1  # rounds, in which the bytecode is written

FIRST_USE = """
import weightcast
learner, actor = {"w": np.ones(1000)}, {"w": np.zeros(1000)}
with weightcast.Publisher(name, learner) as pub, weightcast.Subscriber(name, actor) as sub:
    assert pub.publish() == sub.pull() and actor["w"].all()
"""

BARE_FIRST_USE = """
from multiprocessing.shared_memory import SharedMemory
learner, actor = np.ones(1000), np.zeros(1000)
ends = SharedMemory(name, create=True, size=learner.nbytes), SharedMemory(name)
np.frombuffer(ends[0].buf)[:] = learner
actor[:] = np.frombuffer(ends[1].buf)
ends[0].unlink()
assert actor.all()
"""


def seconds_for(code: str, setup: str, bytecode_folder: str) -> float:
    program = f"{setup}\nimport time\nstart = time.perf_counter()\n{code}\n"
    program += "print(time.perf_counter() - start)"
    environment = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": bytecode_folder,
    }
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def rows(rounds: int) -> Iterator[Row]:
    numpy = f"import numpy as np\nname = 'bench-imports-{os.getpid()}'"
    shared_memory = "import multiprocessing.shared_memory"
    cases = [
        ("`import weightcast`", "import weightcast", f"`{shared_memory}`", shared_memory, "", 1),
        (
            "The import, a first publish and a first pull, after NumPy's import",
            FIRST_USE,
            "The same with `SharedMemory`",
            BARE_FIRST_USE,
            numpy,
            None,
        ),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for case, code, reference, reference_code, setup, target in cases:
            pairs = [
                (seconds_for(code, setup, folder), seconds_for(reference_code, setup, folder))
                for _ in range(WARM_UP + rounds)
            ]
            times, reference_times = zip(*pairs[WARM_UP:], strict=True)
            yield Row(case, times, reference, reference_times, target)
