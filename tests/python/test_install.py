"""Each way to install gives the package, the command and the C library, in a new environment."""

import json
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
import importlib.metadata, json, pathlib, struct, subprocess, sys, weightcast
assert importlib.metadata.version("weightcast") == weightcast.__version__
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

# The count of threads is the library's own state, so two copies of it would disagree.
EXTENSION = r"""
import ctypes, sys, weightcast
extension = ctypes.CDLL(sys.argv[1])
weightcast.set_threads(5)
assert extension.exchange_threads(3) == 5 and weightcast.threads() == 3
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


def build_against(folder, python):
    """Builds C and C++ programs and an extension by CMake, and the extension by plain flags."""
    where = "import weightcast as w; print(w.cmake_prefix_path, w.get_include(), sep='\\n')"
    prefix, include = run(python, "-c", where, cwd=folder).splitlines()
    shutil.copytree(ROOT / "tests/install/consumer", folder / "consumer")
    run("cmake", "-S", "consumer", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    run("build/c_shared", cwd=folder)
    run("build/cpp_shared", cwd=folder)
    flags = ["-shared", "-fPIC", f"-I{include}", f"-L{prefix}/lib", "-lweightcast"]
    run("cc", "consumer/extension.c", *flags, "-o", "plain.so", cwd=folder)
    for extension in ("build/libextension.so", "./plain.so"):
        run(python, "-c", EXTENSION, extension, cwd=folder)


def install_and_use(folder, what, **variables):
    """Returns whether the installed library has CUDA."""
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", what, cwd=folder, **variables)
    assert weightcast.__version__ in run("env/bin/weightcast", "--version", cwd=folder)
    assert weightcast.__version__ in run(python, "-m", "weightcast", "--version", cwd=folder)
    demo = json.loads(run("env/bin/weightcast", "demo", "--versions=3", "--json", cwd=folder))
    assert (demo["versions"], len(demo["actors"])) == (3, 3)
    build_against(folder, python)
    return "no CUDA back end" not in run(python, "-c", PROGRAM, cwd=folder)


def as_manylinux(folder):
    """Has auditwheel tag the wheel in dist/, which must take no library added or renamed."""
    (built,) = folder.glob("dist/*-cp310-abi3-*.whl")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for patchelf
    run(sys.executable, "-m", "auditwheel", "repair", built, cwd=folder, PATH=path)
    (wheel,) = folder.glob("wheelhouse/*-cp310-abi3-manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
    assert all(name.startswith(("weightcast/", "weightcast-")) for name in files)
    assert [name for name in files if ".so." in name] == ["weightcast/lib/libweightcast.so.0"]
    return wheel


def test_a_manylinux_wheel_of_the_checkout_with_nvcc(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("no nvcc on PATH")
    one_architecture = "-DCMAKE_CUDA_ARCHITECTURES=90-virtual"
    words = ["pip", "wheel", "--wheel-dir", "dist", ROOT]
    run(sys.executable, "-m", *words, cwd=tmp_path, CMAKE_ARGS=one_architecture)
    assert install_and_use(tmp_path, as_manylinux(tmp_path))


def test_a_manylinux_wheel_built_from_the_sdist_without_nvcc(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=tmp_path, **without_nvcc())
    assert not install_and_use(tmp_path, as_manylinux(tmp_path))


def test_pip_install_from_git_without_nvcc(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    assert not install_and_use(tmp_path, f"git+file://{ROOT}", **without_nvcc())
