"""The weightcast command against the safetensors library, and on real checkpoints."""

import contextlib
import json
import os
import pty
import re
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
def serving(path, *options, stderr=None):
    words = [COMMAND, "serve", "policy", path, "--json", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=stderr) as server:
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


def load_pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.lm_head.weight is model.get_input_embeddings().weight
    return model


def test_a_tied_model_in_shards_goes_through_serve_and_save_bit_for_bit(torch, tmp_path):
    from transformers import AutoModelForCausalLM

    import weightcast

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
    shards, new = tmp_path / "shards", tmp_path / "new"
    model.save_pretrained(shards, max_shard_size="50MB")
    assert len(list(shards.glob("*.safetensors"))) > 2
    with serving(shards):
        run("save", "policy", f"{new}/")
    for name in ("config.json", "generation_config.json"):
        assert (new / name).read_text() == (shards / name).read_text()
    assert_same_bits(torch, load_pretrained(new).state_dict(), model.state_dict())

    # A learner's weights, with the tie under both names, replace the shards.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()
    with weightcast.Publisher("learner", model, slots=1) as publisher:
        publisher.publish()
        run("save", "learner", shards)
    assert [path.name for path in shards.glob("*safetensors*")] == ["model.safetensors"]
    assert_same_bits(torch, load_pretrained(shards).state_dict(), model.state_dict())
    for path in tmp_path.glob("*/*.safetensors"):
        path.unlink()


def llama(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).to(dtype)


def save(weights, path, status=0):
    import weightcast

    with weightcast.Publisher("learner", weights) as publisher:
        publisher.publish()
        return run("save", "learner", path, status=status)


@pytest.mark.parametrize("name", ["", "model.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("old,new", [("float16", "float32"), ("float32", "bfloat16")])
def test_the_saved_bits_load_from_a_folder_that_had_another_dtype(torch, tmp_path, name, old, new):
    llama(getattr(torch, old)).save_pretrained(tmp_path, max_shard_size="2KB")
    learner = llama(getattr(torch, new))
    learner.model.norm.weight.data[0] = 1e5
    save(learner, tmp_path / name)
    assert_same_bits(torch, load_pretrained(tmp_path).state_dict(), learner.state_dict())


def test_an_adapter_replaces_another_only_with_its_configuration(torch, tmp_path):
    import peft

    def adapted(rank):
        settings = peft.LoraConfig(r=rank, target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(torch.float32), settings)

    def load(folder):
        model = peft.PeftModel.from_pretrained(llama(torch.float32), folder)
        return peft.get_peft_model_state_dict(model)

    old, new = tmp_path / "old", tmp_path / "new"
    adapted(2).save_pretrained(old)
    adapted(4).save_pretrained(new)
    before = load(old)
    assert "the folder's adapter" in save(load(new), old, status=1).stderr
    assert_same_bits(torch, load(old), before)
    with serving(new):
        run("save", "policy", old)
    assert_same_bits(torch, load(old), load(new))


def test_serve_takes_the_weights_that_transformers_takes(torch, st, tmp_path):
    average, folder = llama(torch.float32), tmp_path / "model"
    llama(torch.float32).save_pretrained(folder)
    average.save_pretrained(folder, variant="ema", max_shard_size="2KB")
    with serving(folder / "model.safetensors.index.ema.json"):
        run("save", "policy", f"{tmp_path}/ema/")
    assert_same_bits(torch, load_pretrained(tmp_path / "ema").state_dict(), average.state_dict())

    (tmp_path / "ema/model.safetensors").rename(folder / "named.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "named.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    with serving(folder):
        assert "transformers_weights" in run("save", "policy", folder, status=1).stderr
        run("save", "policy", f"{tmp_path}/copy/")
    for each in (folder, tmp_path / "copy"):
        assert_same_bits(torch, load_pretrained(each).state_dict(), average.state_dict())


def test_a_folder_in_the_hubs_cache_is_served(st, checkpoint):
    with serving(Path(checkpoint).parent) as served, st.safe_open(checkpoint, "pt") as file:
        assert served["tensors"] == len(file.keys())


def test_progress_is_shown_on_a_terminal_and_then_erased(torch, st, tmp_path):
    st.save_file({name: torch.ones(1 << 18) for name in "abcd"}, tmp_path / "model.safetensors")
    screen, terminal = pty.openpty()
    with serving(tmp_path, stderr=terminal):
        words = [COMMAND, "save", "policy", tmp_path]
        subprocess.run(words, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = ""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # at its end
        while text := file.read(4096):
            shown += text.decode()
    for verb in ("reading", "writing"):
        percents = [int(number) for number in re.findall(rf"{verb}: (\d+)% of 4.19 MB", shown)]
        assert percents == sorted(percents)
        assert {0, 25, 50, 75, 100} <= set(percents)
    assert shown.endswith("\r\x1b[K")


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
            "note": '{"nested": "]"}\n',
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
