"""Teaches SmolLM2 to like blue with TRL's GRPO, while a vLLM server generates.

The import of `GRPOTrainer` is the only line that knows of weightcast. Start the server as
docs/guides/trl.md shows, with `--dtype float32`: bfloat16 would round away these few small steps.
With --lora only an adapter learns.

    python trl_grpo.py [--lora] [--steps 6] [--url http://127.0.0.1:8000]
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from weightcast.compat.trl import GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Dataset.from_dict({"prompt": ["My favorite color is"]})


def likes_blue(completions, **_):
    return [float("blue" in text) for text in completions]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()

    config = GRPOConfig(
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=arguments.url,
        max_steps=arguments.steps,
        learning_rate=3e-4 if arguments.lora else 3e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=32,
        max_completion_length=3,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    lora = LoraConfig(lora_alpha=32, target_modules="all-linear") if arguments.lora else None
    trainer = GRPOTrainer(MODEL, likes_blue, config, train_dataset=PROMPTS, peft_config=lora)
    trainer.train()

    for entry in trainer.state.log_history[:-1]:  # the last is a summary
        gap = entry["sampling/sampling_logp_difference/mean"]
        print(f"step {entry['step']}: reward {entry['reward']:.2f}, gap {gap:.4f}")


if __name__ == "__main__":
    main()
