"""IMPALA on CartPole, in which any process may be killed and started again.

Actors play the games and ask a server for their actions. They put their trajectories in a pool's
queue, the learner trains on those, and a channel takes its weights to the server. Start these in
any order, with as many actors as you like. The learner makes 600 updates by default. When it
has finished, every process that is running ends too.

    python impala.py learner NAME [UPDATES] &
    python impala.py server NAME &
    python impala.py actor NAME &
    python impala.py actor NAME
"""

import collections
import contextlib
import sys

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import weightcast

GAMES, STEPS, DISCOUNT = 16, 32, 0.99  # each trajectory has STEPS steps of GAMES games

REQUEST = weightcast.Label(
    inputs={"observation": ((4,), "float32")},
    replies={"action": ((), "int64"), "log_prob": ((), "float32")},
    batch_size=2 * GAMES,
    deadline=0.0002,
)
TRAJECTORY = {
    "observation": ((STEPS + 1, GAMES, 4), "float32"),
    "action": ((STEPS, GAMES), "int64"),
    "log_prob": ((STEPS, GAMES), "float32"),
    "reward": ((STEPS, GAMES), "float32"),  # 0 marks a step that only resets its game
    "fell": ((STEPS, GAMES), "bool"),
    "score": ((STEPS, GAMES), "float32"),  # the return of an episode that ends here, or else 0
}


def make_model():
    def network(outputs):
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))

    return nn.ModuleDict({"policy": network(2), "value": network(1)})


def play(games, observation, scores, client, trajectory):
    """Fills the trajectory, and returns the observation from which the next one starts."""
    for step in range(STEPS):
        reply = client.submit("act", {"observation": observation}, rows=GAMES, retry=True)
        following, reward, fell, timed_out, _ = games.step(reply["action"])
        scores += reward
        ended = fell | timed_out
        row = {"observation": observation, "reward": reward, "fell": fell, "score": scores * ended}
        for field, value in (row | reply).items():
            trajectory[field][step] = value
        scores[ended], observation = 0, following
    trajectory["observation"][STEPS] = observation
    return observation


def actor(name):
    games = gymnasium.make_vec("CartPole-v1", GAMES)
    observation, scores = games.reset()[0], np.zeros(GAMES)
    with (
        weightcast.Pool.attach(f"{name}-trajectories") as pool,
        weightcast.Batcher.attach(f"{name}-actions") as client,
        weightcast.RunningMeanStd.attach(f"{name}-observations") as statistics,
        contextlib.suppress(weightcast.PeerLostError),  # the learner or the server has finished
    ):
        while True:
            with pool.acquire(timeout=None) as buffers:
                trajectory = {field: np.asarray(view) for field, view in buffers.items()}
                observation = play(games, observation, scores, client, trajectory)
                statistics.update(trajectory["observation"][:STEPS])
                del trajectory  # an array would keep holding the set
                buffers.put()


@torch.no_grad()
def server(name):
    model = make_model()
    with (
        weightcast.Subscriber(name, model) as subscriber,
        weightcast.Batcher(f"{name}-actions", {"act": REQUEST}) as batcher,
        weightcast.RunningMeanStd.attach(f"{name}-observations") as statistics,
    ):
        for _ in subscriber.follow(timeout=None):
            # An idle server still takes a turn now and then, to see if the learner has finished.
            with contextlib.suppress(TimeoutError), batcher.next(timeout=0.1) as batch:
                observation = statistics.normalize(torch.from_dlpack(batch.inputs["observation"]))
                policy = Categorical(logits=model.policy(observation), validate_args=False)
                action = policy.sample()
                batch.reply({"action": action, "log_prob": policy.log_prob(action)})


def loss_of(model, observation, action, log_prob, reward, fell):
    """V-trace, which corrects for the older weights that chose the actions."""
    policy = Categorical(logits=model.policy(observation[:-1]))
    value, new_log_prob = model.value(observation)[..., 0], policy.log_prob(action)
    with torch.no_grad():
        is_real_step = reward != 0
        weight = (new_log_prob - log_prob).exp().clamp(max=1) * is_real_step
        reward = reward / 10  # which keeps the values small enough for this network
        discount, target = DISCOUNT * ~fell, value.clone()
        for t in reversed(range(STEPS)):
            target[t] += weight[t] * (reward[t] + discount[t] * target[t + 1] - value[t])
        advantage = (target - value)[:-1]
    value_loss = (target - value).square().mean()
    return value_loss - (new_log_prob * advantage + 0.01 * policy.entropy()).mean()


def learner(name, updates=600):
    model, scores = make_model(), collections.deque(maxlen=40)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    with (
        weightcast.Publisher(name, model, resume=True) as publisher,
        weightcast.Pool(f"{name}-trajectories", TRAJECTORY) as pool,
        weightcast.RunningMeanStd(f"{name}-observations", (4,)) as statistics,
    ):
        done = publisher.resumed.step if publisher.resumed else 0
        if done:
            print(f"resuming after update {done}", flush=True)
        publisher.publish(step=done)
        for update in range(done + 1, int(updates) + 1):
            with pool.get(timeout=None) as buffers:
                batch = {field: torch.from_dlpack(view).clone() for field, view in buffers.items()}
            ended = batch.pop("score")
            scores.extend(ended[ended > 0].tolist())
            batch["observation"] = statistics.normalize(batch["observation"])
            optimizer.zero_grad()
            loss_of(model, **batch).backward()
            optimizer.step()
            publisher.publish(step=update)
            if scores:
                print(f"update {update}: return {np.mean(scores):.0f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    roles = {"learner": learner, "server": server, "actor": actor}
    if len(sys.argv) < 3 or sys.argv[1] not in roles:
        sys.exit(__doc__)
    roles[sys.argv[1]](*sys.argv[2:])
