"""Checks that the plain parameters of a group's ranks are replicas, and not hand-cut shards.

Only one rank writes a tensor that is no DTensor, so a shard passed as one would stand for the
whole. Before its first publish each rank leaves checksums in the group's store and looks at those
that are already there. Nobody waits: of two ranks, the later one sees both.
"""

from __future__ import annotations

import ctypes
import json
import zlib
from collections.abc import Iterable
from typing import Any

from .._errors import MismatchError
from .._torch.tensors import is_torch_tensor, loaded_torch
from .group import Group

# A mapping does not say which tensors are buffers. These are, and each rank has its own.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in _STATISTICS


def _checksum(value: Any) -> int:
    tensor = value.detach() if is_torch_tensor(value) else loaded_torch().from_dlpack(value)
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class Replicas:
    def __init__(self, group: Group, names: Iterable[str]) -> None:
        self._group, self._names = group, frozenset(names)
        self._sums: dict[str, int] = {}

    def _key(self, call: int, rank: int) -> str:
        return f"checksums {call}/{rank}"

    def note(self, tensors: Iterable[tuple[str, Any]]) -> None:
        self._sums |= {name: _checksum(value) for name, value in tensors if name in self._names}

    def post(self, call: int) -> None:
        """Leaves what this rank has noted for its nth call, and compares it with rank 0's."""
        if not self._names:
            return
        sums, self._sums = self._sums, {}
        rank = self._group.rank
        self._group.store.set(self._key(call, rank), json.dumps(sums))
        self.compare(call, (0, rank) if rank else None)

    def compare(self, call: int, ranks: Iterable[int] | None = None) -> None:
        """Raises if two of these ranks, by default of all, have posted different checksums."""
        if not self._names:
            return
        store = self._group.store
        first: dict[str, tuple[int, int]] = {}
        for rank in ranks or range(self._group.size):
            if not store.check([self._key(call, rank)]):
                continue
            for name, checksum in json.loads(store.get(self._key(call, rank))).items():
                other, expected = first.setdefault(name, (rank, checksum))
                if checksum != expected:
                    raise MismatchError(
                        f"tensor {name!r} is no DTensor, yet ranks {other} and {rank} hold "
                        "different values. If it is a shard, wrap it with DTensor.from_local; if "
                        "it is a buffer, pass the module that has it"
                    )
