"""The mean and variance of all the rows that any process has seen, for normalising observations."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from .. import _native
from .._errors import (
    InvalidError,
    InvalidTypeError,
    MismatchError,
    MissingKeyError,
    UnavailableError,
)
from .._lifetime import Attached
from .._torch.tensors import is_torch_tensor, loaded_torch
from .._types import is_a
from .._weights.blanks import Blanks
from .._weights.spec import listed, without_data
from .._weights.trees import TensorInfo
from .reducer import Timeout, call_timeout, existence_timeout, log_resumed, positive

_ARRAYS = ("mean", "var", "mean_residual")


@functools.cache
def _numpy() -> Any:
    try:
        return importlib.import_module("numpy")
    except ImportError as error:
        raise UnavailableError("install numpy to read statistics, or to pass lists") from error


def _shape_of(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if hasattr(shape, "__iter__") else (shape,)
    if not all(isinstance(size, Integral) for size in sizes):
        raise InvalidTypeError(f"shape must be a tuple of integers, not {shape!r}")
    return tuple(map(int, sizes))


def _as_array(value: Any, what: str) -> Any:
    """Numbers, in lists or not, as a NumPy array."""
    if isinstance(value, Mapping):
        raise InvalidTypeError(f"{what} is a mapping; make one RunningMeanStd for each of its keys")
    problem = f"{what} must be a tensor, a real number or an evenly nested list of them"
    try:
        array = _numpy().asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidTypeError(f"{problem}: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InvalidTypeError(f"{problem}, not this {type(value).__name__}")
    return array


def _blank_for(batch: Any) -> Any:
    """A tensor for the result. Integers give the floats that their framework's division gives."""
    if is_torch_tensor(batch):
        dtype = batch.dtype if batch.is_floating_point() else loaded_torch().get_default_dtype()
        return batch.new_empty(batch.shape, dtype=dtype)
    if type(batch).__module__ == "numpy":  # the short way
        return _numpy().empty(batch.shape, "d" if batch.dtype.kind in "biu" else batch.dtype)
    if is_a(batch, "jax", "Array"):
        dtype = sys.modules["jax"].numpy.result_type(batch.dtype, float)
        return _numpy().empty(batch.shape, dtype)
    name = getattr(batch.dtype, "name", "")
    info = TensorInfo(tuple(batch.shape), name if name.startswith("float") else "float64")
    return Blanks.like(batch).make(info)


def _is_recorded(tensor: Any) -> bool:
    """Whether PyTorch records what is done with it. It would not see the library's work."""
    torch = loaded_torch()
    return bool((tensor.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing())


class RunningMeanStd(Attached[_native.MeanStd]):
    """Creates the statistics `name`, and owns them.

    They are those of every row that any process has given to `update`, in float64. Before the first
    row the mean is 0 and the variance 1. Workers go on while the owner is dead, and its successor
    finds their updates.

    Args:
        name: What workers and subscribers find it by.
        shape: The shape of one row, such as an observation's.
        resume: Keep the statistics that workers hold from an earlier owner.
        timeout: Seconds that an update may wait for another worker's; by default 60.

    Attributes:
        shape: The shape of one row.
        resumed: Whether this object, as the owner, kept the statistics that its predecessor left.

    Raises:
        ExistsError: A live process owns the name.
    """

    resumed = False

    def __init__(
        self,
        name: str,
        shape: int | Sequence[int] = (),
        *,
        resume: bool = True,
        timeout: Timeout = ...,
    ) -> None:
        row = without_data({"row": (_shape_of(shape), "float64")})
        handle, self.resumed = _native.MeanStd.create(name, row, resume, call_timeout(timeout))
        self._start(name, handle, timeout)
        if self.resumed:
            log_resumed(self)

    @classmethod
    def attach(cls, name: str, *, timeout: Timeout = ...) -> RunningMeanStd:
        """Opens the statistics as a further worker, waiting for them to exist."""
        self = cls.__new__(cls)
        self._start(name, _native.MeanStd.attach(name, existence_timeout(timeout)), timeout)
        return self

    def _start(self, name: str, handle: _native.MeanStd, timeout: Timeout) -> None:
        super().__init__(name, handle)
        self._given_timeout, self._timeout = timeout, call_timeout(timeout)
        self.shape = handle.shape()

    def _attach(self) -> _native.MeanStd:
        return _native.MeanStd.attach(self._name, existence_timeout(self._given_timeout))

    def _unpickler(self) -> Callable[..., object]:
        return functools.partial(super()._unpickler(), timeout=self._given_timeout)

    def _as_batch(self, value: Any, what: str) -> Any:
        kind = type(value).__name__  # far quicker to ask than `is_a`
        if kind == "MaskedArray":
            raise InvalidTypeError(f"{what} has a mask, which would be ignored; pass a plain array")
        if kind.endswith("Tracer") and is_a(value, "jax.core", "Tracer"):
            raise InvalidError(
                f"{what} has no values under jax.jit and its like; call this outside, or pass the "
                "results of read() to the traced function"
            )
        if hasattr(type(value), "__dlpack__"):
            return value
        array = _as_array(value, what)
        return array.reshape(0, *self.shape) if array.shape == (0,) else array

    def update(self, batch: Any) -> None:
        """Counts the rows of `batch`. Every process sees them once this returns.

        Args:
            batch: One row, or rows under any number of leading dimensions.

        Raises:
            MismatchError: The batch's shape does not end in a row's. Nothing has changed.
            InvalidError: The batch holds a NaN or an infinity. Nothing has changed.
        """
        tensors = _native.Tensors(("batch",), (self._as_batch(batch, "batch"),), None, False)
        self._handle.update(tensors, self._timeout)

    def normalize(self, x: Any, *, epsilon: float = 1e-8, clip: float | None = None) -> Any:
        """Returns `(x - mean) / sqrt(var + epsilon)`, from one reading, and counts nothing.

        The result is new, and of the framework, device and floating-point dtype of `x`.

        Args:
            x: One row, or rows under any number of leading dimensions.
            epsilon: Keeps an element that has never varied from being divided by zero.
            clip: Limit the result to between `-clip` and `clip`.
        """
        if not isinstance(epsilon, (float, Real)):
            raise InvalidTypeError(f"epsilon must be a number, not {epsilon!r}")
        limit = math.inf if clip is None else positive(clip, "clip")
        batch = self._as_batch(x, "x")
        if is_torch_tensor(batch) and _is_recorded(batch):
            return self._normalize_in_torch(batch, epsilon, limit)
        result = self._normalize_natively(batch, epsilon, limit)
        if batch is not x:
            return result[()]  # a number for a number
        if type(x) is not type(result) and is_a(x, "jax", "Array"):
            return sys.modules["jax"].device_put(result, x.sharding if x.committed else None)
        return result

    def _normalize_natively(self, batch: Any, epsilon: float, limit: float) -> Any:
        result = _blank_for(batch)
        tensors = _native.Tensors(("x", "result"), (batch, result), None, False)
        self._handle.normalize(tensors, epsilon, limit)
        return result

    def _normalize_in_torch(self, x: Any, epsilon: float, limit: float) -> Any:
        """The same by PyTorch's own operations, so that it can differentiate or trace them."""
        empty = self._normalize_natively(x.detach()[None][:0], epsilon, limit)  # checks arguments
        mean, var, _ = self.read()
        wide = x.double()
        scaled = (wide - wide.new_tensor(mean)) / (wide.new_tensor(var) + epsilon).sqrt()
        return scaled.clamp(-limit, limit).to(empty.dtype)

    def _read(self, *names: str) -> tuple[dict[str, Any], int]:
        arrays = {name: _numpy().empty(self.shape) for name in names}
        return arrays, self._handle.read(listed(arrays, writable=False))

    @property
    def mean(self) -> Any:
        """The mean now, as a new NumPy array of float64."""
        return self._read("mean")[0]["mean"]

    @property
    def var(self) -> Any:
        """The variance now, as `numpy.var` defines it, as a new NumPy array of float64."""
        return self._read("var")[0]["var"]

    @property
    def count(self) -> int:
        """How many rows have been counted."""
        return self._read()[1]

    def read(self) -> tuple[Any, Any, int]:
        """Returns `mean`, `var` and `count` from one reading."""
        arrays, count = self._read("mean", "var")
        return arrays["mean"], arrays["var"], count

    def state_dict(self) -> dict[str, Any]:
        """One reading for a checkpoint. It has only Python's lists and numbers, which JSON and
        `torch.load` take as they are."""
        arrays, count = self._read(*_ARRAYS)
        return {name: array.tolist() for name, array in arrays.items()} | {"count": count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the statistics for every process, in one step.

        Args:
            state: What `state_dict` gave, or any mapping with a "mean", a "var" and a "count". The
                count is rounded, since Gymnasium's and Stable-Baselines3's start at a fraction.
        """
        if not isinstance(state, Mapping):
            raise InvalidTypeError(f"state must be a mapping, not a {type(state).__name__}")
        if missing := {"mean", "var", "count"}.difference(state):
            raise MissingKeyError(f"the state has no {min(missing)!r}")
        arrays = {name: _part_of(state, name, self.shape) for name in _ARRAYS if name in state}
        count = _part_of(state, "count", ()).item()
        if not 0 <= count < 2**63:
            raise InvalidError(f"the state's 'count' must be a number of rows, not {count!r}")
        self._handle.load(listed(arrays, writable=False), round(count), self._timeout)


def _part_of(state: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Any:
    """One value of a saved state, as a row-major array of float64."""
    value = state[name].detach().cpu().double() if is_torch_tensor(state[name]) else state[name]
    array = _as_array(value, f"the state's {name!r}")
    if array.shape != shape:
        raise MismatchError(f"the state's {name!r} has the shape {array.shape}, not {shape}")
    return array.astype("float64", order="C")
