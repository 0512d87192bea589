"""The vLLM worker that this process's rank lives in, and the other workers of its engine."""

from __future__ import annotations

import inspect
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
from vllm.v1.worker.worker_base import WorkerBase

from ._protocol import Ask, Reply, checked
from ._rank import Rank

# The rank that loaded a model's first weights, until the back end takes it over.
first_ranks: weakref.WeakKeyDictionary[Any, Rank] = weakref.WeakKeyDictionary()


def calling_worker() -> Any:
    """vLLM does not hand a back end its worker, but it is the worker that constructs one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(worker := frame.f_locals.get("self"), WorkerBase):
            return worker
    raise AttributeError("its worker does not construct the weight-transfer back end")


def is_launched(parallel_config: Any) -> bool:
    """Whether each rank has an `LLM` and a caller of its own, as under torchrun."""
    return bool(parallel_config.distributed_executor_backend == "external_launcher")


def groups_in_step(parallel_config: Any) -> list[Any]:
    """The groups whose ranks get each request between the same two steps. Data-parallel replicas do
    not, so one that waited for another could block it for ever."""
    if is_launched(parallel_config):
        return [get_world_group()]
    return [get_tp_group(), get_pcp_group(), get_pp_group()]


def gather(reply: Reply, groups: Sequence[Any]) -> list[Reply]:
    """The replies of all ranks of those groups, each of which calls this."""
    replies = [reply]
    for group in groups:
        if group.world_size > 1:
            parts: list[list[Reply]] = [[]] * group.world_size
            torch.distributed.all_gather_object(parts, replies, group.cpu_group)
            replies = [reply for part in parts for reply in part]
    return replies


def among(rank: Rank, groups: Sequence[Any]) -> Ask:
    """Lets the ranks direct themselves, without an updater. All make the same requests."""

    async def ask(name: str, **arguments: object) -> list[Reply]:
        reply = rank.answer({"name": name, "arguments": arguments, "sender": None})
        return checked(gather(reply, groups))

    return ask
