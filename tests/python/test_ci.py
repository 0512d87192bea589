""".ci/run cannot pass without its tools, or while a test that should run does not.

It runs here on a tiny project that has the real Makefile, presets, C harness and list of skips.
The package managers, the linters and the CUDA toolkit are stand-ins, so nothing is installed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PYTHON = f"""
case "$1 $2" in
    "-m pip" | "-m venv") exit 1 ;;
    "-m ruff" | "-m mypy") exit 0 ;;
esac
exec "{sys.executable}" "$@"
"""

STAND_INS = {
    "bin/apt-get": "exit 100",
    "bin/clang-format": "",
    "bin/cuobjdump": "",
    "bin/dpkg-query": "echo installed",
    "bin/micromamba": "",
    "bin/nvcc": "exit 1",
    "bin/nvdisasm": "",
    "bin/python3": PYTHON,
    "bin/sudo": 'exec "$@"',
    "bin/uname": "echo x86_64",
    ".test-venv/bin/python": PYTHON,
    ".test-venv-cuda/bin/python": PYTHON,
    ".test-venv-vllm/bin/python": PYTHON,
    "tests/python/environment.sh": "",
}

FILES = {
    "cmake/tidy.cmake": "",
    "pytest.ini": "[pytest]\ntestpaths = tests/python\nmarkers =\n  gpu\n  heavy\n",
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.25)
project(tiny NONE)
set(WEIGHTCAST_CUDA AUTO CACHE STRING "")
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python-sim)
enable_testing()
add_subdirectory(tests)
""",
    "tests/CMakeLists.txt": "add_test(NAME tiny.host COMMAND ${PROJECT_SOURCE_DIR}/tiny)\n",
    "tests/tiny.c": """
#include "check.h"
#include <stdio.h>
const char *wcast_last_error(void) { return ""; }
TEST(prints_more_than_ctest_keeps_by_default) { printf("%5000d\\n", 0); }
""",
    "tests/python/test_tiny.py": """
import os, pytest
pytestmark = pytest.mark.gpu
def test_light():
    if "python-sim" not in os.environ["PYTHONPATH"]:
        pytest.skip("no GPU here; the list allows this")
@pytest.mark.heavy
def test_heavy(): pass
""",
    "tests/python/test_vllm_real.py": "class TestEngine:\n    def test_it(self): pass\n",
}


class Project:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / ".ci", folder / ".ci")
        for name in "Makefile", "CMakePresets.json", "cmake/cuda.cmake", "src/python/python.mk":
            self.append(name, (ROOT / name).read_text())
        for name, text in FILES.items():
            self.append(name, text)
        for name, script in STAND_INS.items():
            self.append(name, f"#!/bin/sh\n{script}\n").chmod(0o755)
        # bin is all of PATH, so that a tool can be hidden whatever folder it shares with others.
        programs = {p.name: p for path in os.get_exec_path()[::-1] for p in Path(path).glob("*")}
        for name in programs.keys() - os.listdir(folder / "bin"):
            (folder / "bin" / name).symlink_to(programs[name].absolute())

    def append(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(text)
        return path

    def run_ci(self):
        """Its exit status, and the lines that it printed."""
        support = ROOT / "tests/support"
        flags = ["-D_GNU_SOURCE", f"-I{support}", f"-I{ROOT / 'include'}", "-o", "tiny"]
        sources = ["tests/tiny.c", support / "check.c"]
        subprocess.run(["cc", *flags, *sources], cwd=self.folder, check=True)
        environment = {
            "PATH": str(self.folder / "bin"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),  # some builds of Python need it
        }
        done = subprocess.run(
            [self.folder / ".ci/run"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        print(done.stdout)
        return done.returncode, done.stdout.splitlines()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_it_passes_when_every_skip_is_listed(project):
    assert project.run_ci()[0] == 0


@pytest.mark.parametrize("tool", ["nvcc", "cuobjdump", "micromamba"])
def test_it_fails_without_a_tool_that_cannot_be_installed(project, tool):
    (project.folder / "bin" / tool).unlink()
    status, lines = project.run_ci()
    assert status == 1
    assert f"need {tool}" in lines[-1] and "could not install" in lines[-1]


def test_it_fails_with_an_nvcc_that_does_not_work(project):
    project.append("CMakeLists.txt", "include(cmake/cuda.cmake)\n")
    status, lines = project.run_ci()
    assert status == 1
    assert any("No working nvcc was found, and WEIGHTCAST_CUDA is on" in line for line in lines)


def test_it_fails_when_a_c_case_skips_beside_one_that_passes(project):
    project.append("tests/tiny.c", 'TEST(should_run) { skip("no GPU"); }\n')
    status, lines = project.run_ci()
    assert status == 1
    for build in "default", "host", "asan", "tsan":
        assert f"not in .ci/skips.txt: ctest-{build}/tiny.host/should_run  no GPU" in lines


def test_it_fails_when_a_python_test_skips(project):
    project.append(
        "tests/python/test_tiny.py", 'def test_it(): pytest.skip("no GPU here; sorry")\n'
    )
    status, lines = project.run_ci()
    assert status == 1
    assert "not in .ci/skips.txt: python-test-cuda/test_tiny/test_it  no GPU here; sorry" in lines


def test_one_run_reports_every_other_way_of_not_running(project):
    project.append("tests/unbuilt.c", "TEST(is_in_no_program) {}\n")
    project.append(
        "tests/CMakeLists.txt",
        """
add_test(NAME script COMMAND sh -c "exit 77")
set_tests_properties(script PROPERTIES SKIP_RETURN_CODE 77)
if(TOOL_FOUND)
  add_test(NAME unregistered COMMAND true)
endif()
""",
    )
    project.append("tests/python/test_module.py", "import pytest\npytest.importorskip('absent')\n")
    project.append(
        "tests/python/test_others.py",
        """
import pytest
@pytest.mark.xfail(reason="known")
def test_xfail(): assert False
def test_unmarked(): pytest.skip("no GPU here; and no run on the simulator selects this")
""",
    )
    (project.folder / "tests/python/test_vllm_real.py").write_text("")
    status, lines = project.run_ci()
    assert status == 1
    for start in (
        "in no report: is_in_no_program, of tests/unbuilt.c",
        "in no report: unregistered, of tests/CMakeLists.txt",
        "not in .ci/skips.txt: ctest-default/script  no reason given",
        "not in .ci/skips.txt: python-test-light//tests.python.test_module  ",
        "not in .ci/skips.txt: python-test-light/test_others/test_xfail  known",
        "ran nowhere else: python-test-light/test_others/test_unmarked  no GPU here",
    ):
        assert any(line.startswith(start) for line in lines), start
    assert lines[-1] == "CI failed: these steps failed: test-all skips"  # vLLM's run had no tests
