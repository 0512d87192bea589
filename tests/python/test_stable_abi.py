"""One build of the extension serves every Python from 3.10 on, whichever of them built it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import weightcast


def test_the_extension_counts_references_to_none_where_it_is_mortal():
    found = filter(None, map(shutil.which, ["python3.10", "python3.11"]))
    working = (p for p in found if subprocess.run([p, "-V"], check=False).returncode == 0)
    if (python := next(working, None)) is None:
        pytest.skip("no python3.10 or python3.11 on PATH")
    program = """if True:
        import sys
        from weightcast import _native
        guard, before = _native.Guard(), sys.getrefcount(None)
        for _ in range(1000):
            guard.note_written()
        assert sys.getrefcount(None) > before - 100
    """
    environment = os.environ | {"PYTHONPATH": str(Path(weightcast.__file__).parents[1])}
    subprocess.run([python, "-B", "-c", program], check=True, env=environment)
