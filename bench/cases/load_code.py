"""Pulls into modules with a load hook, which must see each tensor before the module gets it."""

import copy
import math
from collections.abc import Iterator

import torch
from transformers import MambaConfig, MambaModel

import networks
from pairs import channel, compare, require_equal

from . import Row

TARGET = 1.2


def mamba(width: int) -> torch.nn.Module:
    return MambaModel(MambaConfig(vocab_size=1024, hidden_size=width, num_hidden_layers=24))


def hooked_experts() -> torch.nn.Module:
    model = networks.experts()
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


def pull_rows(
    label: str, actor: torch.nn.Module, rounds: int, *, has_limit: bool = False
) -> Iterator[Row]:
    twin = copy.deepcopy(actor)
    state = {name: tensor + 1 for name, tensor in actor.state_dict().items()}

    def load() -> None:
        twin.load_state_dict(state)

    with channel(state, actor) as (publisher, subscriber):
        case = f"A pull into {label}"
        terms = "`load_state_dict`", load, rounds
        yield compare(case, subscriber.pull, *terms, TARGET, prepare=publisher.publish)
        require_equal(case, actor.state_dict().values(), state.values())
        if has_limit:
            temporaries = {name: torch.empty_like(tensor) for name, tensor in state.items()}

            def copy_and_load() -> None:
                torch._foreach_copy_(list(temporaries.values()), list(state.values()))
                actor.load_state_dict(temporaries)

            case = "The same without weightcast: a copy for the hook, then `load_state_dict`"
            yield compare(case, copy_and_load, *terms, prepare=publisher.publish)


def rows(rounds: int) -> Iterator[Row]:
    fewer = math.ceil(rounds / 2)  # since a load of the experts is slow
    yield from pull_rows("the experts with a load hook", hooked_experts(), fewer)
    yield from pull_rows("a Mamba of 1 MB, with its load hook", mamba(32), rounds, has_limit=True)
    yield from pull_rows("a Mamba of 43 MB", mamba(256), rounds, has_limit=True)
