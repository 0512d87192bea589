"""Many clients' rows as one batch for a server, and its replies back to each."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._errors import InvalidError, InvalidTypeError, MismatchError, PeerLostError, nearest
from .._lifetime import Attached, Closable
from .._torch.tensors import loaded_torch
from .._types import Device
from .._waiting import EXISTENCE_TIMEOUT, warn
from .._weights.arguments import device_number
from .._weights.dlpack import classify, to_numpy
from .._weights.flatten import describe
from .._weights.spec import Spec, listed, require_mapping, without_data
from .numbers import NUMBERS, as_array


@dataclass(frozen=True)
class Label:
    """A kind of request.

    Attributes:
        inputs: Maps each field's name to the `(shape, dtype)` of one row, or to a tensor like it.
        replies: The same. A name in both is one field, which the reply overwrites.
        batch_size: How many rows make a batch full.
        deadline: Seconds from its first row until a batch goes out anyway; None for never.
        buffers: How many batches can be filling, waiting or being served at once.
    """

    inputs: Spec
    replies: Spec
    batch_size: int
    deadline: float | None = 0.001
    buffers: int = 3


def _as_tuple(name: str, label: Label) -> tuple[Any, ...]:
    """A label as the extension module takes it."""
    if not isinstance(label, Label):
        raise InvalidTypeError(f"label {name!r} must be a weightcast.Label, not {label!r}")
    if label.buffers == 0:  # the library would take 0 for its default
        raise InvalidError(f"label {name!r} needs at least one buffer")
    fields = without_data(label.inputs), without_data(label.replies)
    return name, *fields, label.batch_size, label.deadline, label.buffers


@functools.lru_cache(64)
def _converter(kind: type) -> Callable[[Any], Any] | None:
    """What turns a view into a tensor of that type's framework."""
    if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
        return to_numpy
    return loaded_torch().from_dlpack if classify(kind)[1] else None


class Batch(Closable):
    """Rows for the server to answer, with `reply` or `reject`.

    It is rejected if it is left unanswered: at the end of its `with` block, or when it and its
    views are dropped. After the answer its views stay mapped, but other requests overwrite them.

    Attributes:
        label: The label's name.
        buffer: Which of the label's buffers it is in.
        rows: How many rows it has: the first dimension of each view.
    """

    __slots__ = ("_batch", "buffer", "label", "rows")

    _instead_of_pickling = "only its server can answer it"

    def __init__(self, batch: _native.Batch, label: str, buffer: int, rows: int) -> None:
        self._batch = batch
        self.label = label
        self.buffer = buffer
        self.rows = rows

    @property
    def inputs(self) -> dict[str, _native.View]:
        """Contiguous views of what the clients wrote, for `torch.from_dlpack` and its like."""
        return self._batch.inputs()

    @property
    def replies(self) -> dict[str, _native.View]:
        """Views to fill before a `reply()` with no tensors. They start as zeros or as inputs."""
        return self._batch.replies()

    def upload(self, tensors: Mapping[str, Any]) -> None:
        """Copies fields into the tensors of the same names; to a GPU, on the current stream."""
        self._batch.upload(listed(tensors, writable=True))

    def reply(self, tensors: Mapping[str, Any] | None = None) -> None:
        """Answers with a tensor for each reply field, or else with what is in `replies`.

        A copy from a GPU is queued on the current stream, and the clients wake when it ends.
        If this raises, the batch is still open.
        """
        self._batch.reply(None if tensors is None else listed(tensors, writable=False))

    def reject(self, reason: object) -> None:
        """Makes each of its clients raise `RejectedError`, with the start of the reason."""
        text = str(reason).replace("\0", r"\0").encode(errors="backslashreplace")
        self._batch.reject(text)

    def close(self) -> None:
        """Rejects it unless it has been answered."""
        if self._batch.is_open:
            self.reject("it was left unanswered")

    @property
    def closed(self) -> bool:
        """Whether it has been answered."""
        return not self._batch.is_open

    def _abandon(self, error: BaseException) -> None:
        if self._batch.is_open:
            self.reject(repr(error))

    def _detail(self) -> str:
        return f"of {self.rows} rows for {self.label!r}"


class Batcher(Attached[_native.Batcher]):
    """Creates the batcher `name` and is its server. Any thread may also submit through it.

    Args:
        name: What clients attach to.
        labels: The kinds of request, by name.

    Closing it tells the clients that the server has finished. After an exception in its `with`
    block, or if it is never closed, they take the server for lost.

    Raises:
        ExistsError: A live server owns the name.
    """

    def __init__(self, name: str, labels: Mapping[str, Label]) -> None:
        require_mapping(labels)
        tuples = tuple(_as_tuple(*item) for item in labels.items())
        super().__init__(name, _native.Batcher.create(name, tuples))
        self._read_labels()

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = EXISTENCE_TIMEOUT) -> Batcher:
        """Opens a batcher as a client, waiting for it to exist."""
        self = cls.__new__(cls)
        Attached.__init__(self, name, _native.Batcher.attach(name, timeout))
        self._read_labels()
        return self

    def _read_labels(self) -> None:
        labels = self.labels
        self._label_names = list(labels)
        self._input_dtypes = {
            (name, field): row.dtype
            for name, label in labels.items()
            for field, row in label.inputs.items()
        }

    def submit(
        self,
        label: str,
        inputs: Mapping[str, Any],
        *,
        rows: int | None = None,
        timeout: float | None = None,
        retry: bool = False,
    ) -> dict[str, Any]:
        """Sends one row, waits, and returns its replies in new memory.

        They are NumPy arrays or PyTorch tensors if the first tensor among the inputs is one, and
        else DLPack objects. Inputs that are all numbers or lists give NumPy arrays.

        Args:
            label: The kind of request.
            inputs: For each input field a tensor on the CPU, a number or a list of numbers. Floats
                are cast to a floating-point field, and anything else must fit its field exactly.
            rows: Send this many rows, as every tensor's first dimension. They share one batch.
            timeout: Seconds after which the request is withdrawn.
            retry: If the server is lost, wait for its successor and send the request again. It
                may then be served twice.

        Raises:
            RejectedError: The server rejected the batch.
            PeerLostError: The server has finished, or without `retry` is lost. A later one will
                serve this client.
        """
        if rows == 0:  # the library would take 0 for one row
            raise InvalidError("a request needs at least one row")
        tensors, kind = self._tensors(label, inputs)
        started = 0.0 if timeout is None else time.monotonic()
        replies: dict[str, Any] | None = None
        try:
            replies = self._handle.submit(label, tensors, rows or 0, timeout, False)
        except PeerLostError as error:
            if error.finished or not retry:
                raise
            warn(f"{error}; waiting for a new server")
        if replies is None:
            left = None if timeout is None else max(0.0, timeout - (time.monotonic() - started))
            replies = self._handle.submit(label, tensors, rows or 0, left, True)
        if convert := _converter(kind):
            for name, view in replies.items():
                replies[name] = convert(view)
        return replies

    def _tensors(self, label: str, inputs: Mapping[str, Any]) -> tuple[_native.Tensors, type]:
        """The inputs with arrays in place of numbers, and the type that the replies should have."""
        require_mapping(inputs)
        arrays, kind = {}, None
        for field, value in inputs.items():
            if isinstance(value, NUMBERS):
                arrays[field] = as_array(field, value, self._input_dtypes.get((label, field)))
            elif kind is None:
                kind = type(value)
        if arrays:
            inputs, kind = {**inputs, **arrays}, kind or sys.modules["numpy"].ndarray
        return listed(inputs, writable=False), kind or object

    def next(self, timeout: float | None = None) -> Batch:
        """For the server: waits for a batch that is full or due, the oldest of any label."""
        batch, label, buffer, rows = self._handle.next(timeout)
        return Batch(batch, self._label_names[label], buffer, rows)

    def buffer(self, label: str, index: int) -> dict[str, _native.View]:
        """Views of a whole buffer, for making tensors once. A batch is their first rows."""
        if label not in self._label_names:
            hint = nearest(label, self._label_names)
            raise MismatchError(f"batcher {self._name!r} has no label {label!r}{hint}")
        return self._handle.buffer(self._label_names.index(label), index)

    def pin(self, device: Device = "cuda") -> None:
        """Pins this process's mapping for every GPU, as the first copy to or from one would."""
        self._handle.pin(device_number(device))

    @property
    def labels(self) -> dict[str, Label]:
        """The kinds of request, with a `TensorInfo` for each field."""
        return {
            name: Label(describe(inputs), describe(replies), size, deadline, buffers)
            for name, inputs, replies, size, deadline, buffers in self._handle.labels()
        }
