"""Calls that mypy must accept or reject. It is only checked, and never run.

In strict mode an ignore that is not needed is an error, so each one asserts a rejection.
"""

from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightcast import Batcher, ParamServer, Pool, Publisher, RunningState, Subscriber
from weightcast.compat.vllm import Updater


def accepted(model: torch.nn.Module, pool: Pool, batcher: Batcher) -> None:
    Publisher("a", model, memory="cuda:1", dtype="bf16")
    Publisher("a", model, memory=torch.device("cuda", 1), dtype=torch.bfloat16)
    Publisher("a", model, dtype=np.float32)
    Publisher("a", model, dtype=np.dtype("float16"))
    Publisher("a", model, dtype={"*norm*": None, "*.bias": "float32", "*": torch.bfloat16})
    Subscriber("a", model, device=torch.device("cpu"))
    Subscriber("a", model, device=None)
    Publisher("a", model, remote=Path("run7"), history="all")
    Subscriber("a", model, remote="s3://bucket/run7")
    RunningState("a", model, memory="host")
    ParamServer("a", {}, memory=torch.device("cuda"))
    pool.pin(torch.device("cuda"))
    batcher.pin("cuda:1")


def rejected(model: torch.nn.Module, pool: Pool, batcher: Batcher) -> None:
    Publisher("a", model, memory=1)  # type: ignore[arg-type]
    Publisher("a", model, memory=torch.bfloat16)  # type: ignore[arg-type]
    Publisher("a", model, dtype=16)  # type: ignore[arg-type]
    Publisher("a", model, dtype=[torch.bfloat16])  # type: ignore[arg-type]
    Publisher("a", model, dtype=torch.zeros(1))  # type: ignore[arg-type]
    Publisher("a", model, dtype=np.zeros(1))  # type: ignore[arg-type]
    Publisher("a", model, dtype={"*": 16})  # type: ignore[dict-item]
    Subscriber("a", model, device=0)  # type: ignore[arg-type]
    Subscriber("a", model, device=["cuda:0"])  # type: ignore[arg-type]
    Publisher("a", model, remote="run7", history=True)  # type: ignore[arg-type]
    Subscriber("a", model, remote=True)  # type: ignore[arg-type]
    RunningState("a", model, memory=0)  # type: ignore[arg-type]
    ParamServer("a", {}, memory=0)  # type: ignore[arg-type]
    pool.pin(0)  # type: ignore[arg-type]
    batcher.pin(0)  # type: ignore[arg-type]


class LLM:
    def collective_rpc(self, method: str) -> list[Any]:
        raise NotImplementedError


class AsyncLLM:
    async def collective_rpc(self, method: str) -> Any:
        raise NotImplementedError


def updater_blocks(engine: LLM | str) -> list[int]:
    Updater(7, "a")  # type: ignore[type-var]
    Updater(engine, "a", pause="drain")  # type: ignore[arg-type]
    with Updater(engine, "a") as updater:
        _: Awaitable[int] = updater.update()  # type: ignore[assignment]
        return [updater.update(), updater.run(), *updater.follow(wait=True)]


async def updater_is_awaited(engine: AsyncLLM) -> list[int]:
    async with Updater(engine, "a") as updater:
        _: int = updater.update()  # type: ignore[assignment]
        await updater.close()
        return [await updater.update(), await updater.run(), *[v async for v in updater.follow()]]
