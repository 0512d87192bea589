"""A Flax learner, sharded over two CPU devices, and two jitted actors learn CartPole by REINFORCE.

The actors take each version with `read`, so they hold no slot and compile only once.

    python flax_cartpole.py
"""

import multiprocessing
import os

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weightcast

ACTORS, GAMES, LONGEST, DISCOUNT, GOOD = 2, 16, 200, 0.99, 150
POLICY = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(2)])
OPTIMIZER = optax.adam(0.02)

jax.config.update("jax_platforms", "cpu")


def initial_params():
    return POLICY.init(jax.random.key(0), jnp.zeros(4))


@jax.jit
def choose(params, observation, noise):
    return jnp.argmax(POLICY.apply(params, observation) + noise, axis=1)


def play(params, games, random):
    """One episode of each game, padded to one length so that the learner too compiles once."""
    observations = np.zeros((GAMES, LONGEST, 4), np.float32)
    actions, played = np.zeros((GAMES, LONGEST), np.int32), np.zeros((GAMES, LONGEST), bool)
    observation, playing = games.reset()[0], np.ones(GAMES, bool)
    for step in range(LONGEST):
        action = np.asarray(choose(params, observation, random.gumbel(size=(GAMES, 2))))
        observations[:, step], actions[:, step], played[:, step] = observation, action, playing
        observation, _, fell, _, _ = games.step(action)
        playing &= ~fell
        if not playing.any():
            break
    return observations, actions, played


def act(name, seed, learner):
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append("backend_compile" in event)
    )
    games, random = gymnasium.make_vec("CartPole-v1", GAMES), np.random.default_rng(seed)
    games.reset(seed=seed)
    params = jax.eval_shape(initial_params)
    with weightcast.Subscriber(name) as subscriber:
        while True:
            try:
                subscriber.wait()
            except weightcast.PublisherLostError:
                return
            params = subscriber.read(params)
            learner.send((play(params, games, random), sum(compilations)))


def loss(params, observations, actions, played):
    steps_left = jnp.cumsum(played[:, ::-1], axis=1)[:, ::-1]  # each is a reward of 1
    returns = 1 - DISCOUNT**steps_left
    advantages = (returns - returns.mean(where=played)) / returns.std(where=played)
    surprises = optax.softmax_cross_entropy_with_integer_labels(
        POLICY.apply(params, observations), actions
    )
    return (surprises * advantages).mean(where=played)


@jax.jit
def update(params, moments, batch):
    changes, moments = OPTIMIZER.update(jax.grad(loss)(params, *batch), moments)
    return optax.apply_updates(params, changes), moments


def learn(name, actors):
    cut = NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices"))
    params = jax.device_put(initial_params(), cut)
    moments = OPTIMIZER.init(params)
    with weightcast.Publisher(name, params) as publisher:
        for _ in range(100):
            version = publisher.publish(params)
            batches, compilations = zip(*(actor.recv() for actor in actors), strict=True)
            batch = [np.concatenate(column) for column in zip(*batches, strict=True)]
            score = batch[2].sum() / (ACTORS * GAMES)
            print(f"version {version}: return {score:.0f}, actors compiled {sum(compilations)}")
            if score >= GOOD:
                break
            params, moments = update(params, moments, jax.device_put(batch, cut))
            params = jax.device_put(params, cut)
        print(f"slot_wait_ns {weightcast.stat(name).channel.slot_wait_ns}")


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    name, actors = f"flax-{os.getpid()}", []
    context = multiprocessing.get_context("spawn")
    for number in range(1, ACTORS + 1):
        ours, theirs = context.Pipe(duplex=False)
        context.Process(target=act, args=(name, number, theirs)).start()
        theirs.close()
        actors.append(ours)
    learn(name, actors)


if __name__ == "__main__":
    main()
