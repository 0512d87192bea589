"""The forms that weights can take, and the ways to read them, each with the experts' tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import networks
import weightcast
from pairs import channel, compare, require_equal

from . import Row

State = dict[str, torch.Tensor]


def blank(state: State) -> State:
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def locked(state: State) -> TensorDict:
    return TensorDict(state).unflatten_keys().lock_()


def tensordict_rows(state: State, rounds: int) -> Iterator[Row]:
    learner, actor, twin = locked(state), locked(arrived := blank(state)), locked(blank(state))
    terms = "`update_`", lambda: twin.update_(learner), rounds, 1
    with channel(learner, actor) as (publisher, subscriber):
        yield compare("A publish of the experts in a locked TensorDict", publisher.publish, *terms)
        case = "A pull into the experts in a locked TensorDict"
        yield compare(case, subscriber.pull, *terms, prepare=publisher.publish)
        require_equal(case, arrived.values(), state.values())


def passed_rows(model: torch.nn.Module, state: State, rounds: int) -> Iterator[Row]:
    between = list(blank(state).values())

    def list_and_copy() -> None:
        torch._foreach_copy_(between, list(model.state_dict().values()))

    listing = "`state_dict` and `_foreach_copy_`", list_and_copy, rounds
    with channel(state) as (publisher, subscriber):
        name = publisher.name
        yield compare(
            "Opening a subscriber on the experts",
            lambda: weightcast.Subscriber(name, model).close(),
            *listing,
        )
        yield compare(
            "Opening a publisher on the experts",
            lambda: weightcast.Publisher(f"{name}-new", model).close(),
            *listing,
        )
        subscriber.pull(model)
        require_equal("pull(model)", model.state_dict().values(), state.values())
        yield compare(
            "`publish(model)` with the experts", lambda: publisher.publish(model), *listing
        )
        case, loading = "`pull(model)` with the experts", lambda: model.load_state_dict(state)
        yield compare(case, lambda: subscriber.pull(model), "`load_state_dict`", loading, rounds)


def nested_rows(state: State, rounds: int) -> Iterator[Row]:
    tree, sources = locked(arrived := blank(state)).to_dict(), list(state.values())

    def leaves(node: Any) -> Iterator[torch.Tensor]:
        if isinstance(node, dict):
            return itertools.chain.from_iterable(map(leaves, node.values()))
        return iter((node,))

    with channel(state, lambda: tree) as (publisher, subscriber):
        case = "A pull into a function that gives the experts as nested dicts"
        subscriber.pull()
        require_equal(case, arrived.values(), state.values())
        twin = locked(blank(state)).to_dict()
        yield compare(
            case,
            subscriber.pull,
            "A walk and `_foreach_copy_`",
            lambda: torch._foreach_copy_(list(leaves(twin)), sources),
            rounds,
            prepare=publisher.publish,
        )


def for_each(make: Callable[[Any], Any], tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: make(tensor) for name, tensor in tensors.items()}


def read_rows(state: State, rounds: int) -> Iterator[Row]:
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    with channel(state) as (_, subscriber):

        def view_all() -> State:
            with subscriber.snapshot() as snapshot:
                return {name: torch.from_dlpack(view) for name, view in snapshot.items()}

        for case, action, reference, make, sources in (
            ("`read` into PyTorch", lambda: subscriber.read(state), "clone", torch.clone, state),
            ("`read` into NumPy", lambda: subscriber.read(arrays), "copy", np.ndarray.copy, arrays),
            ("A snapshot in PyTorch", view_all, "from_dlpack", torch.from_dlpack, arrays),
        ):
            require_equal(case, map(np.asarray, action().values()), arrays.values())
            yield compare(
                f"{case}, of the experts",
                action,
                f"`{reference}` of each tensor",
                functools.partial(for_each, make, sources),
                rounds,
            )


def rows(rounds: int) -> Iterator[Row]:
    model = networks.experts()
    state = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    yield from tensordict_rows(state, rounds)
    yield from passed_rows(model, state, math.ceil(rounds / 3))  # whose calls are slow
    yield from nested_rows(state, rounds)
    yield from read_rows(state, rounds)
