"""crumpets' `SharedTensorManager`, over a pool. Needs PyTorch, NumPy and msgpack."""

from __future__ import annotations

import contextlib
import secrets
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import weightcast
from weightcast import _native
from weightcast._lifetime import Attached
from weightcast._weights.dlpack import to_numpy
from weightcast._weights.spec import listed, without_data

from ._msgpack_numpy import decode, encode

__all__ = ["EXT_SHARED", "DummyTensorManager", "SharedTensorManager", "shared_tensor"]

EXT_SHARED = 115

_TICKET_LIMIT = 2**63  # tickets wrap around here

# The live arrays that `next` gave, by id. Each has a weak reference that removes its entry, the
# manager's pool, its set and its key.
_lent: dict[int, tuple[object, weightcast.Pool, weightcast.BufferSet, str]] = {}


def _dtype_name(dtype: Any) -> str:
    """crumpets takes PyTorch's dtypes, and all that NumPy takes for one."""
    return str(dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)).removeprefix("torch.")


def _new_pool(spec: Mapping[str, tuple[Sequence[int], Any]], sets: int) -> weightcast.Pool:
    named = {key: (shape, _dtype_name(dtype)) for key, (shape, dtype) in spec.items()}
    weightcast.gc()  # the names are random, so no later pool takes over one that a killed job left
    name = f"crumpets-{secrets.token_hex(8)}"
    # Tickets never expire, since a loader's messages wait for as long as its consumer pauses. The
    # pool spills instead, so the set of a message that died with its worker still comes back.
    handle = _native.Pool.create(name, without_data(named), sets, None, True)
    pool = weightcast.Pool.__new__(weightcast.Pool)
    Attached.__init__(pool, name, handle)
    return pool


def shared_tensor(shape: Any, dtype: Any = np.float32, device_type: str = "cuda") -> torch.Tensor:
    """A tensor in shared memory. With "cuda" it is pinned here, and shared only through fork."""
    if device_type != "cuda":
        tensor = torch.empty(shape, dtype=getattr(torch, _dtype_name(dtype)))
        return tensor.share_memory_()  # type: ignore[no-any-return, no-untyped-call]
    with _new_pool({"tensor": (shape, dtype)}, 1) as pool:
        pool.pin()
        return from_dlpack(pool.acquire()["tensor"])


class DummyTensorManager:
    """Packs arrays into the message itself, and unpacks them as tensors on `device`."""

    def __init__(self, device: Any = "cuda:0") -> None:
        self.device = torch.device(device)

    def next(self) -> dict[str, Any] | None:
        raise NotImplementedError("DummyTensorManager has no buffers")

    def pack(self, obj: object) -> bytes:
        message: bytes = msgpack.packb(obj, default=encode)
        return message

    def unpack(self, data: Any) -> Any:
        return msgpack.unpackb(data, object_hook=self._decode)

    def _decode(self, fields: dict[Any, Any]) -> Any:
        value = decode(fields)
        is_array = isinstance(value, np.ndarray)
        return torch.from_numpy(value.copy()).to(self.device) if is_array else value


class SharedTensorManager:
    """`num_buffers` sets of batch buffers, which workers fill and a consumer gets on `device`.

    It reaches other processes by fork or by pickling. `buffer_specs` maps each key to
    `(sample_shape, dtype)` and perhaps a fill value, which like `_queueclass` is ignored.
    """

    def __init__(
        self,
        num_buffers: int,
        batch_size: int,
        buffer_specs: Mapping[str, Sequence[Any]],
        device: Any = "cuda:0",
        _queueclass: object = None,
    ) -> None:
        if num_buffers == 1:
            warnings.warn("with one buffer, a worker waits while its batch is used", stacklevel=2)
        self.num_buffers = num_buffers
        self.batch_size = batch_size
        self.buffer_specs = {
            key: ((batch_size, *spec[0]), spec[1]) for key, spec in buffer_specs.items()
        }
        self.device = torch.device(device)
        self._is_on_host = self.device.type == "cpu"
        self._pool = _new_pool(self.buffer_specs, num_buffers)
        self._id = self._pool._handle.describe()[0]  # a ticket minus this is crumpets' set number

    def next(self) -> dict[str, Any] | None:
        """Waits for a free set and gives its arrays, or None once any process has closed this."""
        try:
            buffers = self._pool.acquire(timeout=None)
        except weightcast.PeerLostError:
            return None
        arrays = {}
        for key in buffers:
            arrays[key] = array = to_numpy(buffers[key])
            _lent[id(array)] = _forget_when_dropped(array), self._pool, buffers, key
        return arrays

    def pack(self, obj: object) -> bytes:
        """msgpack, in which each array from `next` is a reference. One `unpack` may follow."""
        tickets: dict[int, int] = {}  # by the index of the set

        def refer(value: object) -> object:
            lent = _lent.get(id(value))
            if lent is None or lent[1] is not self._pool:
                return encode(value)
            _, _, buffers, key = lent
            if buffers.index not in tickets:
                tickets[buffers.index] = buffers.send()
            reference = msgpack.packb(((tickets[buffers.index] - self._id) % _TICKET_LIMIT, key))
            return msgpack.ExtType(EXT_SHARED, reference)

        try:
            message: bytes = msgpack.packb(obj, default=refer)
        except BaseException:
            for ticket in tickets.values():  # nobody else will, so their sets would stay held
                self._pool.redeem(ticket)
            raise
        return message

    def unpack(self, data: Any) -> Any:
        """The object, with tensors on `device` for its references.

        Raises:
            weightcast.InvalidError: The message was unpacked before.
        """
        held: dict[int, weightcast.BufferSet | dict[str, torch.Tensor]] = {}

        def resolve(code: int, reference: bytes) -> object:
            if code != EXT_SHARED:
                return msgpack.ExtType(code, reference)
            number, key = msgpack.unpackb(reference)
            if number not in held:
                held[number] = self._redeem((number + self._id) % _TICKET_LIMIT)
            buffers = held[number]
            if isinstance(buffers, dict):
                return buffers[key].to(self.device)
            tensor = from_dlpack(buffers[key].__dlpack__())  # a capsule spares it many checks
            return tensor if self._is_on_host else self._upload(buffers, key, tensor)

        return msgpack.unpackb(data, object_hook=decode, ext_hook=resolve)

    def _redeem(self, ticket: int) -> weightcast.BufferSet | dict[str, torch.Tensor]:
        """The ticket's set, or its contents if the set was reused after its worker had gone."""
        try:
            return self._pool.redeem(ticket)
        except weightcast.InvalidError:
            tensors = {
                key: torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="cpu")
                for key, info in self._pool.tensors.items()
            }
            with contextlib.suppress(weightcast.NotFoundError):
                self._pool._handle.recover(ticket, listed(tensors, writable=True))
                return tensors
            raise

    def _upload(
        self, buffers: weightcast.BufferSet, key: str, tensor: torch.Tensor
    ) -> torch.Tensor:
        if self.device.type != "cuda":
            return tensor.to(self.device)
        uploaded = torch.empty_like(tensor, device=self.device)
        buffers.upload({key: uploaded})
        return uploaded

    def close(self) -> None:
        """Ends every `next`, in all processes. Messages under way can still be unpacked."""
        with contextlib.suppress(weightcast.ClosedError):
            self._pool.shutdown()


def _forget_when_dropped(array: object) -> object:
    key, forget = id(array), _lent.pop
    return weakref.ref(array, lambda _: forget(key))
