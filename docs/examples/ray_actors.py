"""A learner and two workers as Ray actors on one node. No weight passes through Ray.

They share nothing but the channel's name. Workers on other nodes need a relay to each of those.

    python ray_actors.py
"""

import os
import site
import tempfile
from pathlib import Path

import torch
from torch import nn

import weightcast


def make_policy():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))


def error_of(policy, observations):
    return (policy(observations)[:, 0] - observations.sum(1)).square().mean()


class Learner:
    def __init__(self, name):
        torch.manual_seed(0)
        self.policy = make_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.01)
        self.publisher = weightcast.Publisher(name, self.policy)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            error_of(self.policy, torch.randn(64, 4)).backward()
            self.optimizer.step()
        return self.publisher.publish(), error_of(self.policy, torch.eye(4)).item()

    def close(self):
        self.publisher.close()


class Worker:
    def __init__(self, name):
        self.policy = make_policy()
        self.subscriber = weightcast.Subscriber(name, self.policy)  # waits for the learner

    def evaluate(self):
        return self.subscriber.pull(), error_of(self.policy, torch.eye(4)).item()

    def close(self):
        self.subscriber.close()


def start_private_ray(home):
    """On loopback, with no reports. A real job calls its own `ray.init` instead."""
    # Without this file Ray asks cloud metadata servers where it runs, even with statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means loopback
    import ray  # which reads them at import

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
    return ray


def main(ray):
    name = f"policy-{os.getpid()}"
    learner = ray.remote(Learner).remote(name)
    workers = [ray.remote(Worker).remote(name) for _ in range(2)]
    for _ in range(4):
        version, error = ray.get(learner.train.remote(20))
        print(f"learner: version {version} has error {error:.6f}")
        for version, error in ray.get([worker.evaluate.remote() for worker in workers]):
            print(f"worker: version {version} has error {error:.6f}")
    # Ray kills its actors, which would leave the channel's files until the next job starts.
    ray.get([actor.close.remote() for actor in (*workers, learner)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        ray = start_private_ray(home)
        try:
            main(ray)
        finally:
            ray.shutdown()
