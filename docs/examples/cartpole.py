"""A learner and two actor processes solve CartPole with REINFORCE.

Weights reach the actors through weightcast alone, and their episodes come back through pipes.

    python cartpole.py [SEED]
"""

import multiprocessing
import os
import sys

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical

import weightcast

ACTORS, GAMES, DISCOUNT, SOLVED = 2, 16, 0.99, 475


def make_policy():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))


@torch.no_grad()
def play(policy, games):
    """Plays one episode of each game. Gives every step's observation, action and return."""
    observation = torch.from_numpy(games.reset()[0])
    steps, playing = [], torch.ones(GAMES, dtype=torch.bool)
    while playing.any():
        action = torch.multinomial(policy(observation).softmax(1), 1)[:, 0]
        steps.append((observation, action, playing))
        following, _, fell, timed_out, _ = games.step(action.numpy())
        observation = torch.from_numpy(following)
        playing = playing & ~torch.from_numpy(fell | timed_out)
    observations, actions, played = map(torch.stack, zip(*steps, strict=True))
    steps_left = played.flip(0).cumsum(0).flip(0)  # each is a reward of 1
    returns = (1 - DISCOUNT**steps_left) / (1 - DISCOUNT)
    return [column[played].numpy() for column in (observations, actions, returns)]


def act(name, seed, learner):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    games = gymnasium.make_vec("CartPole-v1", GAMES)
    games.reset(seed=seed)
    policy = make_policy()
    with weightcast.Subscriber(name, policy) as subscriber:
        for _ in subscriber.follow(wait=True):
            learner.send(play(policy, games))


def learn(policy, publisher, actors):
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for _ in range(300):
        version = publisher.publish()
        batches = [map(torch.from_numpy, actor.recv()) for actor in actors]
        observations, actions, returns = map(torch.cat, zip(*batches, strict=True))
        score = len(actions) / (ACTORS * GAMES)
        print(f"version {version}: episodes last {score:.0f} steps", flush=True)
        if score >= SOLVED:
            return True
        advantages = (returns - returns.mean()) / returns.std()
        loss = -(Categorical(logits=policy(observations)).log_prob(actions) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return False


def main(seed=0):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    name, policy, actors = f"cartpole-{os.getpid()}", make_policy(), []
    context = multiprocessing.get_context("spawn")
    with weightcast.Publisher(name, policy) as publisher:
        for number in range(1, ACTORS + 1):
            ours, theirs = context.Pipe(duplex=False)
            context.Process(target=act, args=(name, seed + number, theirs)).start()
            theirs.close()
            actors.append(ours)
        if not learn(policy, publisher, actors):
            sys.exit("not solved")
    print("solved")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
