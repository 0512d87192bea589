"""The model loader, which starts an engine from a channel.

Every process of vLLM imports this, so what only loading needs is imported then.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ..._errors import InvalidError, PublisherLostError
from ._rank import Rank, Reply, pin_common_version, run_blocking, subscribe
from ._releases import needing_interface


async def _sleep(seconds: float) -> None:
    time.sleep(seconds)


class Loader(BaseModelLoader):
    """Takes `model_loader_extra_config={"channel": name}`, and optionally a "timeout"."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = dict(load_config.model_loader_extra_config or {})
        self._channel: str = options.pop("channel", None)
        self._timeout = options.pop("timeout", ...)
        if options or not isinstance(self._channel, str):
            raise InvalidError(
                'load_format="weightcast" needs model_loader_extra_config={"channel": NAME}, with '
                f'at most a "timeout" besides, not {load_config.model_loader_extra_config!r}'
            )

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Every rank calls this, and they settle among themselves."""
        with needing_interface():
            from vllm.config import get_current_vllm_config
            from vllm.distributed import get_world_group

            from ._checked_loader import CheckedLoader

        config, world = get_current_vllm_config(), get_world_group()
        loader, device = (
            CheckedLoader(config),
            torch.empty(0, device=config.device_config.device).device,
        )
        rank = Rank(lambda snapshot: loader.check(model, snapshot), device)

        async def send(request: str) -> list[Reply]:
            replies: list[Reply] = [{}] * world.world_size
            torch.distributed.all_gather_object(replies, rank.answer(request), world.cpu_group)
            return replies

        # This subscriber does the waiting, which a rank does not.
        waiter = subscribe(self._channel, device, self._timeout)
        with waiter, waiter.snapshot(), contextlib.closing(rank):
            run_blocking(pin_common_version(send, self._channel, _sleep))
            if rank.pinned is None:
                raise PublisherLostError(f"channel {self._channel!r} was taken over just now")
            loader.load(model, rank.pinned[1])
            torch.accelerator.synchronize()
            rank.confirm(rank.pinned[1])
