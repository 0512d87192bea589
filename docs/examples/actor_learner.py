"""The learner for actor.c: teaches a linear policy to add up its inputs.

It prints its own answer to the actor's observation, (1, 2, 3, 4), for each version.

    python actor_learner.py NAME
"""

import sys

import torch

import weightcast

torch.manual_seed(0)
policy = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.2)

with weightcast.Publisher(sys.argv[1], policy) as publisher:
    for _ in range(20):
        observations = torch.randn(64, 4)
        optimizer.zero_grad()
        (policy(observations)[:, 0] - observations.sum(1)).square().mean().backward()
        optimizer.step()
        version = publisher.publish()
        print(f"version {version}: {policy(torch.tensor([1.0, 2, 3, 4])).item():.4f}")
        publisher.wait_for_readers(1)  # only so that the actor skips no version
