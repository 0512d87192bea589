"""ELF's `GCWrapper` and its helpers, over a batcher. Needs PyTorch and NumPy."""

from __future__ import annotations

import signal
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

import weightcast
from weightcast import InvalidError, MismatchError
from weightcast._buffers.numbers import as_array
from weightcast._waiting import EXISTENCE_TIMEOUT

from ._elf_batch import Batch, tensor_slice

__all__ = ["Allocator", "Batch", "Client", "GCWrapper", "GameContext", "tensor_slice"]

_Spec: TypeAlias = Mapping[str, Mapping[str, Any]]
_Callback: TypeAlias = Callable[..., Any] | None


class GameContext:
    """Stands for ELF's C++ object: the name that games find, and `{key: (row_shape, dtype)}`."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self.fields = dict(fields)
        self.batcher: weightcast.Batcher | None = None  # from `Allocator.spec2batches` on

    def ctx(self) -> GameContext:
        return self

    def stop(self) -> None:
        """Games that wait, and those that come later, get an error. Safe twice."""
        if self.batcher is not None:
            self.batcher.close()

    def _select(self, label: str, keys: list[str] | None) -> dict[str, Any]:
        if unknown := [key for key in keys or () if key not in self.fields]:
            raise MismatchError(f"label {label!r} names {unknown}, which the context lacks")
        return {key: self.fields[key] for key in keys or ()}


class Client:
    """A game's end. Threads may share one, and it reaches processes by fork or by pickling."""

    def __init__(self, name: str, *, timeout: float | None = EXISTENCE_TIMEOUT) -> None:
        self._batcher = weightcast.Batcher.attach(name, timeout=timeout)
        labels = self._batcher.labels.items()
        self._dtypes = {
            (name, key): row.dtype for name, at in labels for key, row in at.inputs.items()
        }

    def send_wait(
        self, label: str, inputs: Mapping[str, Any], *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Sends one row of arrays, tensors, lists or numbers, and returns its replies as arrays.

        Raises:
            weightcast.RejectedError: The callback raised, or gave a wrong reply.
            weightcast.PeerLostError: The model's process has stopped or died.
        """
        row = dict(inputs)
        for key, value in inputs.items():
            if not hasattr(value, "__dlpack__"):
                row[key] = as_array(key, value, self._dtypes.get((label, key)))
        replies = self._batcher.submit(label, row, timeout=timeout)
        return {key: np.asarray(reply) for key, reply in replies.items()}

    def close(self) -> None:
        self._batcher.close()


class Allocator:
    """Makes the buffers that a spec asks for."""

    @staticmethod
    def spec2batches(
        ctx: GameContext,
        batchsize: int,
        spec: _Spec,
        gpu: int | None,
        use_numpy: bool = False,
        num_recv: int = 1,
    ) -> tuple[list[dict[str, dict[str, Any]]], dict[str, list[int]], dict[int, str]]:
        """Creates the context's batcher, pinned if there is a `gpu`.

        Returns each buffer's "input" and "reply" tensors, each label's buffers, and the inverse.
        """
        labels = {
            name: weightcast.Label(
                ctx._select(name, entry.get("input")),
                ctx._select(name, entry.get("reply")),
                batch_size=entry.get("batchsize", batchsize),
                deadline=entry.get("timeout_usec", 0) / 1e6 or None,
                buffers=num_recv,
            )
            for name, entry in spec.items()
        }
        ctx.batcher = batcher = weightcast.Batcher(ctx.name, labels)
        if gpu is not None:
            batcher.pin(f"cuda:{gpu}")
        wrap: Callable[[Any], Any] = np.asarray if use_numpy else from_dlpack
        idx2name = dict(enumerate(name for name in labels for _ in range(num_recv)))
        batches = []
        for idx, name in idx2name.items():
            tensors = {k: wrap(view) for k, view in batcher.buffer(name, idx % num_recv).items()}
            sides = {"input": labels[name].inputs, "reply": labels[name].replies}
            batches.append({side: {k: tensors[k] for k in keys} for side, keys in sides.items()})
        name2idx = {name: [idx for idx in idx2name if idx2name[idx] == name] for name in labels}
        return batches, name2idx, idx2name


class _SharedMem:
    """What a callback can ask `Batch.smem`, and its options."""

    def __init__(self, idx: int, label: str, rows: int, batchsize: int) -> None:
        self._idx, self._label, self._rows, self._batchsize = idx, label, rows, batchsize

    def effective_batchsize(self) -> int:
        return self._rows

    def getSharedMemOptions(self) -> _SharedMem:
        return self

    def idx(self) -> int:
        return self._idx

    def label(self) -> str:
        return self._label

    def batchsize(self) -> int:
        return self._batchsize


class GCWrapper:
    """Serves the games of `GC` by calling one callback for each label.

    `spec` is `{label: {"input": keys, "reply": keys or None, "batchsize"?, "timeout_usec"?}}`.
    A `timeout_usec` runs from a batch's first row; without one, only full batches go out.
    """

    def __init__(
        self,
        GC: GameContext,
        batchsize: int,
        spec: _Spec,
        batchdim: int = 0,
        histdim: int | None = None,
        use_numpy: bool = False,
        gpu: int | None = None,
        params: Mapping[str, Any] | None = None,
        verbose: bool = True,
        num_recv: int = 1,
    ) -> None:
        self.GC = GC
        self.params = {} if params is None else params
        self.batchdim, self.histdim, self.gpu = batchdim, histdim, gpu
        self.batches, self.name2idx, self.idx2name = Allocator.spec2batches(
            GC.ctx(), batchsize, spec, gpu, use_numpy, num_recv
        )
        assert GC.batcher is not None
        self._batcher = GC.batcher
        self._sizes = {name: label.batch_size for name, label in self._batcher.labels.items()}
        self._callbacks: dict[str, _Callback] = {}
        self._batch_counts: Counter[str] = Counter()
        self._row_counts: Counter[str] = Counter()
        for sides in self.batches:
            for tensors in sides.values():
                tensors.update({key: self._oriented(key, t) for key, t in tensors.items()})

    def _oriented(self, key: str, tensor: Any) -> Any:
        """A view with the rows, which lie one after another in memory, along `batchdim`."""
        if self.batchdim >= tensor.ndim:
            self.stop()
            raise InvalidError(f"{key!r} has too few dimensions for batchdim={self.batchdim}")
        move: Any = np.moveaxis if isinstance(tensor, np.ndarray) else torch.movedim
        return move(tensor, 0, self.batchdim) if self.batchdim else tensor

    def reg_has_callback(self, key: str) -> bool:
        """Whether the spec has that label."""
        return key in self.name2idx

    def reg_callback(self, key: str, cb: _Callback) -> bool:
        """`cb(batch, ...)` returns a dict with the reply keys. With none, it may be None."""
        if not self.reg_has_callback(key):
            raise InvalidError(f"the spec has no label {key!r}")
        self._callbacks[key] = cb
        return True

    def reg_callback_if_exists(self, key: str, cb: _Callback) -> bool:
        return self.reg_has_callback(key) and self.reg_callback(key, cb)

    def _require_callback(self, label: str) -> None:
        if label not in self._callbacks:
            raise InvalidError(f"label {label!r} has no callback")

    def start(self) -> None:
        """Checks that every label has a callback. Games run by themselves."""
        for label in self.name2idx:
            self._require_callback(label)

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Serves one batch. If that raises, so do the batch's games."""
        with self._batcher.next() as batch:
            self._require_callback(batch.label)
            idx = self.name2idx[batch.label][batch.buffer]
            callback = self._callbacks[batch.label]
            reply = callback(self._inputs(batch, idx), *args, **kwargs) if callback else None
            self._write_reply(batch, idx, reply if isinstance(reply, Mapping) else {})
            batch.reply()
        self._batch_counts[batch.label] += 1
        self._row_counts[batch.label] += batch.rows

    def _cut(self, idx: int, side: str, rows: int) -> Batch:
        whole = Batch(self.GC, self.batchdim, self.histdim)
        whole.batch = self.batches[idx][side]
        return whole.first_k(rows)

    def _inputs(self, batch: weightcast.Batch, idx: int) -> Batch:
        inputs = self._cut(idx, "input", batch.rows)
        if self.gpu is not None:  # the batcher's upload keeps the buffer until the copy has run
            device = f"cuda:{self.gpu}"
            inputs = inputs._map(lambda t: torch.empty_like(torch.as_tensor(t), device=device))
            batch.upload({key: t.movedim(self.batchdim, 0) for key, t in inputs.batch.items()})
        inputs.batchsize, inputs.max_batchsize = batch.rows, self._sizes[batch.label]
        inputs.smem = _SharedMem(idx, batch.label, batch.rows, inputs.max_batchsize)
        return inputs

    def _write_reply(self, batch: weightcast.Batch, idx: int, reply: Mapping[str, Any]) -> None:
        target = self._cut(idx, "reply", batch.rows)
        given = {key for key, value in reply.items() if value is not None}
        if given != target.batch.keys():
            raise MismatchError(
                f"the callback of {batch.label!r} must return {sorted(target.batch)}, "
                f"and returned {sorted(given, key=str)}"
            )
        target.copy_from(reply)

    def stop(self) -> None:
        """Games that wait, and those that come later, get an error. Safe twice."""
        self.GC.stop()

    def reg_sig_int(self) -> None:
        """Makes Ctrl-C stop the games and end the process with status 0."""

        def leave(*_: object) -> None:
            self.stop()
            sys.exit(0)

        signal.signal(signal.SIGINT, leave)

    def printSummary(self) -> None:
        for label in self.name2idx:
            print(f"{label}: {self._row_counts[label]} rows in {self._batch_counts[label]} batches")
