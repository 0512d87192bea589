"""The weight-transfer back end, which lives in each of vLLM's workers."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from weightcast import Error, InvalidError, Snapshot

from ._rank import METHOD, Rank, Reply, VersionId, id_of
from ._releases import needing_interface, reload_calls

with needing_interface():
    from vllm.distributed.weight_transfer.base import (
        WeightTransferEngine,
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )
    from vllm.v1.worker.worker_base import WorkerBase

    from ._checked_loader import CheckedLoader


@dataclass
class InitInfo(WeightTransferInitInfo):
    """Empty: each request names its channel, so a restarted engine needs no introduction."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """The version that every rank has pinned."""

    version: VersionId


def _answer(worker: Any, request: str) -> Reply:
    backend: Backend = worker.weight_transfer_engine
    return backend.answer(worker, request)


def _wakes_weights(tags: list[str] | None = None) -> bool:
    return tags is None or "weights" in tags


class Backend(WeightTransferEngine):
    """Opens and closes the reload within one call, so that no updater's death leaves it open."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._open_reload, self._close_reload = reload_calls()
        self._loader = CheckedLoader(self.vllm_config)
        self._rank = Rank(lambda snapshot: self._loader.check(self.model, snapshot), self.device)
        self._is_started = self._is_reload_open = self._is_watching = False
        # vLLM's own calls for weight transfer return nothing, and the updater needs replies.
        setattr(WorkerBase, METHOD, _answer)

    def answer(self, worker: Any, request: str) -> Reply:
        """The rank's reply, after any update that was left unfinished has been ended."""
        if not self._is_watching:
            self._is_watching = True
            for name in ("sleep", "wake_up", "reload_weights", "reset_weights"):
                setattr(worker, name, self._watched(name, getattr(worker, name)))
        if self._is_started:  # its updater died, and vLLM would refuse to start another
            worker.finish_weight_update()
            self._rank.is_loading = True
        return self._rank.answer(request)

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a worker's method that discards, replaces or wakes the weights."""

        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            rank = self._rank
            if name != "wake_up":
                rank.held = None
            if name == "sleep":
                rank.is_asleep, rank.chosen = True, None
            result = method(*arguments, **options)
            if name == "wake_up" and _wakes_weights(*arguments, **options):
                rank.is_asleep = False
            return result

        return call

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """There is no connection to make."""

    def start_weight_update(self) -> None:
        self._is_started = self._rank.is_loading = True

    def receive_weights(self, update_info: UpdateInfo) -> None:
        rank = self._rank
        snapshot, rank.chosen, rank.held = rank.chosen, None, None
        try:
            if snapshot is None or id_of(snapshot) != update_info.version:
                raise InvalidError("a rank has not pinned that version: use one Updater at a time")
            with snapshot:
                self._reload(snapshot)
                torch.accelerator.synchronize()
                rank.confirm(snapshot)
            rank.held = update_info.version
        except BaseException as error:
            # The error normally goes in the next reply. But vLLM drops the replies of all
            # data-parallel replicas except the first, so those must raise it.
            if self.parallel_config.data_parallel_index or not isinstance(error, Exception):
                self._is_started = False  # an exception ends vLLM's update
                raise
            logging.getLogger("weightcast").exception("the reload failed")
            kind = type(error) if isinstance(error, Error) else Error
            rank.failure = kind(f"the reload failed, and the engine must not run: {error!r}")

    def _reload(self, snapshot: Snapshot) -> None:
        if self._is_reload_open:  # the last one failed, and its layers hold parts of that version
            with contextlib.suppress(Exception):
                self._close_reload(self.model, self.model_config, self.device)
        self._is_reload_open = True
        self._open_reload(self.model)
        self._loader.load(self.model, snapshot)
        self._close_reload(self.model, self.model_config, self.device)
        self._is_reload_open = False

    def finish_weight_update(self) -> None:
        self._is_started, self._rank.is_loading = False, self._rank.held is None

    def shutdown(self) -> None:
        self._rank.close()
