"""The model loader, which starts an engine from a channel.

Every process of vLLM imports this, so the modules that only loading needs are imported late.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from weightcast import InvalidError, PublisherLostError

from ._rank import Rank, Reply, pin_common_version, run_blocking, subscribe
from ._releases import needing_interface


async def _sleep(seconds: float) -> None:
    time.sleep(seconds)


class Loader(BaseModelLoader):
    """Takes `model_loader_extra_config={"channel": name}`, and maybe "remote" and "timeout"."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = dict(load_config.model_loader_extra_config or {})
        self._remote: str | None = options.pop("remote", None)
        given = dict(options)  # without the remote, whose address may hold a password
        self._channel: str = options.pop("channel", None)
        self._timeout = options.pop("timeout", ...)
        if options or not isinstance(self._channel, str):
            raise InvalidError(
                'load_format="weightcast" needs model_loader_extra_config={"channel": NAME}, with '
                f'at most a "remote" and a "timeout" besides, not {given!r}'
            )

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Every rank calls this, and they agree on a version among themselves."""
        with needing_interface():
            from vllm.config import get_current_vllm_config
            from vllm.distributed import get_world_group

            from ._checked_loader import CheckedLoader

        config, world = get_current_vllm_config(), get_world_group()
        loader = CheckedLoader(config)
        device = torch.empty(0, device=config.device_config.device).device  # with its index
        rank = Rank(lambda snapshot: loader.check(model, snapshot), device)

        async def send(request: str) -> list[Reply]:
            replies: list[Reply] = [{}] * world.world_size
            torch.distributed.all_gather_object(replies, rank.answer(request), world.cpu_group)
            return replies

        # A rank never waits, so another subscriber waits for the channel and its first version.
        waiter = subscribe(self._channel, device, self._timeout, self._remote)
        with waiter, waiter.snapshot(), contextlib.closing(rank):
            run_blocking(pin_common_version(send, self._channel, _sleep))
            if rank.chosen is None:
                raise PublisherLostError(f"channel {self._channel!r} was taken over just now")
            loader.load(model, rank.chosen)
            torch.accelerator.synchronize()
            rank.confirm(rank.chosen)
