"""`compat.transformers`, against the plain publisher and subscriber, which use the model's own
names and send no configuration. The tensors are small, so the copies hide nothing."""

import os
from collections.abc import Iterator

import torch
import transformers

import weightcast
from cases import Row
from turns import Action, measure
from weightcast.compat import transformers as compat

NAME = f"bench-checkpoint-names-{os.getpid()}"
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def classifier() -> torch.nn.Module:
    return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000, **SIZES))


def fused_experts() -> torch.nn.Module:
    """Its checkpoint has 2,304 tensors of experts, which the model holds in 48."""
    experts = {"num_hidden_layers": 24, "num_experts": 32, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(vocab_size=256, **experts, **SIZES)
    return transformers.Qwen3MoeForCausalLM(config)


def compare(case: str, ours: Action, plain: Action, rounds: int) -> Row:
    times = measure({"ours": ours, "plain": plain}, rounds)
    return Row(f"`compat.transformers`: {case}", times["ours"], "The plain classes", times["plain"])


def of_a_classifier(rounds: int) -> Iterator[Row]:
    model, actor, only = classifier(), classifier(), ["classifier.bias"]
    with (
        compat.Publisher(NAME, model) as ours,
        weightcast.Publisher(f"{NAME}-plain", model) as plain,
        compat.Subscriber(NAME, actor) as subscriber,
    ):
        yield compare("a publish of a ViT with 1,000 labels", ours.publish, plain.publish, rounds)
        model.get_parameter(only[0]).data.add_(1)
        calls = lambda: ours.publish(only=only), lambda: plain.publish(only=only)
        row = compare("a publish of one tensor of that ViT", *calls, rounds)
        subscriber.pull()
    torch.testing.assert_close(actor.state_dict(), model.state_dict(), rtol=0, atol=0)
    yield row


def of_fused_experts(rounds: int) -> Row:
    model, actor = fused_experts(), fused_experts()
    with (
        compat.Publisher(NAME, model) as ours,
        compat.Subscriber(NAME, actor) as our_reader,
        weightcast.Publisher(f"{NAME}-plain", model) as plain,
        weightcast.Subscriber(plain.name, fused_experts()) as plain_reader,
    ):
        row = compare(
            "a publish and a pull of fused experts",
            lambda: (ours.publish(), our_reader.pull()),
            lambda: (plain.publish(), plain_reader.pull()),
            rounds,
        )
    torch.testing.assert_close(actor.state_dict(), model.state_dict(), rtol=0, atol=0)
    return row


def rows(rounds: int) -> Iterator[Row]:
    yield from of_a_classifier(rounds)
    yield of_fused_experts(rounds)
