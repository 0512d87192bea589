"""The model loader, which starts an engine from a channel.

Every process of vLLM imports this, so the modules that only loading needs are imported late.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from weightcast import InvalidError, PublisherLostError

from ._protocol import Source, choose, pin_common_version, run_blocking, sleep_blocking
from ._rank import Rank, subscribe
from ._releases import needing_interface

_SEARCH_SECONDS = 60


class Loader(BaseModelLoader):
    """Takes `model_loader_extra_config={"channel": name}`, and maybe further options."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = dict(load_config.model_loader_extra_config or {})
        remote = options.pop("remote", None)
        given = dict(options)  # without the remote, whose address may hold a password
        channel, self._timeout = options.pop("channel", None), options.pop("timeout", ...)
        prefix, subset = options.pop("prefix", ""), bool(options.pop("subset", False))
        if options or not (isinstance(channel, str) and isinstance(prefix, str)):
            raise InvalidError(
                'load_format="weightcast" needs model_loader_extra_config={"channel": NAME}, with '
                f'at most "remote", "timeout", "prefix" and "subset" besides, not {given!r}'
            )
        self._source = Source(channel, remote, prefix, subset)

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Every rank calls this, and they agree on a version among themselves."""
        with needing_interface():
            from vllm.config import get_current_vllm_config
            from vllm.distributed import get_world_group
            from vllm.model_executor.model_loader import get_model_loader

            from ._weights import BaseWeights
            from ._worker import among, first_ranks

        if model_config.runner_type == "draft":  # the channel has only the policy
            default = {"load_format": "auto", "model_loader_extra_config": {}}
            loader = get_model_loader(dataclasses.replace(self.load_config, **default))
            loader.load_weights(model, model_config)
            return

        config, source = get_current_vllm_config(), self._source
        device = torch.empty(0, device=config.device_config.device).device  # with its index
        rank = Rank(BaseWeights(model, config), device)
        ask = among(rank, [get_world_group()])

        async def load() -> None:
            await ask("look", source=source)
            version = await pin_common_version(ask, sleep_blocking, _SEARCH_SECONDS)
            if not (version and await choose(ask, sleep_blocking, 0, version)):
                raise PublisherLostError(
                    f"channel {source.channel!r}: the engine's ranks found no version in common"
                )
            await ask("load")
            await ask("end")

        # A rank never waits, so another subscriber waits for the channel and its first version.
        waiter = subscribe(source.channel, device, self._timeout, source.remote)
        with waiter, waiter.snapshot(used=False), contextlib.ExitStack() as until_kept:
            until_kept.callback(rank.close)
            run_blocking(load())
            if getattr(config.weight_transfer_config, "backend", None) == "weightcast":
                first_ranks[model] = rank  # with its mirror, and the version that it holds
                until_kept.pop_all()
