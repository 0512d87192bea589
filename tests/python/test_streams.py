"""publish(pairs), and channels that are made from TensorInfo."""

import weakref

import numpy as np
import pytest
import torch

import weightcast
from weightcast import TensorInfo

SPEC = {name: TensorInfo((3, 50), torch.float32) for name in "abc"}


def values(version):
    return {name: torch.arange(150.0).view(3, 50) + 1000 * version + ord(name) for name in SPEC}


def read(name):
    with weightcast.Subscriber(name, device="cpu") as sub, sub.snapshot() as snapshot:
        return {key: torch.from_dlpack(view).clone() for key, view in snapshot.items()}


def assert_holds(name, expected):
    torch.testing.assert_close(read(name), expected, rtol=0, atol=0)


@pytest.mark.parametrize("slots_beside", [True, False])
def test_one_buffer_may_serve_every_tensor(place, slots_beside):
    buffer = torch.empty(3, 50, device=place.device)
    with weightcast.Publisher("s", SPEC, memory=place.device if slots_beside else "host") as pub:
        for version in (1, 2, 3):
            pairs = ((name, buffer.copy_(value)) for name, value in values(version).items())
            assert pub.publish(pairs) == pub.version == version
            assert_holds("s", values(version))


def test_no_tensor_is_held_while_the_next_is_made():
    made = []

    def pairs():
        for name in SPEC:
            assert not any(tensor() for tensor in made)
            box = [torch.ones(3, 50)]
            made.append(weakref.ref(box[0]))
            yield name, box.pop()

    with weightcast.Publisher("s", SPEC) as pub:
        assert pub.publish(pairs()) == 1
    assert len(made) == 3


def raising(error):
    yield "a", torch.zeros(3, 50)
    raise error


ZEROS = [(name, torch.zeros(3, 50)) for name in SPEC]
MISTAKES = {
    "raises": (lambda: raising(ZeroDivisionError("mine")), ZeroDivisionError, "mine"),
    "interrupt": (lambda: raising(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
    "empty": (lambda: iter(()), weightcast.MismatchError, '"a" is missing'),
    "missing": (lambda: iter(ZEROS[::2]), weightcast.MismatchError, '"b" is missing'),
    "unknown": (lambda: [*ZEROS, ("d", torch.ones(1))], weightcast.MismatchError, 'name "d"'),
    "repeated": (lambda: [*ZEROS, ZEROS[1]], weightcast.InvalidError, '"b" is given twice'),
    "shape": (lambda: [*ZEROS[:2], ("c", torch.ones(3))], weightcast.MismatchError, '"c"'),
    "no tensor": (lambda: [*ZEROS[:2], ("c", 1.5)], TypeError, "'c' is not a tensor"),
    "no pair": (lambda: iter([torch.ones(2)]), TypeError, "expected a pair"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_stream_that_fails_leaves_no_version(mistake):
    make, error, words = MISTAKES[mistake]
    with weightcast.Publisher("s", SPEC, slots=2) as pub:
        pub.publish(values(1).items())
        pub.publish(values(2))
        with pytest.raises(error, match=words):
            pub.publish(make())
        assert pub.version == 2
        assert_holds("s", values(2))
        # The spoilt slot is the next one, and nothing in it may be taken for up to date.
        assert pub.publish([("c", values(3)["c"])], only=["c"]) == 3
        assert_holds("s", {**values(2), "c": values(3)["c"]})


def test_only_keep_step_and_dtype_hold_for_a_stream(place):
    spec = {**SPEC, "count": TensorInfo((), "int64")}
    with weightcast.Publisher("s", spec, dtype=torch.bfloat16, memory=place.device) as pub:
        assert pub.tensors["a"] == TensorInfo((3, 50), "bfloat16")
        first = {**values(1), "count": torch.tensor(7)}
        with pytest.raises(weightcast.MismatchError, match='"b" is missing'):
            pub.publish([("a", first["a"])], only=["a"])  # a first version needs all
        pub.publish(first.items(), keep=True)
        pub.publish(values(2).items(), only=["b"], step=9)
        assert pub.kept == [1]
        floats = {name: value.bfloat16() for name, value in values(1).items()}
        assert_holds("s", {**first, **floats, "b": values(2)["b"].bfloat16()})
        with weightcast.Subscriber("s", device="cpu") as sub, sub.snapshot() as snapshot:
            assert (snapshot.version, snapshot.step) == (2, 9)


@pytest.mark.parametrize("shape", [(), (5,), (700, 401)])
def test_tied_names_may_come_once_or_alike(place, shape):
    tied = torch.zeros(shape)
    with weightcast.Publisher("s", {"a": tied, "b": tied}, memory=place.device) as pub:
        for names in ("a", "b", "ab", "ba"):
            value = torch.rand(shape)
            pub.publish((name, value.clone().to(place.device)) for name in names)
            assert_holds("s", {"a": value, "b": value})

        def differing():
            yield "a", tied
            tied.view(-1)[-1] = 1  # the same address proves nothing
            yield "b", tied

        with pytest.raises(weightcast.MismatchError, match='"a" and "b" were tied'):
            pub.publish(differing())
        assert_holds("s", {"a": value, "b": value})


def test_a_wrapped_modules_names_and_numpy_arrays_can_be_streamed():
    with weightcast.Publisher("s", {"module.w": TensorInfo((2,), np.int16)}) as pub:
        pub.publish(iter([("module._orig_mod.w", np.array([1, 2], np.int16))]))
        assert_holds("s", {"w": torch.tensor([1, 2], dtype=torch.int16)})
        with pytest.raises(weightcast.InvalidError, match="has no weights"):
            pub.publish()


def test_a_moving_average_refuses_a_stream():
    with weightcast.Publisher("s", values(1), ema_decay=0.5) as pub:
        with pytest.raises(weightcast.InvalidError, match="ema_decay"):
            pub.publish(values(1).items())
        assert pub.publish() == 1


def test_a_publish_from_within_the_stream_is_refused_and_harmless():
    with weightcast.Publisher("s", SPEC) as pub:

        def pairs():
            for pair in values(1).items():
                with pytest.raises(weightcast.InvalidError, match="a slot is claimed"):
                    pub.publish(values(2).items())
                yield pair

        assert pub.publish(pairs()) == 1
        assert_holds("s", values(1))
