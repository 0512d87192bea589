"""Feeds a language model's weights to an inference engine that stores them differently.

Like vLLM and SGLang, the engine fuses projections, slices them among its tensor-parallel ranks,
and takes weights through `load_weights(pairs of name and tensor)`. Each rank gets zero-copy views
of one version, and so reads only its own slices.

    python load_weights.py
"""

import multiprocessing
import os

import torch
from torch import nn
from torch.nn import functional as F

import weightcast

VOCABULARY, WIDTH, HEAD, RANKS = 50, 64, 16, 2
TOKENS = torch.arange(24) * 7 % VOCABULARY


def attend(*qkv):
    heads = (tensor.unflatten(1, (-1, HEAD)).transpose(0, 1) for tensor in qkv)
    return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)


class Model(nn.Module):
    """The learner's: one block, with attention and a gated MLP side by side."""

    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        for name in ("q", "k", "v", "o", "gate", "up", "down"):
            self.add_module(f"{name}_proj", nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        attention = self.o_proj(attend(self.q_proj(x), self.k_proj(x), self.v_proj(x)))
        mlp = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return (attention + mlp) @ self.embed_tokens.weight.T


class Engine:
    """One tensor-parallel rank. The ranks' logits add up to the model's."""

    def __init__(self, rank):
        part = WIDTH // RANKS
        self.embed = torch.empty(VOCABULARY, WIDTH)
        self.qkv, self.gate_up = torch.empty(3 * part, WIDTH), torch.empty(2 * part, WIDTH)
        self.o, self.down = torch.empty(WIDTH, part), torch.empty(WIDTH, part)
        mine, whole = slice(rank * part, (rank + 1) * part), slice(None)
        fused = (*self.qkv.chunk(3), *self.gate_up.chunk(2))
        # For each of the learner's tensors: where it goes, and which part of it.
        self.places = {
            "embed_tokens.weight": (self.embed, whole),
            "o_proj.weight": (self.o, (whole, mine)),
            "down_proj.weight": (self.down, (whole, mine)),
        }
        for name, rows in zip(("q", "k", "v", "gate", "up"), fused, strict=True):
            self.places[f"{name}_proj.weight"] = rows, mine

    def load_weights(self, weights):
        for name, tensor in weights:
            destination, part = self.places[name]
            destination.copy_(tensor[part])

    def logits(self, tokens):
        x = self.embed[tokens]
        gate, up = (x @ self.gate_up.T).chunk(2, 1)
        attention = attend(*(x @ self.qkv.T).chunk(3, 1)) @ self.o.T
        return (attention + (F.silu(gate) * up) @ self.down.T) @ self.embed.T


def serve(name, rank, learner):
    engine = Engine(rank)
    with weightcast.Subscriber(name) as subscriber:
        try:
            while subscriber.wait():
                with subscriber.snapshot() as snapshot:
                    engine.load_weights((k, torch.from_dlpack(v)) for k, v in snapshot.items())
                learner.send(engine.logits(TOKENS).numpy())
        except weightcast.PublisherLostError:
            pass  # the learner has finished


def main():
    torch.manual_seed(0)
    name, model, ranks = f"language-model-{os.getpid()}", Model(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    context = multiprocessing.get_context("spawn")
    with weightcast.Publisher(name, model) as publisher:
        for rank in range(RANKS):
            ours, theirs = context.Pipe(duplex=False)
            context.Process(target=serve, args=(name, rank, theirs)).start()
            theirs.close()
            ranks.append(ours)
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(TOKENS)[:-1], TOKENS[1:]).backward()
            optimizer.step()
            version = publisher.publish()
            # Hearing from every rank before the next publish keeps them on one version.
            logits = sum(torch.from_numpy(rank.recv()) for rank in ranks)
            torch.testing.assert_close(logits, model(TOKENS), atol=1e-4, rtol=1e-4)
            loss = F.cross_entropy(logits[:-1], TOKENS[1:])
            print(f"version {version}: the engine agrees with the learner, at loss {loss:.3f}")


if __name__ == "__main__":
    main()
