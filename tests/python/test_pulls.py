"""Pulls and reads that have to survive restarts, interruptions and unusual models."""

import numpy as np
import pytest
from torch import nn

from weightcast import Publisher, Subscriber


def arrays(a, b, size=4):
    return {"a": np.full(size, a, np.float32), "b": np.full(size, b, np.float32)}


def values(weights):
    return [float(np.asarray(weights[name])[-1]) for name in "ab"]


def test_a_snapshot_has_the_right_names_after_a_successor_with_another_order(name):
    with Publisher(name, arrays(1, 2)) as pub:
        pub.publish()
        sub = Subscriber(name)
        first = sub.snapshot()
    with sub, Publisher(name, dict(reversed(arrays(3, 4).items()))) as pub:
        pub.publish()
        second = sub.snapshot()
        assert (values(first), values(second)) == ([1, 2], [3, 4])
        assert (list(first), list(second)) == (["a", "b"], ["b", "a"])
        assert "c" not in second and 0 not in second and "a\0" not in second


@pytest.mark.parametrize("size", [4, 8], ids=["one shape", "two shapes"])
def test_parameters_without_a_copy_follow_a_successor_with_another_order(name, place, size):
    def weights(a, b):
        return {"a": np.full(4, a, np.float32), "b": np.full(size, b, np.float32)}

    actor = nn.ParameterDict({key: place.tensor(array) for key, array in weights(0, 0).items()})
    with Publisher(name, weights(1, 2), memory=place.device):
        sub = Subscriber(name, actor, copy=False)
    with sub, Publisher(name, dict(reversed(weights(3, 4).items())), memory=place.device) as pub:
        pub.publish()
        pub.flush()
        sub.pull()
        assert values({key: place.read(actor[key]) for key in actor}) == [3, 4]
        sub.close()
