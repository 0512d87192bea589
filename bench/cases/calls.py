"""Calls that have little to copy, on a model with many tensors and modules."""

import copy
import os
from collections.abc import Iterator

import torch

import weightcast
from cases import Row
from networks import experts
from turns import measure


def require_equal(learner: torch.nn.Module, actor: torch.nn.Module) -> None:
    pairs = zip(learner.state_dict().values(), actor.state_dict().values(), strict=True)
    if not all(torch.equal(sent, got) for sent, got in pairs):
        raise SystemExit("the actor has wrong weights")


def rows(rounds: int) -> Iterator[Row]:
    learner = experts()
    actor, state = copy.deepcopy(learner), learner.state_dict()
    spare = {key: tensor.clone() for key, tensor in state.items()}
    sources, spares, last = list(state.values()), list(spare.values()), list(state)[-1]

    def copy_each() -> None:
        for key, tensor in state.items():
            spare[key].copy_(tensor)

    with (
        weightcast.Publisher(f"calls-{os.getpid()}", learner) as pub,
        weightcast.Subscriber(pub.name, actor) as sub,
    ):
        pub.publish()
        times = measure(
            {"idle": sub.pull, "all": lambda: torch._foreach_copy_(spares, sources)}, rounds
        )
        yield Row(
            "A pull of the experts with nothing new",
            times["idle"],
            "`_foreach_copy_` of them all",
            times["all"],
            0.33,
        )

        state[last] += 1
        bound, passed = [last], {last: state[last]}
        times = measure(
            {
                "bound": lambda: pub.publish(only=bound),
                "passed": lambda: pub.publish(passed, only=bound),
            },
            rounds,
        )
        sub.pull()
        require_equal(learner, actor)
        yield Row(
            "`publish(only=[one])` of the experts",
            times["bound"],
            "The same with just that tensor passed",
            times["passed"],
            3,
        )

        torch._foreach_add_(sources, 1)
        times = measure(
            {"streamed": lambda: pub.publish(iter(state.items())), "loop": copy_each}, rounds
        )
        sub.pull()
        require_equal(learner, actor)
        yield Row(
            "A streamed publish of the experts",
            times["streamed"],
            "A loop of `copy_`",
            times["loop"],
            1.5,
        )
