"""The trainer's side of vLLM's weight transfer. Importing this module registers it with vLLM."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import torch

from weightcast import InvalidError, Publisher, TensorInfo

from ._releases import needing_interface

with needing_interface():
    from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

__all__ = ["InitInfo", "TrainerEngine"]


@dataclass
class InitInfo(TrainerInitInfo):
    """Selects weightcast in `WeightTransferTrainerFactory.trainer_init`. It also takes `rank`.

    Attributes:
        channel: The channel that rank 0 creates and publishes to.
        remote: Where the versions are stored for an engine on another host.
        memory: Where versions are kept on this host, as for a `Publisher`.
        timeout: Seconds for which the engine waits for a version to reach its hosts. The default
            is shorter than that of vLLM's HTTP client.
    """

    backend: ClassVar[str] = "weightcast"

    channel: str
    _: KW_ONLY
    remote: str | os.PathLike[str] | None = field(default=None, repr=False)  # may hold a password
    memory: str = "auto"
    timeout: float = 240


def _tensors(source: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM 0.32 iterates over the source itself."""
    yield from source.iter_full() if hasattr(source, "iter_full") else source


def _layout(source: Any) -> dict[str, TensorInfo]:
    """The tensors that the source declares. Rank 0 must hold them all."""
    if hasattr(source, "owned_names"):
        declared, held = source.metadata, source.owned_names(0)
    else:
        declared, held = source.metadata(), source.held_names()
    layout = {m.name: TensorInfo(m.shape, str(m.dtype).removeprefix("torch.")) for m in declared}
    if held is not None and (lacking := layout.keys() - set(held)):
        raise InvalidError(
            f"rank 0 must get every tensor, and the source keeps {min(lacking)!r} away"
        )
    return layout


class TrainerEngine(TrainerWeightTransferEngine):
    """Publishes the source's tensors one at a time, and has the engine load that version.

    Attributes:
        publisher: The channel's `Publisher` on rank 0, and None on other ranks.
    """

    init_info_cls = InitInfo
    publisher: Publisher | None = None
    _info: InitInfo

    @classmethod
    def trainer_init(cls, init_info: InitInfo, *, client: Any, source: Any = None) -> TrainerEngine:
        """Every rank calls this once, through vLLM's factory."""
        if source is None:
            raise InvalidError("the back end 'weightcast' needs a source, such as a ModuleSource")
        self, info = cls(client=client, source=source, is_sender=init_info.is_sender), init_info
        self._info, layout = info, _layout(source)  # which may be collective
        if self.is_sender:
            client.init_weight_transfer_engine({})
            self.publisher = Publisher(info.channel, layout, memory=info.memory, remote=info.remote)
        return self

    def send_weights(self) -> None:
        """Every rank calls this. On rank 0 it returns once the engine has loaded the version."""
        info, tensors = self._info, _tensors(self.source)
        if self.publisher is None:
            collections.deque(tensors, maxlen=0)  # gathering a tensor takes every rank
            return
        version = self.publisher.publish((name, tensor.detach()) for name, tensor in tensors)
        remote = None if info.remote is None else os.fsdecode(info.remote)
        update = {"channel": info.channel, "version": [int(version), version.run]}
        self.client.start_weight_update()
        self.client.update_weights(update | {"remote": remote, "timeout": info.timeout})
        self.client.finish_weight_update(str(version))

    def shutdown(self) -> None:
        """Closes the channel."""
        if self.publisher is not None:
            self.publisher.close()


WeightTransferTrainerFactory.register_engine(InitInfo.backend, TrainerEngine)
