"""Fixtures: a private folder for shared files, fresh names, other hosts, and places for tensors."""

import contextlib
import itertools
import os
import tempfile

import pytest
import torch

import other_hosts
import places
import support

_numbers = itertools.count()

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def shared_folder():
    """One for the whole session. The fork server keeps the environment that it starts with, so it
    starts here and not in some test that has changed that."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="weightcast-test-", dir="/dev/shm") as folder:
        os.environ["WEIGHTCAST_DIR"] = folder
        support.start_fork_server()
        yield folder


@pytest.fixture
def name():
    return f"test-{next(_numbers)}"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def new_host():
    """A function that gives another host each time."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(other_hosts.Host())


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu():
    return places.gpu()


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return places.Torch("cpu") if request.param == "host" else places.gpu()


@pytest.fixture(params=[pytest.param("cuda:0", marks=pytest.mark.gpu)])
def gpu_for_slots():
    """A GPU that weightcast can use. On the simulator any build of PyTorch will do."""
    return "cuda:0" if places.IS_SIMULATED else places.gpu().device


@pytest.fixture
def simulated(gpu_for_slots):
    """The module of that name. Skips the test on a real GPU."""
    if not places.IS_SIMULATED:
        pytest.skip("needs the simulator's controls")
    return places.simulated
