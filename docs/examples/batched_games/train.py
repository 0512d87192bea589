"""Serves a PyTorch policy to games written in C, while a learner improves it.

    games --"act"--> batcher --> server <-- channel <-- learner <-- batcher <--"learn"-- games

Usage: python train.py ./game
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys

import torch
from torch.distributions import Categorical

import weightcast

GAMES = 4
CARDS, PICK = {"cards": (4, torch.float32)}, {"pick": ((), torch.int64)}


def make_policy():
    torch.set_num_threads(1)
    return torch.nn.Linear(4, 4)


def batches(batcher, done):
    while not done.is_set():
        with contextlib.suppress(weightcast.TimeoutError), batcher.next(timeout=0.1) as batch:
            yield batch, {key: torch.from_dlpack(view) for key, view in batch.inputs.items()}


@torch.no_grad()
def serve(name, done):
    policy = make_policy()
    act = weightcast.Label(CARDS, PICK | {"version": ((), torch.int64)}, batch_size=GAMES)
    with (
        weightcast.Subscriber(f"{name}-weights", policy) as weights,
        weightcast.Batcher(f"{name}-policy", {"act": act}) as batcher,
    ):
        for batch, inputs in batches(batcher, done):
            version = weights.pull()
            picks = Categorical(logits=policy(inputs["cards"])).sample()
            batch.reply({"pick": picks, "version": torch.full_like(picks, version)})


def learn(name, done):
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    moves = weightcast.Label(CARDS | PICK | {"reward": ((), torch.float32)}, {}, batch_size=GAMES)
    with (
        weightcast.Publisher(f"{name}-weights", policy) as weights,
        weightcast.Batcher(f"{name}-learner", {"learn": moves}) as batcher,
    ):
        weights.publish()
        for step, (batch, inputs) in enumerate(batches(batcher, done), 1):
            chances = Categorical(logits=policy(inputs["cards"])).log_prob(inputs["pick"])
            (chances * (0.5 - inputs["reward"])).sum().backward()
            batch.reply()  # only now, since the next games overwrite the inputs
            if step % 8 == 0:
                optimizer.step()
                optimizer.zero_grad()
                weights.publish()


def main(game):
    name = f"cards-{os.getpid()}"
    context = multiprocessing.get_context("fork")
    done = context.Event()
    models = [context.Process(target=job, args=(name, done)) for job in (serve, learn)]
    for model in models:
        model.start()
    try:
        command = [game, f"{name}-policy", f"{name}-learner"]
        games = [subprocess.Popen([*command, str(seed)]) for seed in range(GAMES)]
        statuses = [process.wait() for process in games]
    finally:
        done.set()
        for model in models:
            model.join()
    return any(statuses) or any(model.exitcode for model in models)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
