"""Tensors as users have them: every dtype, any strides, odd kinds and other frameworks."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import weightcast
from support import assert_same
from weightcast import Publisher, Subscriber

DTYPES = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 int16 int32 int64
uint8 uint16 uint32 uint64 bool complex64 complex128 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2""".split()  # noqa: SIM905


@pytest.fixture(autouse=True, params=["exchange API", "capsules"])
def way_in(request, monkeypatch):
    """Every case again as older PyTorch has it."""
    if request.param == "capsules":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)


def transfer(name, source, destination, **options):
    with Publisher(name, source, **options) as pub, Subscriber(name, destination) as sub:
        pub.publish()
        sub.pull()
    return destination


def zeros_like(tensors):
    return {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in tensors.items()}


def test_every_dtype_by_copy_and_by_view(name):
    source = {}
    dtypes = [dtype for dtype in DTYPES if torch.__version__ >= "2.10" or "_e" not in dtype]
    for dtype in dtypes:
        noise = torch.randint(2 if dtype == "bool" else 256, (48,), dtype=torch.uint8)
        source[dtype] = noise.view(getattr(torch, dtype))[:3]
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        sub.pull(copied := zeros_like(source))
        assert_same(copied, source)
        assert_same({key: torch.from_dlpack(view) for key, view in sub.snapshot().items()}, source)
        assert [info.dtype for info in sub.tensors.values()] == dtypes


@pytest.mark.parametrize(
    ("spelling", "stored"),
    [("bf16", "bfloat16"), ("BF16", "bfloat16"), ("fp16", "float16"), ("half", "float16")],
)
def test_the_usual_spellings_are_accepted(name, spelling, stored):
    with (
        Publisher(name, {"w": torch.ones(2)}, dtype=spelling, memory="CPU") as pub,
        weightcast.Pool(name + "-pool", {"w": (2, spelling)}) as pool,
    ):
        assert pub.tensors["w"].dtype == pool.tensors["w"].dtype == stored


def test_a_gpu_may_be_named_in_capitals(name, gpu_for_slots):
    with Publisher(name, {"w": np.ones(2)}, memory=gpu_for_slots.upper()), Subscriber(name) as sub:
        assert sub.transport.device == "cuda:0"


def test_numpy_takes_a_view_for_its_values(name):
    source = {"w": torch.arange(6.0).view(2, 3), "narrow": torch.ones(2).bfloat16()}
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        snapshot = sub.snapshot()
        array = np.asarray(snapshot["w"])
        assert (array.tolist(), array.flags.writeable) == (source["w"].tolist(), False)
        assert np.shares_memory(array, np.from_dlpack(snapshot["w"]))
        assert np.array(snapshot["w"]).flags.writeable
        assert np.asarray(snapshot["w"], np.int8).tolist() == [[0, 1, 2], [3, 4, 5]]
        with pytest.raises(weightcast.InvalidTypeError, match=r"bfloat16.*torch\.from_dlpack"):
            np.asarray(snapshot["narrow"])
    with weightcast.Pool(name + "-pool", {"w": (2, "int8")}) as pool, pool.acquire() as buffers:
        np.asarray(buffers["w"])[:] = 7
        assert np.from_dlpack(buffers["w"]).tolist() == [7, 7]


def test_the_error_for_a_wrong_name_offers_the_nearest(name):
    names = [f"{net}.layers.{i}.{key}" for net in "ab" for i in range(12) for key in ("w", "bias")]
    source = {key: torch.ones(2) for key in names}
    offer = r"nearest name is .b\.layers\.11\.bias.$"
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        with pytest.raises(weightcast.MismatchError, match=offer):
            pub.publish(only=["b.layer.11.bais"])
        with pytest.raises(weightcast.MismatchError, match=offer):
            Subscriber(name, {"layers.11.b_ias": torch.ones(2)}, prefix="b.", subset=True)
        snapshot = sub.snapshot()
        with pytest.raises(KeyError, match=offer):
            snapshot["b.layers.11.biases"]
        assert ("b" in snapshot, snapshot.get("b")) == (False, None)
        assert snapshot.get(names[0]).shape == (2,)
    with weightcast.Pool(name + "-pool", source) as pool, pytest.raises(KeyError, match=offer):
        pool.acquire()["b.layers.11.biases"]


LAYOUTS = {
    "transposed": lambda: torch.randn(5, 3).t(),
    "every other": lambda: torch.randn(3, 10)[:, ::2],
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "unaligned slice": lambda: torch.randn(100).half()[3:],
    "0-dim": lambda: torch.randn(()),
    "empty": lambda: torch.randn(3, 0, 2),
    "rank 8": lambda: torch.randn([2] * 8).permute(*range(7, -1, -1)),
    "parameter": lambda: torch.nn.Parameter(torch.randn(3)),
    "inference": torch.inference_mode()(lambda: torch.randn(3)),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_values_arrive_by_index(name, make):
    source, destination = {"w": make()}, {"w": make()}
    place = destination["w"].data_ptr(), destination["w"].stride()
    assert_same(transfer(name, source, zeros_like(source)), source)
    assert_same(transfer(name, {"w": source["w"].detach().contiguous()}, destination), source)
    assert (destination["w"].data_ptr(), destination["w"].stride()) == place


def test_an_expanded_source(name):
    source = {"w": torch.arange(3.0).expand(4, 3)}
    assert_same(transfer(name, source, zeros_like(source)), source)


@pytest.mark.parametrize(
    "dtype", [torch.float16, "float16", np.float16, np.dtype("float16")], ids=repr
)
def test_floats_are_stored_narrower_and_integers_exactly(name, dtype):
    source = {"w": torch.randn(100), "count": torch.tensor(2049)}
    expected = {"w": source["w"].half().float(), "count": source["count"]}
    assert_same(transfer(name, source, zeros_like(source), dtype=dtype), expected)


def test_a_pull_rounds_as_pytorch_does(name):
    source = {"w": torch.randn(1000)}
    expected = {"w": source["w"].bfloat16()}
    assert_same(transfer(name, source, zeros_like(expected)), expected)


LAZY = {
    "conjugated": lambda z: z.conj(),
    "negated": lambda z: z.conj().imag,
    "negated and dense": lambda z: z.real.contiguous()._neg_view(),
}


@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_a_lazy_view_is_resolved_as_a_source_and_refused_as_a_destination(name, lazy):
    source = {"w": lazy(torch.randn(4, dtype=torch.complex64))}
    assert torch.equal(transfer(name, source, zeros_like(source))["w"], source["w"])
    with pytest.raises(weightcast.InvalidError, match=r"'w'.*lazily"):
        transfer(name, zeros_like(source), source)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("part", [lambda z: z, torch.imag], ids=["whole", "imaginary part"])
def test_a_tensor_that_turns_lazy_in_place(name, part, size):
    z = torch.randn(size, dtype=torch.complex64)
    source = {"w": part(z).detach()}
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        source["w"].data = part(z.conj())
        pub.publish()
        assert torch.equal(torch.from_dlpack(sub.snapshot()["w"]), part(z.conj()))


def freed():
    tensor = torch.ones(100)[50:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    """As DTensor and quantised weights are made."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,), (1,), storage_offset=2)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError


UNUSABLE = {
    "meta": (lambda: torch.ones(3, device="meta"), "meta device"),
    "sparse": (lambda: torch.eye(3).to_sparse(), "sparse"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "nested"),
    "lazy": (torch.nn.UninitializedParameter, "uninitialised"),
    "freed": (freed, "no memory of its own"),
    "wrapper": (Wrapper, "no memory of its own"),
    "rank 9": (lambda: torch.ones([1] * 9), "more than 8 dimensions"),
    "complex32": (lambda: torch.ones(4).half().view(torch.complex32), "dtype"),
    "number": (lambda: 1.5, "not a tensor"),
    "strings": (lambda: np.array(["a"]), "cannot be used"),
    "big-endian": (lambda: np.ones(3, ">f4"), "byte order"),
}


@pytest.mark.parametrize(("make", "reason"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_value_is_named(name, make, reason):
    good = {"fine": torch.ones(3), "odd": torch.ones(3)}
    bad = {"fine": torch.zeros(3), "odd": make()}
    refused = pytest.raises(weightcast.InvalidError, match=f"'odd'.*{reason}")
    with refused:
        Publisher(name, bad)
    with Publisher(name, good) as pub, Subscriber(name) as sub:
        with refused:
            pub.publish(bad)
        assert pub.publish() == 1
        with refused:
            sub.pull(bad)
    assert not bad["fine"].any()


@pytest.mark.parametrize(
    ("other", "culprit"),
    [
        ({"renamed": torch.zeros(3)}, "renamed|second"),
        ({}, "second"),
        ({"second": torch.zeros(3, 1)}, "second"),
        ({"second": torch.zeros(3, dtype=torch.int32)}, "second"),
        ({"second": torch.zeros(3), "extra": torch.zeros(1)}, "extra"),
    ],
    ids=["renamed", "missing", "shape", "dtype", "extra"],
)
def test_a_mismatch_is_named_and_changes_nothing(name, other, culprit):
    wrong = {"first": torch.zeros(3), **other}
    refused = pytest.raises(weightcast.MismatchError, match=culprit)
    with Publisher(name, {"first": torch.ones(3), "second": torch.ones(3)}) as pub:
        pub.publish()
        with refused:
            pub.publish(wrong)
        with refused:
            Subscriber(name, wrong)
        with Subscriber(name) as sub, refused:
            sub.pull(wrong)
        assert pub.version == 1
    assert not wrong["first"].any()


def test_tied_names(name):
    tied = dict.fromkeys(["embedding", "head"], torch.randn(4))
    separate = {key: torch.randn(4) for key in tied}
    assert_same(transfer(name, tied, zeros_like(tied)), tied)
    with Publisher(name, tied) as pub, pytest.raises(weightcast.MismatchError, match="head"):
        pub.publish(separate)
    with pytest.raises(weightcast.MismatchError, match="tied in the destination"):
        transfer(name, separate, tied)


def test_a_pull_fails_a_backward_pass_through_the_old_values(name):
    weight = torch.ones(3, requires_grad=True)
    with Publisher(name, {"w": torch.zeros(3)}) as pub:
        pub.publish()
        loss = weight.square().sum()
        with Subscriber(name, {"w": weight}) as sub:
            loss.backward(retain_graph=True)
            sub.pull()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            loss = weight.square().sum()
            sub.pull()
            loss.backward()


def test_a_pull_raises_the_version_of_each_pytorch_tensor_among_others(name):
    source = {str(i): torch.randn(3) for i in range(50)}
    weights = {key: torch.zeros(3) if int(key) % 3 else np.zeros(3, "f") for key in source}
    tracked = [tensor for tensor in weights.values() if isinstance(tensor, torch.Tensor)]
    with Publisher(name, source) as pub, Subscriber(name, weights) as sub:
        for version in 1, 2:
            pub.publish()
            sub.pull()
            assert {tensor._version for tensor in tracked} == {version}
    assert {tensor._version for tensor in source.values()} == {0}


def test_tensors_that_were_given_new_parts_between_pulls(name):
    source = {"deep": torch.randn([2] * 7), "flat": torch.randn(5)}
    weights = zeros_like(source)
    with Publisher(name, source) as pub, Subscriber(name, weights) as sub:
        for _ in range(3):
            for tensor in weights.values():
                torch.utils.swap_tensors(tensor, torch.zeros_like(tensor))
            pub.publish()
            sub.pull()
            assert_same(weights, source)


def test_numpy(name):
    source = {"reversed": np.arange(12.0).reshape(3, 4)[::-1].T, "frozen": np.arange(3)}
    source["frozen"].flags.writeable = False
    arrived = transfer(name, source, {key: np.zeros_like(value) for key, value in source.items()})
    np.testing.assert_equal(arrived, source)
    with pytest.raises(weightcast.InvalidError, match=r"'frozen'.*read-?only"):
        transfer(name, arrived, source)


@pytest.mark.heavy
def test_jax_arrays_are_sources_only(name):
    import jax.numpy as jnp

    source = {"w": jnp.arange(4, dtype=jnp.bfloat16)}
    assert transfer(name, source, {"w": torch.zeros(4)}, dtype=jnp.float32)["w"].tolist() == [
        0,
        1,
        2,
        3,
    ]
    with pytest.raises(weightcast.InvalidError, match=r"'w'.*read-only"):
        transfer(name, source, source)


def test_views_outlive_everything_and_are_read_only(name):
    with Publisher(name, {"w": torch.arange(4.0)}) as pub, Subscriber(name) as sub:
        pub.publish()
        with sub.snapshot() as snapshot:
            tensor, array = torch.from_dlpack(snapshot["w"]), np.from_dlpack(snapshot["w"])
            copy = np.from_dlpack(snapshot["w"], copy=True)
            for destination in (snapshot["w"], tensor, array):
                with pytest.raises(weightcast.InvalidError, match="read-only"):
                    sub.pull({"w": destination})
    del pub, sub, snapshot, destination
    copy += 1
    assert tensor.tolist() == array.tolist() == (copy - 1).tolist() == [0, 1, 2, 3]


def test_a_snapshot_can_be_published(name):
    source = {"größe\n": torch.randn(5)}
    with Publisher(name, source) as pub, Subscriber(name) as sub:
        pub.publish()
        assert_same(transfer(f"{name}-again", sub.snapshot(), zeros_like(source)), source)


def test_the_package_imports_no_framework():
    code = "import sys, weightcast; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}, {"ema_decay": 0.5}])
def test_host_tensors_may_lie_at_any_address_as_a_mapped_checkpoints_do(name, options):
    def at_odd_address(values):
        raw = bytearray(b"x" + values.numpy().tobytes())
        return torch.frombuffer(raw, dtype=values.dtype, offset=1)

    values = {"w": torch.arange(999.0), "d": torch.arange(99.0).double()}
    source = {key: at_odd_address(tensor) for key, tensor in values.items()}
    destination = {key: at_odd_address(tensor * 0) for key, tensor in values.items()}
    assert_same(transfer(name, source, destination, **options), values)
