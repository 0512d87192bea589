"""The weight-transfer back end, which lives in each of vLLM's workers and ties a rank to it."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightcast import Error, InvalidError, TimeoutError, View

from ._protocol import (
    METHOD,
    Reply,
    Source,
    VersionId,
    choose,
    raise_objection,
    run_blocking,
    sleep_blocking,
)
from ._rank import Rank
from ._releases import needing_interface, reload_calls

with needing_interface():
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer.base import (
        WeightTransferEngine,
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )

    from ._adapters import Adapters
    from ._weights import BaseWeights
    from ._worker import among, calling_worker, first_ranks, gather, groups_in_step, is_launched


@dataclass
class InitInfo(WeightTransferInitInfo):
    """Empty: each update names its channel, so a restarted engine needs no introduction."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """The version that a trainer has published, and how many seconds it may take to arrive."""

    channel: str
    version: VersionId
    remote: str | None = None
    timeout: float = 240


def _before(owner: Any, name: str, hook: Callable[..., object]) -> None:
    """Has one object call the hook ahead of its method, with the same arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        hook(*arguments, **options)
        return method(*arguments, **options)

    setattr(owner, name, call)


class Backend(WeightTransferEngine):
    """Opens and closes the reload within one call, so that no caller's death leaves it open."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._open_reload, self._close_reload = reload_calls()
        self._weights = BaseWeights(self.model, self.vllm_config)
        self._rank = first_ranks.pop(self.model, Rank(self, self.device))
        self._rank.model = self
        self._is_started = self._is_receiving = self._is_reload_open = False
        with needing_interface():
            self._worker = worker = calling_worker()
            has_lora = self.vllm_config.lora_config is not None
            self._adapters = Adapters(worker.model_runner, self.vllm_config) if has_lora else None
            self._watch(worker)
        # vLLM's own calls for weight transfer return nothing, and the updater needs replies.
        setattr(worker, METHOD, self._answer)

    def _watch(self, worker: Any) -> None:
        rank = self._rank

        def on_wake(tags: list[str] | None = None) -> None:
            if tags is None or "weights" in tags:
                rank.set_asleep(False)

        def on_step(scheduler_output: Any, *_: object, **__: object) -> None:
            step, requests = scheduler_output, rank.preempted_requests
            requests.update(step.preempted_req_ids or ())
            if requests:
                requests.difference_update(step.finished_req_ids, step.num_scheduled_tokens)

        def on_start() -> None:
            if self._is_started:  # the last update failed or its caller died, and vLLM would refuse
                worker.finish_weight_update()

        _before(worker, "sleep", lambda *_, **__: rank.set_asleep(True))
        _before(worker, "wake_up", on_wake)
        _before(worker, "reload_weights", lambda *_, **__: rank.forget_weights())
        _before(worker, "reset_weights", rank.forget_weights)
        _before(worker, "start_weight_update", on_start)
        _before(worker.model_runner, "execute_model", on_step)

    def _answer(self, request: str) -> list[Reply]:
        """This rank's reply, or every rank's where vLLM would not collect them."""
        reply, parallel = self._rank.answer(json.loads(request)), self.parallel_config
        if not (is_launched(parallel) or parallel.data_parallel_index):
            return [reply]
        groups = groups_in_step(parallel)
        replies = gather(reply, groups)
        if not is_launched(parallel) and all(group.is_last_rank for group in groups):
            raise_objection(replies)
        return replies

    def names(self, source: Source) -> list[str]:
        names = self._weights.names(source)
        return names if source.adapter is None else Adapters.names(names)

    def prepare(
        self, views: Mapping[str, View], meta: Any, source: Source, left_alone: Sequence[str]
    ) -> Callable[[], None]:
        if source.adapter is None:
            load = self._weights.prepare(views, meta, source, left_alone)
            return functools.partial(self._reload if self._is_receiving else self._update, load)
        if self._adapters is None:
            raise InvalidError("adapter= needs an engine that was started with --enable-lora")
        return self._adapters.prepare(source.adapter, views, meta, source.subset)

    def _update(self, load: Callable[[], None]) -> None:
        """A reload between the worker's own calls, which lend it memory and reset what follows from
        the weights."""
        self._worker.start_weight_update()
        with set_current_vllm_config(self.vllm_config):
            self._reload(load)
        self._worker.finish_weight_update()

    def _reload(self, load: Callable[[], None]) -> None:
        if self._is_reload_open:  # the last one failed, and its layers hold parts of that version
            with contextlib.suppress(Exception):
                self._close_reload(self.model, self.model_config, self.device)
        self._is_reload_open = True
        self._open_reload(self.model)
        load()
        self._close_reload(self.model, self.model_config, self.device)
        self._is_reload_open = False
        torch.accelerator.synchronize()  # before the slot is unpinned

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """There is no connection to make."""

    def start_weight_update(self) -> None:
        self._is_started = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """All ranks get the same error, and only the last raises it; `_protocol` says why."""
        parallel, self._is_receiving = self.parallel_config, True
        try:
            super().update_weights(update_info)
        except (Error, ValueError):
            if is_launched(parallel) or all(g.is_last_rank for g in groups_in_step(parallel)):
                self._is_started = False  # an exception ends vLLM's update
                raise
        finally:
            self._is_receiving = False

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """Loads exactly the trainer's version. Its engine is paused, so here the ranks may wait."""
        ask, info = among(self._rank, groups_in_step(self.parallel_config)), update_info
        try:
            run_blocking(ask("look", source=Source(info.channel, info.remote)))
            if not run_blocking(choose(ask, sleep_blocking, info.timeout, info.version)):
                raise TimeoutError(
                    f"channel {info.channel!r}: version {info.version[0]} was replaced, or did not "
                    f"reach every rank within {info.timeout:g} s"
                )
            run_blocking(ask("load"))
            run_blocking(ask("end"))
        finally:
            self._rank.unpin()

    def finish_weight_update(self) -> None:
        self._is_started = False

    def shutdown(self) -> None:
        self._rank.close()
