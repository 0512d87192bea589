"""Edits in place to the parameters of a thinc model that is shared."""

import threading
import time

import numpy as np
import pytest

from support import Child
from weightcast.compat import thinc as compat

pytestmark = pytest.mark.heavy

ROW = np.zeros((1, 2), np.float32)


@pytest.fixture
def linked(name):
    """The owner's model and its link, and a worker's. The bias starts as zeros."""
    from thinc.api import Linear

    ours, theirs = Linear(2, 2).initialize(), Linear(2, 2).initialize()
    with compat.share(ours, name) as owner, compat.attach(theirs, name) as worker:
        yield ours, owner, theirs, worker


def bias(model):
    return model.get_param("b").tolist()


@pytest.mark.parametrize("occasion", ["forward", "step", "close"])
def test_an_edit_in_place_is_shared(linked, occasion):
    ours, _, theirs, worker = linked
    theirs.get_param("b").fill(3)
    {
        "forward": lambda: theirs.predict(ROW),
        "step": lambda: worker.step(None),
        "close": worker.close,
    }[occasion]()
    assert bias(ours) == bias(theirs) == [3, 3]


def test_an_array_that_is_kept_across_steps_can_be_edited_without_undoing_them(linked):
    from thinc.api import SGD

    ours, owner, theirs, _ = linked
    kept = theirs.get_param("b")
    for step in 1, 2:
        theirs.inc_grad("b", np.full(2, -1, np.float32))
        owner.step(SGD(1.0, grad_clip=0))
        kept[0] = 10 * step
        assert bias(theirs) == bias(ours) == [10 * step, step]


def test_reading_publishes_nothing_even_with_a_nan(linked):
    _, owner, theirs, _ = linked
    values = theirs.get_param("b")
    values += np.nan
    theirs.set_param("b", values)
    version = owner.server.version
    for _ in range(2):
        theirs.predict(ROW)
    assert owner.server.version == version


def test_use_params_restores_what_it_replaced(linked):
    ours, _, theirs, _ = linked
    with theirs.use_params({(theirs.id, "b"): np.full(2, 5, np.float32)}):
        assert bias(theirs) == [5, 5]
    assert bias(theirs) == bias(ours) == [0, 0]


def test_a_layer_whose_kernel_needs_a_writable_array_runs(name):
    from thinc.api import HashEmbed

    model, ids = HashEmbed(4, 10).initialize(), np.arange(3, dtype=np.uint64)
    expected = model.predict(ids)
    with compat.share(model, name):
        np.testing.assert_array_equal(model.predict(ids), expected)


def read_bias(model):
    yield bias(model)


def test_a_child_can_read_though_another_thread_was_reading_at_the_fork(linked):
    is_reading = threading.Event()

    def read_slowly():
        with compat._lock:
            is_reading.set()
            time.sleep(0.2)  # a fork that is later than this only makes the test easier

    reader = threading.Thread(target=read_slowly)
    reader.start()
    is_reading.wait()
    with Child(read_bias, linked[2], method="fork") as child:
        assert child.step() == [0, 0]
    reader.join()
