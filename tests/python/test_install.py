"""Each way to install gives the package and the command, in a new environment elsewhere."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import weightcast

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]

# Needs no framework: the tensors are the views of a checkpoint that the command serves.
PROGRAM = r"""
import json, pathlib, struct, subprocess, sys, weightcast
assert weightcast.__file__.startswith(sys.prefix)
assert pathlib.Path(weightcast.__file__).with_name("py.typed").exists()
header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
pathlib.Path("in").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<2f", 1, 2))
command = f"{sys.prefix}/bin/weightcast"
server = subprocess.Popen([command, "serve", "served", "in"])
try:
    with weightcast.Subscriber("served") as sub, sub.snapshot() as snapshot:
        with weightcast.Publisher("again", snapshot) as pub:
            pub.publish()
            subprocess.run([command, "save", "again", "out"], check=True)
        try:
            weightcast.Publisher("gpu", snapshot, memory="cuda").close()
        except weightcast.UnavailableError as error:
            print(error)
finally:
    server.terminate()
    server.wait()
assert pathlib.Path("out").read_bytes().endswith(struct.pack("<2f", 1, 2))
"""


def run(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_nvcc():
    """What a machine with no toolkit looks like to CMake."""
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not Path(folder, "nvcc").exists())
    if not shutil.which("cc", path=path):
        return {"CMAKE_ARGS": "-DWEIGHTCAST_CUDA=OFF"}  # nvcc shares the compiler's folder
    return {"PATH": path, "CUDACXX": "", "CUDA_PATH": ""}


def install_and_use(folder, what, **variables):
    """Returns whether the installed library has CUDA."""
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", what, cwd=folder, **variables)
    assert weightcast.__version__ in run("env/bin/weightcast", "--version", cwd=folder)
    return "no CUDA back end" not in run(python, "-c", PROGRAM, cwd=folder)


def test_pip_install_of_the_checkout_with_nvcc(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc on PATH")
    one_architecture = "-DCMAKE_CUDA_ARCHITECTURES=90-virtual"
    assert install_and_use(tmp_path, ROOT, CMAKE_ARGS=one_architecture)


def test_a_wheel_built_from_the_sdist_without_nvcc(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=tmp_path, **without_nvcc())
    (wheel,) = tmp_path.glob("dist/*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("weightcast") for name in archive.namelist())
    assert not install_and_use(tmp_path, wheel)


def test_pip_install_from_git_without_nvcc(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    assert not install_and_use(tmp_path, f"git+file://{ROOT}", **without_nvcc())
