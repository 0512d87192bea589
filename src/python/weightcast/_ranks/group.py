"""How the ranks of a `torch.distributed` process group talk, on behalf of one object.

The group's own collectives are never used. They would have to keep in order with the program's,
a timeout would ruin the group, and with NCCL a lost rank would make PyTorch's watchdog end the
process. So ranks meet through the group's store, and then open Gloo connections of their own.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from .. import _errors
from .._errors import Error, InvalidError, InvalidTypeError, PeerLostError
from .._torch.tensors import loaded_torch

T = TypeVar("T")

_SIGNAL_CHECK = timedelta(seconds=0.25)
_STORE_POLL_SECONDS = 0.01
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1, 365 * 86_400
_FRAME_BYTES = 256  # most messages fit, and need no second collective
_LENGTH_BYTES = 8

# Connections whose destructor would wait for a collective, or for threads that a fork left behind.
_abandoned: list[object] = []


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return loaded_torch().distributed.distributed_c10d._get_process_group_store(group)  # older


def _error_like(kind: str, message: str) -> Exception:
    found = getattr(_errors, kind, InvalidError)
    return (found if issubclass(found, Error) else InvalidError)(message)


class Group:
    """Every rank makes the same calls in the same order. Values travel as JSON.

    Attributes:
        timeout: Seconds that each call waits for the others, once connected.
    """

    _gloo: Any = None

    def __init__(self, group: Any) -> None:
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not isinstance(group, distributed.ProcessGroup):
            raise InvalidTypeError(
                "group must be a torch.distributed process group that has this rank, such as "
                f"torch.distributed.group.WORLD or mesh.get_group(), not {group!r}"
            )
        self._pid = os.getpid()
        self._torch = loaded_torch()
        self.rank: int = group.rank()
        self.size: int = group.size()
        store = store_of(group)
        serial = store.add(f"weightcast/links of rank {self.rank}", 1)
        self.store = distributed.PrefixStore(f"weightcast/link {serial}", store)
        self.timeout: float | None = store.timeout.total_seconds()
        self._meetings = 0
        self._is_closed = False

    def connect(self) -> None:
        """Until now the ranks talked through the store, where each message stays for good."""
        with self.guarded():
            self._gloo = self._torch.distributed.ProcessGroupGloo(
                self.store, self.rank, self.size, self.patience()
            )

    def close(self) -> None:
        """The other ranks find this one lost."""
        if self._gloo is not None and self._pid != os.getpid():
            _abandoned.append(self._gloo)
        self._gloo, self._is_closed = None, True

    __del__ = close

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around an exchange that the ranks cannot resume once one of them has left it."""
        if self._is_closed:
            raise PeerLostError(
                "a rank was lost earlier; close this and open it anew on every rank"
            )
        try:
            yield
        except BaseException as error:
            self.close()
            traceback.clear_frames(error.__traceback__)  # their work keeps the connections open
            if not isinstance(error, RuntimeError):
                raise
            raise PeerLostError(
                "a rank has died, closed or gone silent; close this and open it anew on every "
                f"rank: {error}"
            ) from None

    def patience(self) -> timedelta:
        seconds = _LONGEST_SECONDS if self.timeout is None else float(self.timeout)
        return timedelta(seconds=min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS))

    def _gather_in_store(self, message: bytes) -> list[bytes]:
        self._meetings += 1
        keys = [f"meeting {self._meetings}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], message)
        deadline = time.monotonic() + self.patience().total_seconds()
        while not self.store.check(keys):  # the store's own wait is deaf to Ctrl-C
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                raise PeerLostError(f"ranks {late} have not called in time")
            time.sleep(_STORE_POLL_SECONDS)
        return [self.store.get(key) for key in keys]

    def _gather_frames(self, message: bytes, size_bytes: int) -> list[bytearray]:
        frames = [bytearray(size_bytes) for _ in range(self.size)]
        own = bytearray(message[:size_bytes].ljust(size_bytes))
        options = self._torch.distributed.distributed_c10d.AllgatherOptions()
        options.timeout = self.patience()
        gloo = self._gloo
        work = gloo.allgather([list(map(self._wrap, frames))], [self._wrap(own)], options)
        try:
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                    work.wait(_SIGNAL_CHECK)
        except BaseException:
            _abandoned.append(gloo)
            raise
        work.wait()
        return frames

    def _gather_over_gloo(self, message: bytes) -> list[bytes]:
        message = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        frames = self._gather_frames(message, _FRAME_BYTES)
        longest = max(int.from_bytes(frame[:_LENGTH_BYTES], "little") for frame in frames)
        if _LENGTH_BYTES + longest > _FRAME_BYTES:
            frames = self._gather_frames(message, _LENGTH_BYTES + longest)
        return [bytes(frame[_LENGTH_BYTES:]) for frame in frames]

    def _wrap(self, buffer: bytearray) -> Any:
        return self._torch.frombuffer(buffer, dtype=self._torch.uint8)

    def gather(self, value: object) -> list[Any]:
        """Each rank's value."""
        with self.guarded():
            gather = self._gather_in_store if self._gloo is None else self._gather_over_gloo
            return [json.loads(message) for message in gather(json.dumps(value).encode())]

    def agree(self, action: Callable[[], object]) -> list[Any]:
        """Each rank's result of its action. If any of them raises, every rank does."""
        try:
            result = action()
        except Exception as error:
            ours = isinstance(error, Error)
            complaint = type(error).__name__ if ours else "", str(error) if ours else repr(error)
            answers = self.gather({"complaint": complaint})
            self._raise_first(answers, unless=complaint[0])
            raise
        except BaseException:  # such as Ctrl-C, which must not wait for the others
            self.close()
            raise
        answers = self.gather({"result": result})
        self._raise_first(answers, unless=None)
        return [answer["result"] for answer in answers]

    def _raise_first(self, answers: list[Any], unless: str | None) -> None:
        """All raise the lowest rank's kind of error, so that all take the same way from there."""
        for rank, answer in enumerate(answers):
            if "complaint" in answer:
                kind, text = answer["complaint"]
                if kind != unless:
                    raise _error_like(kind, f"rank {rank} gave up: {text}")
                return

    def do(self, action: Callable[[], T]) -> T:
        """As `agree`, for a result that stays on its rank."""
        results: list[T] = []
        try:
            self.agree(lambda: results.append(action()))
            return results[0]
        finally:
            results.clear()

    def send(self, tensor: Any, rank: int) -> None:
        """Within `guarded`, as is `receive`."""
        self._gloo.send([tensor], rank, 0).wait(self.patience())

    def receive(self, tensor: Any, rank: int) -> None:
        self._gloo.recv([tensor], rank, 0).wait(self.patience())

    def send_value(self, value: object, rank: int) -> None:
        message = bytearray(json.dumps(value).encode())
        self.send(self._wrap(bytearray(len(message).to_bytes(_LENGTH_BYTES, "little"))), rank)
        self.send(self._wrap(message), rank)

    def receive_value(self, rank: int) -> Any:
        length = bytearray(_LENGTH_BYTES)
        self.receive(self._wrap(length), rank)
        message = bytearray(int.from_bytes(length, "little"))
        self.receive(self._wrap(message), rank)
        return json.loads(message)
