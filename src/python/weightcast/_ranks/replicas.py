"""Checks that the plain parameters of a learner's ranks are replicas, and not shards cut by hand.

Only one rank writes a tensor that is no DTensor, so a shard passed as one would stand for the
whole. Before its first publish each rank posts checksums, and compares them with those that are
already there. Nobody has to wait, because of any two ranks the later one sees both.
"""

import ctypes
import zlib
from collections.abc import Iterable
from typing import Any

from .._errors import MismatchError
from .._torch.tensors import is_torch_tensor, loaded_torch
from .group import Group


def is_statistic(name: str) -> bool:
    """A mapping does not say which tensors are buffers. These are, and each rank has its own."""
    return name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")


def _checksum(value: Any) -> int:
    tensor = value.detach() if is_torch_tensor(value) else loaded_torch().from_dlpack(value)
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class Replicas:
    """Checks the tensors with these names. `call` counts a rank's attempts to publish."""

    def __init__(self, group: Group, names: Iterable[str]) -> None:
        self._group, self.names = group, set(names)
        self._sums: dict[str, int] = {}

    def add(self, tensors: Iterable[tuple[str, Any]]) -> None:
        self._sums |= {name: _checksum(value) for name, value in tensors if name in self.names}

    def post(self, call: int) -> None:
        """Posts the checksums added so far. Rank 0 compares all ranks, any other just with 0."""
        if self.names:
            rank, sums, self._sums = self._group.rank, self._sums, {}
            self._group.post(f"checksums {call}/{rank}", sums)
            self.compare(call, (0, rank) if rank else None)

    def compare(self, call: int, ranks: Iterable[int] | None = None) -> None:
        """Raises if two of these ranks, by default of all, have posted different checksums."""
        first: dict[str, tuple[int, int]] = {}
        for rank in (ranks or range(self._group.size)) if self.names else ():
            for name, checksum in (self._group.peek(f"checksums {call}/{rank}") or {}).items():
                other, expected = first.setdefault(name, (rank, checksum))
                if checksum != expected:
                    raise MismatchError(
                        f"tensor {name!r} is no DTensor, yet ranks {other} and {rank} hold "
                        "different values. If it is a shard, wrap it with DTensor.from_local; if "
                        "it is a buffer, pass the module that has it"
                    )
