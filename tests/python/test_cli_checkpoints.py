"""The weightcast command against the safetensors library, and on real checkpoints."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

BUILT = Path(__file__).parents[2] / "build" / "default" / "weightcast"
COMMAND = os.environ.get("TEST_COMMAND", str(BUILT))
DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 int16 int32 int64 "
    "uint8 uint16 uint32 uint64 bool complex64 "
    "float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def st():
    import safetensors.torch

    return safetensors.torch


@pytest.fixture(params=["distilbert/distilgpt2", "timm/resnet50.a1_in1k"])
def checkpoint(request):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(request.param, "model.safetensors")


def run(*words, status=0):
    done = subprocess.run([COMMAND, *words], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def serving(path, *options):
    words = [COMMAND, "serve", "policy", path, "--json", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())
        finally:
            server.terminate()
    assert server.returncode == 0


def serve_and_save(path, folder, *options):
    saved = folder / "saved.safetensors"
    with serving(path, *options) as served:
        assert json.loads(run("save", "policy", saved, "--json").stdout) == served | {
            "file": str(saved)
        }
    return saved


def assert_same_bits(torch, got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [each.reshape(-1).clone().view(torch.uint8) for each in (got[name], tensor)]
        assert torch.equal(*bits), name


def test_the_demo_delivers_a_real_checkpoint(st, checkpoint):
    report = json.loads(run("demo", checkpoint, "--actors", "3", "--versions=4", "--json").stdout)
    weights = st.load_file(checkpoint)
    assert report["tensors"] == len(weights)
    assert report["size_bytes"] == sum(tensor.nbytes for tensor in weights.values())
    assert report["versions"] == 4
    assert len(report["actors"]) == 3
    for actor in report["actors"]:
        assert 0 < actor["copy"]["median_ns"] <= actor["latency"]["median_ns"]


def test_serve_then_save_keeps_a_real_checkpoint(torch, st, checkpoint, tmp_path):
    saved = serve_and_save(checkpoint, tmp_path)
    assert_same_bits(torch, st.load_file(saved), st.load_file(checkpoint))
    saved.unlink()


def test_every_dtype_shape_and_name_that_the_library_writes(torch, st, tmp_path):
    torch.manual_seed(0)
    weights = {}
    for name in DTYPES.split():
        dtype = getattr(torch, name)
        noise = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize))
        weights[name] = noise.to(torch.uint8).view(dtype)
    weights["empty"] = torch.zeros(0, 4)
    weights["scalar"] = torch.tensor(383)
    weights["rank 8"] = torch.rand([2] * 8)
    weights['"quoted" \\ \n\t\x1b é層🙂 \u202e'] = torch.rand(1)
    path = tmp_path / "ours.safetensors"
    st.save_file(weights, path, metadata={"format": "pt", "note": '{"nested": "]"}\n'})

    saved = serve_and_save(path, tmp_path)
    assert_same_bits(torch, st.load_file(saved), weights)
    with st.safe_open(saved, "pt") as file:
        assert file.metadata() == {
            "format": "pt",
            "weightcast.version": "1",
            "weightcast.step": "0",
        }


def test_serve_rounds_as_pytorch_does(torch, st, tmp_path):
    torch.manual_seed(0)
    weights = {"w": torch.randn(1000), "count": torch.tensor(383)}
    st.save_file(weights, tmp_path / "float32.safetensors")
    saved = serve_and_save(tmp_path / "float32.safetensors", tmp_path, "--dtype", "bfloat16")
    assert_same_bits(torch, st.load_file(saved), weights | {"w": weights["w"].bfloat16()})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_bin_is_named(torch, tmp_path, zipped):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"w": torch.ones(3)}, path, _use_new_zipfile_serialization=zipped)
    assert "PyTorch .bin" in run("demo", path, status=1).stderr
