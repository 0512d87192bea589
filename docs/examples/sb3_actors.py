"""Actor processes explore CartPole for a Stable-Baselines3 DQN.

The policy, VecNormalize's statistics and the exploration rate reach them as one version. Each
reports what it holds, and its transitions come back through a pipe.

    python sb3_actors.py
"""

import multiprocessing
import os

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import weightcast

ACTORS, ROUNDS, STEPS = 2, 20, 100
PROBE = np.array([[0.1, 0.2, -0.05, 0.3]], np.float32)


def make_model(seed):
    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env("CartPole-v1", seed=seed), training=False, norm_reward=False)
    return DQN(
        "MlpPolicy", env, 1e-3, buffer_size=10_000, learning_starts=0, seed=seed, device="cpu"
    )


def state(model):
    """VecNormalize rebinds its arrays at each update, so they are looked up afresh each time."""
    stats = model.env.obs_rms
    return lambda: {"policy": model.policy, "obs": {"mean": stats.mean, "var": stats.var}}


@torch.no_grad()
def report(model):
    """Depends on all three parts of a version."""
    values = model.q_net(torch.from_numpy(model.env.normalize_obs(PROBE)))[0]
    return f"values {values[0]:.6f} {values[1]:.6f}, exploration {model.exploration_rate:.3f}"


def explore(model):
    """Transitions as the replay buffer takes them, with observations that are not normalised."""
    env, transitions = model.env, []
    for _ in range(STEPS):
        before = env.get_original_obs()
        action, _ = model.predict(env.normalize_obs(before), deterministic=False)
        _, reward, done, infos = env.step(action)
        after = env.get_original_obs()
        if done[0]:
            after[0] = env.unnormalize_obs(infos[0]["terminal_observation"])
        transitions.append((before, after, action, reward, done, infos))
    return transitions


def act(name, seed, learner):
    model = make_model(seed)
    model.env.reset()
    with weightcast.Subscriber(name, state(model)) as subscriber:
        for version in subscriber.follow(wait=True):
            model.exploration_rate = subscriber.held.meta["exploration_rate"]
            learner.send((f"version {version}: actor has {report(model)}", explore(model)))


def learn(model, publisher, actors):
    model.set_logger(Logger(None, []))
    for step in range(ROUNDS):
        model.exploration_rate = 1 - 0.95 * step / ROUNDS
        version = publisher.publish(meta={"exploration_rate": model.exploration_rate})
        print(f"version {version}: learner has {report(model)}")
        for actor in actors:
            line, transitions = actor.recv()
            print(line, flush=True)
            model.env.obs_rms.update(np.concatenate([before for before, *_ in transitions]))
            for transition in transitions:
                model.replay_buffer.add(*transition)
        model.train(gradient_steps=20, batch_size=64)
        model.q_net_target.load_state_dict(model.q_net.state_dict())


def main():
    name, model, actors = f"sb3-{os.getpid()}", make_model(0), []
    context = multiprocessing.get_context("spawn")
    with weightcast.Publisher(name, state(model)) as publisher:
        for number in range(1, ACTORS + 1):
            ours, theirs = context.Pipe(duplex=False)
            context.Process(target=act, args=(name, number, theirs)).start()
            theirs.close()
            actors.append(ours)
        learn(model, publisher, actors)


if __name__ == "__main__":
    main()
