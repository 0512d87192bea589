"""`import weightcast` leaves slow modules for their first use, and nobody can tell."""

import pickle
import subprocess
import sys

import pytest

import weightcast
from support import PATIENCE

# Calls `during()` just before the body of the pool's module runs.
INTERRUPTS_AN_IMPORT = """
import os, signal, sys, threading, time, weightcast
def trace(frame, *_):
    if frame.f_globals.get("__name__") == "weightcast._buffers.pool":
        sys.settrace(None)
        during()
def load():
    sys.settrace(trace)
    return weightcast.Pool
"""


def run(*parts):
    words = sys.executable, "-c", "".join(parts)
    ended = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_import_leaves_out_slow_modules_and_a_channel_needs_no_more(name):
    program = f"""
import sys
before = set(sys.modules)
import weightcast
assert set(weightcast.__all__) <= set(dir(weightcast))
weightcast.Publisher
print(*set(sys.modules) - before)
import numpy as np
before, weights = set(sys.modules), {{"w": np.ones(3)}}
name = {name!r}
with weightcast.Publisher(name, weights) as pub, weightcast.Subscriber(name, weights) as sub:
    assert pub.publish() == sub.pull()
assert set(sys.modules) == before, set(sys.modules) - before
"""
    slow = "asyncio ctypes dataclasses datetime difflib dis inspect json logging pathlib secrets"
    assert set(run(program).split()).isdisjoint(slow.split())


def test_a_warning_needs_no_logging_and_uses_it_once_the_program_does():
    program = """
import sys, weightcast
sys.stderr = sys.stdout
weightcast._waiting.warn("printed 100%")
assert "logging" not in sys.modules
import logging
logging.basicConfig()
weightcast._waiting.warn("logged")
"""
    assert run(program).splitlines() == ["printed 100%", "WARNING:weightcast:logged"]


def test_no_late_import_adds_a_hook_that_runs_before_a_fork():
    program = """
import os, sys, weightcast
def register_at_fork(*, before=None, **_):
    assert before is None, before
os.register_at_fork = register_at_fork
from weightcast import *
import weightcast._ranks.readers, weightcast._ranks.sharded
weightcast._errors.nearest("a", "b"), weightcast._meta.Constant({}, "meta")
"""
    run(program)


def test_a_star_gives_every_public_name_and_classes_pickle_by_those_names():
    names = {}
    exec("from weightcast import *", names)
    assert names.keys() - {"__builtins__"} == set(weightcast.__all__)
    classes = [value for value in names.values() if isinstance(value, type)]
    assert {each.__module__ for each in classes} == {"weightcast"}
    run(f"import pickle; assert len(pickle.loads({pickle.dumps(classes)!r})) == {len(classes)}")
    with pytest.raises(AttributeError, match="'weightcast' has no attribute 'Poo'"):
        weightcast.Poo  # noqa: B018


def test_a_signal_handler_may_import_fork_and_raise_during_an_import():
    program = """
def handle(*_):
    print(weightcast.Batcher.__name__, flush=True)
    if os.fork() == 0:
        os._exit(weightcast.ParamServer.__name__ != "ParamServer")
    assert os.wait()[1] == 0
    raise KeyboardInterrupt
def during():
    signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, handle)
try:
    load()
except KeyboardInterrupt:
    print(weightcast.Pool.__name__)
"""
    assert run(INTERRUPTS_AN_IMPORT, program).split() == ["Batcher", "Pool"]


def test_a_fork_waits_for_another_threads_import():
    program = """
is_importing, is_forking = threading.Event(), threading.Event()
def during():
    is_importing.set()
    is_forking.wait()
    time.sleep(0.05)
os.register_at_fork(before=is_forking.set)  # the last to be registered runs first
threading.Thread(target=load).start()
is_importing.wait()
if os.fork() == 0:
    os._exit("Pool" not in vars(weightcast) or weightcast.Batcher.__name__ != "Batcher")
assert os.wait()[1] == 0
"""
    run(INTERRUPTS_AN_IMPORT, program)
