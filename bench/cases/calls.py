"""Calls that have little to copy, on a model with many tensors and modules."""

import copy
from collections.abc import Iterator

import torch

from cases import Row
from networks import experts
from pairs import channel, require_equal
from turns import measure


def rows(rounds: int) -> Iterator[Row]:
    learner = experts()
    actor, state = copy.deepcopy(learner), learner.state_dict()
    spare = {key: tensor.clone() for key, tensor in state.items()}
    sources, spares, last = list(state.values()), list(spare.values()), list(state)[-1]

    def copy_each() -> None:
        for key, tensor in state.items():
            spare[key].copy_(tensor)

    with channel(learner, actor) as (pub, sub):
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
        require_equal("A publish with only", actor.state_dict().values(), sources)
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
        require_equal("A streamed publish", actor.state_dict().values(), sources)
        yield Row(
            "A streamed publish of the experts",
            times["streamed"],
            "A loop of `copy_`",
            times["loop"],
            1.5,
        )
