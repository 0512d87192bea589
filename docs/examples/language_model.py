"""Teaches SmolLM2 to like blue by policy gradients: vLLM generates, a Hugging Face model learns.

With --lora only adapters learn. The publisher then merges them into copies of the base weights, one
layer at a time, so the learner's model is not changed and no second model is ever in memory.

    python language_model.py [--lora] [--steps 8]
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from weightcast.compat.transformers import Publisher
from weightcast.compat.vllm import Updater

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "My favorite color is"
SAMPLING = SamplingParams(n=32, max_tokens=3, logprobs=0)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))


def learn(model, optimizer, result):
    """One step of REINFORCE. Returns the mean reward, and how far vLLM is from the learner."""
    prompt, answers = result.prompt_token_ids, result.outputs
    width = max(len(answer.token_ids) for answer in answers)

    def padded(rows):
        return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows])

    tokens = padded(answer.token_ids for answer in answers)
    mask = padded([1] * len(answer.token_ids) for answer in answers)
    sampled = padded(
        [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        for answer in answers
    )
    inputs = torch.cat([torch.tensor(prompt).expand(len(answers), -1), tokens[:, :-1]], 1)
    logits = model(inputs, logits_to_keep=width).logits
    logprobs = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0] * mask

    rewards = torch.tensor([float("blue" in answer.text.lower()) for answer in answers])
    (-(rewards - rewards.mean()) * logprobs.sum(1)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return rewards.mean(), (logprobs.detach() - sampled).abs().sum() / mask.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    name = f"language-model-{os.getpid()}"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if arguments.lora:
        model = with_lora(model)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(learning, lr=3e-4 if arguments.lora else 3e-5)

    llm = LLM(
        MODEL,
        weight_transfer_config={"backend": "weightcast"},
        dtype="float32",  # bfloat16 would round away much of a few small steps
        enforce_eager=True,  # this and the next two make it start quickly on a small machine
        max_model_len=256,
        kv_cache_memory_bytes=128 << 20,
    )
    with Publisher(name, model) as publisher, Updater(llm, name) as updater:
        for _ in range(arguments.steps):
            version = updater.update(at_least=publisher.publish())
            (result,) = llm.generate(PROMPT, SAMPLING, use_tqdm=False)
            reward, gap = learn(model, optimizer, result)
            print(f"version {version}: reward {reward:.2f}, log-probabilities differ by {gap:.4f}")


if __name__ == "__main__":
    main()
