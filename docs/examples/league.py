"""A self-play league learns Nim: take one to three stones, and whoever takes the last one wins.

The learner keeps every tenth version. Actor processes play the newest against those, and an
evaluator, whose role keeps the learner from waiting for it, plays it against the first.

    python league.py
"""

import multiprocessing
import os
import random

import torch
from torch import nn

import weightcast

ACTORS, GAMES, STONES, VERSIONS, LEAGUE = 2, 256, 11, 60, 4


def make_policy():
    policy = nn.Embedding(STONES + 1, 3)  # for each pile, the logit of each move
    nn.init.zeros_(policy.weight)
    return policy


@torch.no_grad()
def play(policy, opponent):
    """Gives the pile, the choice and the game's outcome for each of the policy's moves, and the
    share of games that it won."""
    piles, outcomes, moves = torch.randint(5, STONES + 1, (GAMES,)), torch.zeros(GAMES), []
    while piles.any():
        for player, reward in (policy, 1.0), (opponent, -1.0):
            choices, playing = torch.multinomial(player(piles).softmax(1), 1)[:, 0], piles > 0
            if player is policy:
                moves.append((piles, choices, playing))
            piles = (piles - choices - 1).clamp(min=0)
            outcomes[playing & (piles == 0)] = reward
    seen, chosen, played = map(torch.stack, zip(*moves, strict=True))
    columns = seen, chosen, outcomes.expand_as(seen)
    return [column[played].numpy() for column in columns], (outcomes > 0).float().mean().item()


def act(name, seed, learner):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    random.seed(seed)
    policy, opponent = make_policy(), make_policy()
    with weightcast.Subscriber(name, policy) as subscriber:
        for _ in subscriber.follow(wait=True):
            rival = subscriber.pull(opponent, version=random.choice(subscriber.kept))
            learner.send((rival, opponent.weight.sum().item(), play(policy, opponent)[0]))


def evaluate(name):
    torch.set_num_threads(1)
    policy = make_policy()
    with weightcast.Subscriber(name, policy, role="evaluator") as subscriber:
        first = subscriber.read(policy, version=subscriber.kept[0])
        for version in subscriber.follow(wait=True):
            wins = play(policy, first)[1]
            last = f"version {version} wins {wins:.0%} against the first"
    print(last)


def learn(policy, publisher, actors):
    optimizer, sums = torch.optim.Adam(policy.parameters(), lr=0.2), {}
    for step in range(VERSIONS):
        sums[publisher.version] = policy.weight.sum().item()
        rivals, their_sums, batches = zip(*(actor.recv() for actor in actors), strict=True)
        assert list(their_sums) == [sums[rival] for rival in rivals]
        print(f"version {publisher.version} played {rivals} of the league {publisher.kept}")
        piles, choices, outcomes = (
            torch.cat([*map(torch.from_numpy, column)]) for column in zip(*batches, strict=True)
        )
        surprises = nn.functional.cross_entropy(policy(piles), choices, reduction="none")
        optimizer.zero_grad()
        (surprises * (outcomes - outcomes.mean())).mean().backward()
        optimizer.step()
        if len(publisher.kept) > LEAGUE:  # now, while no actor is choosing among them
            publisher.release(publisher.kept[1])
        publisher.publish(keep=step % 10 == 8)
    for actor in actors:
        actor.recv()


def main():
    torch.set_num_threads(1)
    name, policy, actors = f"league-{os.getpid()}", make_policy(), []
    context = multiprocessing.get_context("spawn")
    with weightcast.Publisher(name, policy) as publisher:
        publisher.publish(keep=True)
        context.Process(target=evaluate, args=(name,)).start()
        for number in range(1, ACTORS + 1):
            ours, theirs = context.Pipe(duplex=False)
            context.Process(target=act, args=(name, number, theirs)).start()
            theirs.close()
            actors.append(ours)
        publisher.wait_for_readers(1, timeout=600, role="evaluator")  # until it has joined
        learn(policy, publisher, actors)


if __name__ == "__main__":
    main()
