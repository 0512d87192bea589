"""Tiny random models of transformers, and what the library itself saves of them."""

import contextlib
import json
import subprocess
import sys
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import weightcast

# Each configuration takes those that it has. The sizes differ, so that a transposition shows.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "embed_dim", "out_hidden_size"], 24),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 20),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 10),
    **dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 3),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 8),
    **dict.fromkeys(["first_k_dense_replace", "n_group", "topk_group"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "num_experts_per_tok": 2,
    "max_position_embeddings": 32,
    "vocab_size": 50,
}


def _shrunk(config, **settings):
    known = config.to_dict()
    sizes = {key: size for key, size in SIZES.items() if isinstance(known.get(key), int)}
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    parts = {key: _shrunk(part).to_dict() for key, part in parts.items() if part is not None}
    return type(config)(**sizes | parts | settings)


def tiny(architecture, seed=0, **settings):
    """A model of that class, in which every float, down to each bias and norm, is random."""
    import transformers

    kind = getattr(transformers, architecture)
    torch.manual_seed(seed)
    return randomised(kind(_shrunk(kind.config_class(), **settings)).eval())


def randomised(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.2)
    return model


def with_lora(model, **settings):
    import peft

    settings = {"r": 4, "target_modules": ["q_proj", "o_proj"], **settings}
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings)).eval()


def saved(model, folder):
    """The tensors and the JSON files, by name, that `save_pretrained` writes."""
    from safetensors.torch import load_file

    model.save_pretrained(folder)
    (file,) = folder.glob("*.safetensors")
    return load_file(file), {p.name: json.loads(p.read_text()) for p in folder.glob("*.json")}


def published(name):
    """The tensors and the meta of a channel's newest version."""
    with weightcast.Subscriber(name) as subscriber, subscriber.snapshot() as snapshot:
        tensors = {key: torch.from_dlpack(view).cpu().clone() for key, view in snapshot.items()}
        return tensors, snapshot.meta


@contextlib.contextmanager
def served(name, folder):
    command = [sys.executable, "-m", "weightcast", "serve", name, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield
        finally:
            server.terminate()


class Allocations(TorchDispatchMode):
    """Finds the most bytes that the results of PyTorch's operations take at one time."""

    now = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(value):
            plain = (t for t in tree_leaves(value) if isinstance(t, torch.Tensor))
            return {
                getattr(t, "_local_tensor", t).untyped_storage() for t in plain if not t.is_meta
            }

        result = func(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
