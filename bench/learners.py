"""Learners whose real training steps give the versions that patches are measured on."""

import itertools
from pathlib import Path

import torch

import networks

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "docs/internals/architecture.md"
TOKENS_PER_STEP = 64
LEARNING_RATE = 8.5e-6  # which changes about 1.5% of that model's elements in a step
WARM_UP = 12  # steps, since AdamW's first ones move every weight by the whole learning rate


class Learner:
    """Trains a model in float32 with AdamW. It is published as `dtype`, or else as it is."""

    dtype = only = None

    def __init__(self, model, learning_rate):
        self.model = model
        self.weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
        self.optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
        for _ in range(WARM_UP):
            self.learn()

    def learn(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def published(self):
        return {name: t.to(self.dtype, copy=True) for name, t in self.weights.items()}


class LanguageModel(Learner):
    """Learns a page of the manual.

    A checkpoint's weights all lie in the middle of their bfloat16 cells, so at first hardly any
    crosses into the next cell. They are spread over their cells here, as they are in a long run.
    """

    dtype = torch.bfloat16

    def __init__(self, checkpoint=None, learning_rate=LEARNING_RATE):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        checkpoint = checkpoint or LANGUAGE_MODEL
        model = AutoModelForCausalLM.from_pretrained(checkpoint).float()
        for weights in model.parameters():
            bits = weights.detach().view(torch.int32)
            bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (weights != 0)
        tokens = AutoTokenizer.from_pretrained(checkpoint)(TEXT.read_text(), return_tensors="pt")
        self.batches = itertools.cycle(tokens.input_ids.split(TOKENS_PER_STEP, dim=1)[:-1])
        super().__init__(model, learning_rate)

    def loss(self):
        batch = next(self.batches)
        return self.model(batch, labels=batch).loss


class Policy(Learner):
    """Learns to imitate another policy, at the learning rate that is usual for PPO."""

    def __init__(self):
        torch.manual_seed(0)
        self.teacher = networks.policy().requires_grad_(False)
        super().__init__(networks.policy(), 3e-4)

    def loss(self):
        observations = torch.randn(256, self.model[0].in_features)
        actions = torch.normal(self.teacher(observations), 1.0)
        return torch.nn.functional.mse_loss(self.model(observations), actions)
