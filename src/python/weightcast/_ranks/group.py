"""The one adapter to `torch.distributed`.

The ranks of a learner or a reader never use their process group's collectives. Those would have to
keep in order with the program's own, a timeout would ruin the group, and with NCCL a lost rank
would make PyTorch's watchdog end the process. So a `Group` meets through the process group's store,
and then opens Gloo connections of its own. Only a relay on the host, which has a process group to
itself, calls that group's collectives, through a `Link`.
"""

import atexit
import contextlib
import ctypes
import json
import math
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from .. import _errors
from .._errors import Error, InvalidError, InvalidTypeError, PeerLostError
from .._torch.distributed import options_for, store_of
from .._torch.tensors import loaded_torch

T = TypeVar("T")

_SIGNAL_CHECK = timedelta(seconds=0.25)
_POLL_SECONDS = 0.01
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1, 365 * 86_400
_FRAME_BYTES = 256  # most messages fit, and then need no second collective
_LENGTH_BYTES = 8
_MOST_RANKS_FOR_ALL_TO_ALL = 64  # each then gets some tens of kilobytes for one sum
_REOPEN, _RECONNECT = "close this and open it anew on every rank", "connect the relay anew"

# Keeps a destructor from waiting, even at exit, for a collective or for threads lost in a fork.
_leak = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
# A Gloo thread that drops a tensor while the interpreter shuts down would abort the process.
_connected: "weakref.WeakSet[Group]" = weakref.WeakSet()
atexit.register(lambda: list(map(Group.close, _connected)))


def world_or(group: Any) -> Any:
    """That process group, or for None the one of all ranks."""
    distributed = sys.modules.get("torch.distributed")
    if group is None:
        if distributed is None or not distributed.is_initialized():
            raise InvalidError("there is no process group: call init_process_group() first")
        return distributed.group.WORLD
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise InvalidTypeError(
            "group must be a torch.distributed process group that has this rank, such as "
            f"torch.distributed.group.WORLD or mesh.get_group(), not {group!r}"
        )
    return group


def poll(look: Callable[[], T | None], timeout: float | None) -> T | None:
    """Looks until the answer is true or the time is up. A store's own wait ignores Ctrl-C."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not (answer := look()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return answer


def byte_tensor(buffer: bytearray) -> Any:
    return loaded_torch().frombuffer(buffer, dtype=loaded_torch().uint8)


def _clamp(seconds: float | None) -> timedelta:
    seconds = _LONGEST_SECONDS if seconds is None else float(seconds)
    return timedelta(seconds=min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS))


@contextlib.contextmanager
def _talking(remedy: str = _REOPEN) -> Iterator[None]:
    """Goes around calls that reach other ranks, and nothing else: PyTorch reports a lost rank with
    the same `RuntimeError` as a local failure, such as running out of memory."""
    try:
        yield
    except RuntimeError as error:
        traceback.clear_frames(error.__traceback__)  # their work would keep the connections open
        raise PeerLostError(f"a rank has died, closed or gone silent; {remedy}: {error}") from None


def _wait(work: Any) -> None:
    """Waits for a collective in slices, so that Ctrl-C gets through."""
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):  # a real failure is raised again below
            work.wait(_SIGNAL_CHECK)
    work.wait()


def _words_and_bytes(size_bytes: int) -> tuple[Any, memoryview]:
    """A new tensor, and a view of its memory that is valid for as long as the tensor lives."""
    tensor = loaded_torch().empty(size_bytes // 8, dtype=loaded_torch().int64, device="cpu")
    array = (ctypes.c_char * size_bytes).from_address(tensor.data_ptr())
    return tensor, memoryview(array).cast("B")


class Link:
    """A relay's collectives over a process group. After a failure it must not be used again."""

    def __init__(self, process_group: Any, timeout: float | None) -> None:
        self._process_group, self._size = process_group, int(process_group.size())
        self._buffers: dict[int, tuple[Any, memoryview, Any, memoryview]] = {}
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        """None leaves the group's own."""
        timeout = None
        if seconds is not None and seconds < 1e9:
            timeout = timedelta(seconds=max(float(seconds), 0.001))
        self._broadcast_options = options_for("Broadcast", timeout)
        self._to_all_options = options_for("AllToAll", timeout)
        self._reduce_options = options_for("Allreduce", timeout)

    def broadcast(self, view: object) -> None:
        """Fills the view with rank 0's. It is a slot's memory, so even Ctrl-C waits for the end."""
        tensor = loaded_torch().from_dlpack(view)
        with _talking(_RECONNECT):
            work = self._process_group.broadcast([tensor], self._broadcast_options)
            try:
                work.wait()
            finally:  # a signal's handler may have raised before the wait began
                work.wait()

    def exchange(self, message: bytes) -> bytes:
        """Messages of 64-bit words, end to end, that add up to the sum of every rank's message.

        Gloo's all-reduce goes round a ring of the ranks. An all-to-all takes one hop, which for a
        short message is several times quicker. But it brings each rank a message from every other,
        so a large group uses the all-reduce. Both work on copies, which Ctrl-C can leave behind.
        """
        group, is_small = self._process_group, self._size <= _MOST_RANKS_FOR_ALL_TO_ALL
        copies = message * self._size if is_small else message
        if (size_bytes := len(copies)) not in self._buffers:
            self._buffers[size_bytes] = *_words_and_bytes(size_bytes), *_words_and_bytes(size_bytes)
        sent, sent_bytes, received, received_bytes = self._buffers[size_bytes]
        sent_bytes[:] = copies
        with _talking(_RECONNECT):
            if is_small:
                _wait(group.alltoall_base(received, sent, [], [], self._to_all_options))
                return bytes(received_bytes)
            _wait(group.allreduce([sent], self._reduce_options))
            return bytes(sent_bytes)


class Group:
    """The ranks of one publisher, subscriber or relay. Values travel between them as JSON.

    Every rank makes the same calls of `connect`, `gather`, `agree` and `do`, in the same order.
    Once a rank has left one of those midway, the ranks are out of step for good, so it closes.

    Attributes:
        timeout: Seconds that each call waits for the other ranks; at first, the store's.
    """

    _gloo: Any = None

    def __init__(self, process_group: Any, purpose: str) -> None:
        store = store_of(world_or(process_group))
        self.rank, self.size = int(process_group.rank()), int(process_group.size())
        self._pid, self._is_closed, self._exchanges = os.getpid(), False, 0
        self.timeout: float | None = store.timeout.total_seconds()
        # Each rank counts its groups, and the nth of every rank are one. A rank that never came to
        # a group has not counted it, so it skips those that the others have abandoned.
        while True:
            with _talking():
                serial = store.add(f"weightcast/{purpose}s of rank {self.rank}", 1)
            prefix = f"weightcast/{purpose} {serial}"
            self._store = loaded_torch().distributed.PrefixStore(prefix, store)
            if not self.peek("abandoned"):
                break

    def post(self, key: str, value: object) -> None:
        """Leaves a value in the store, where it stays for good. Waits for no other rank."""
        with _talking():
            self._store.set(key, json.dumps(value))

    def peek(self, key: str) -> Any:
        """The value that some rank has posted, or None."""
        with _talking():
            return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def connect(self) -> None:
        """Moves all further exchanges from the store to Gloo connections."""
        gloo = loaded_torch().distributed.ProcessGroupGloo
        with self._exchange():
            self._gloo = gloo(self._store, self.rank, self.size, _clamp(self.timeout))
        _connected.add(self)

    def close(self) -> None:
        """The other ranks then find this one lost."""
        if self._gloo is not None and self._pid != os.getpid():
            _leak(self._gloo)
        self._gloo, self._is_closed = None, True

    __del__ = close

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        if self._is_closed:
            raise PeerLostError(f"a rank was lost earlier; {_REOPEN}")
        try:
            with _talking():
                yield
        except BaseException:
            self.close()
            raise

    def _gather_in_store(self, value: object) -> list[Any]:
        self._exchanges += 1
        keys = [f"exchange {self._exchanges}/{rank}" for rank in range(self.size)]
        self.post(keys[self.rank], value)
        try:
            if not poll(lambda: self._store.check(keys), _clamp(self.timeout).total_seconds()):
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                raise PeerLostError(f"ranks {late} have not called in time")
        except BaseException:
            self.post("abandoned", True)
            raise
        return [self.peek(key) for key in keys]

    def _gather_frames(self, message: bytes, size_bytes: int) -> list[bytearray]:
        frames = [bytearray(size_bytes) for _ in range(self.size)]
        own = byte_tensor(bytearray(message[:size_bytes].ljust(size_bytes)))
        gloo, options = self._gloo, options_for("Allgather", _clamp(self.timeout))
        work = gloo.allgather([list(map(byte_tensor, frames))], [own], options)
        try:
            _wait(work)
        finally:
            if not work.is_completed():
                _leak(gloo)
        return frames

    def gather(self, value: object) -> list[Any]:
        """Each rank's value."""
        with self._exchange():
            if self._gloo is None:
                return self._gather_in_store(value)
            message = json.dumps(value).encode()
            message = len(message).to_bytes(_LENGTH_BYTES, "little") + message
            frames = self._gather_frames(message, _FRAME_BYTES)
            longest = max(int.from_bytes(frame[:_LENGTH_BYTES], "little") for frame in frames)
            if _LENGTH_BYTES + longest > _FRAME_BYTES:
                frames = self._gather_frames(message, _LENGTH_BYTES + longest)
            return [json.loads(frame[_LENGTH_BYTES:]) for frame in frames]

    def agree(self, action: Callable[[], object]) -> list[Any]:
        """Each rank's result of its action. If any action raises, every rank raises.

        All raise the same kind of error as the lowest rank that failed, so that all take the same
        way from there. An error that is not weightcast's reaches the others as `InvalidError`.
        """
        try:
            result = action()
        except BaseException as error:
            if self._is_closed or not isinstance(error, Exception):  # Ctrl-C waits for nobody
                self.close()
                raise
            kind = type(error).__name__ if isinstance(error, Error) else ""
            _raise_first(self.gather({"error": (kind, str(error) if kind else repr(error))}), kind)
            raise
        answers = self.gather({"result": result})
        _raise_first(answers, None)
        return [answer["result"] for answer in answers]

    @contextlib.contextmanager
    def watching_first_rank(self, key: str) -> Iterator[Callable[[], None]]:
        """For work in which the other ranks wait for rank 0 by other means. If rank 0 fails in the
        block, the function that it yields raises that error on the others."""

        def check() -> None:
            if self.rank != 0 and (answer := self.peek(key)):
                _raise_first([answer], None)

        try:
            yield check
        except Error as error:
            if self.rank == 0:
                self.post(key, {"error": (type(error).__name__, str(error))})
            raise

    def do(self, action: Callable[[], T]) -> T:
        """As `agree`, for a result that stays on its rank."""
        results: list[T] = []
        try:
            self.agree(lambda: results.append(action()))
            return results[0]
        finally:
            results.clear()  # a traceback would keep the result, which may pin a slot

    def send(self, tensor: Any, rank: int) -> None:
        with self._exchange():
            self._gloo.send([tensor], rank, 0).wait(_clamp(self.timeout))

    def receive(self, tensor: Any, rank: int) -> None:
        with self._exchange():
            self._gloo.recv([tensor], rank, 0).wait(_clamp(self.timeout))


def _raise_first(answers: list[Any], own_kind: str | None) -> None:
    """Raises the lowest rank's error, unless this rank has one of that kind to raise itself."""
    for rank, answer in enumerate(answers):
        if "error" in answer:
            kind, text = answer["error"]
            if kind != own_kind:
                raise getattr(_errors, kind, InvalidError)(f"rank {rank} gave up: {text}")
            return
