"""UniLab's `SharedWeightSync`, with whole versions, exact dtypes and no lock."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import weightcast
from weightcast._weights.names import Names

__all__ = ["SharedWeightSync"]

_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class _NoLock:
    """What callers hand to their children as `_lock`. Nothing here needs one."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _Prototypes(dict[str, torch.Size]):
    """Shapes that carry their dtypes, so that these pass through a subclass's constructor."""

    def __init__(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        super().__init__((name, tensor.shape) for name, tensor in state_dict.items())
        self.dtypes = {name: tensor.dtype for name, tensor in state_dict.items()}


def _zeros(
    shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Any]:
    """Tensors of one element each, so that they take no memory and none is tied to another."""
    return {
        name: torch.zeros((), dtype=dtypes.get(name, torch.float32), device="cpu").expand(shape)
        for name, shape in shapes.items()
    }


def _attach(name: str | None) -> weightcast.Publisher:
    if name is None:
        raise weightcast.InvalidError("create=False needs the creator's name as shm_name")
    try:
        return weightcast.Publisher.attach(name, timeout=1)
    except weightcast.TimeoutError as error:
        raise weightcast.NotFoundError(f"no live SharedWeightSync has the name {name!r}") from error


def _stored_as(
    channel: Mapping[str, weightcast.TensorInfo], shapes: Mapping[str, Sequence[int]]
) -> dict[str, torch.Tensor]:
    """Version 0: zeros under the caller's keys, with the channel's dtypes."""
    names = Names(channel).match(tuple(shapes))
    if extra := channel.keys() - set(names):
        raise weightcast.MismatchError(f"param_shapes lacks the channel's tensor {min(extra)!r}")
    dtypes = {}
    for key, name in zip(shapes, names, strict=True):
        if name not in channel:
            raise weightcast.MismatchError(f"the channel has no tensor {key!r}")
        _require_shape(key, shapes[key], channel[name].shape)
        dtypes[key] = getattr(torch, channel[name].dtype)
    return _zeros(shapes, dtypes)


def _require_shape(key: str, given: Sequence[int], stored: Sequence[int]) -> None:
    if tuple(given) != tuple(stored):
        raise weightcast.MismatchError(
            f"tensor {key!r} has shape {list(given)}, and the channel's has {list(stored)}"
        )


def _copy(sources: Mapping[str, torch.Tensor], destinations: Mapping[str, torch.Tensor]) -> None:
    for key, source in sources.items():
        _require_shape(key, destinations[key].shape, source.shape)
    with torch.inference_mode():  # in which parameters and inference tensors can both be written
        for key, source in sources.items():
            destinations[key].copy_(source)


def _library_converts(source: torch.dtype, destination: torch.dtype) -> bool:
    return source == destination or (source in _CASTABLE and destination in _CASTABLE)


def _converted(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor` in a dtype that the library takes for `dtype`. Only floats may lose anything."""
    if not isinstance(tensor, torch.Tensor) or _library_converts(tensor.dtype, dtype):
        return tensor
    if not (tensor.is_complex() or dtype.is_complex):
        result = tensor.detach().to(dtype)
        if (tensor.is_floating_point() and dtype.is_floating_point) or _is_exact(tensor, result):
            return result
    raise weightcast.MismatchError(
        f"tensor {name!r} is {tensor.dtype} with a value that the channel's {dtype} cannot hold; "
        "SharedWeightSync.from_state_dict keeps each tensor's dtype"
    )


def _is_exact(source: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether a conversion kept every value.

    Converting back finds rounding. Comparing as float64 finds an integer that wrapped both ways.
    """
    return torch.equal(result.to(source.dtype), source) and torch.equal(
        result.double(), source.double()
    )


class SharedWeightSync:
    """One model's weights in host shared memory, for a learner to write and collectors to read.

    Args:
        param_shapes: Each tensor's shape by name. They are stored as float32.
        create: Make a channel under a new name, or else attach to `shm_name` with its dtypes.
        shm_name: The `name` of the object that created it.
        lock: Ignored.
    """

    def __init__(
        self,
        param_shapes: Mapping[str, Sequence[int]],
        *,
        create: bool = True,
        shm_name: str | None = None,
        lock: object = None,
    ) -> None:
        self.trace_recorder: Any = None
        self.trace_thread_time = False
        self._lock = _NoLock()
        if create:
            weights = _zeros(param_shapes, getattr(param_shapes, "dtypes", {}))
            name = f"unilab-{secrets.token_hex(8)}"
            self._publisher = weightcast.Publisher(name, weights, memory="host")
        else:
            self._publisher = _attach(shm_name)
        try:
            self._stored = _stored_as(self._publisher.tensors, param_shapes)
            self._subscriber = weightcast.Subscriber(self._publisher.name)
        except BaseException:
            self._publisher.close()
            raise

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, torch.Tensor], **kwargs: Any
    ) -> SharedWeightSync:
        """Stores each tensor in its own dtype, and writes them as version 1."""
        self = cls(_Prototypes(state_dict), **kwargs)
        self.write_weights(state_dict)
        return self

    @property
    def name(self) -> str:
        """What other processes pass as `shm_name`."""
        return self._publisher.name

    @property
    def version(self) -> int:
        """The number of writes so far."""
        return self._subscriber.version

    def write_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Makes these the next version, which is visible on return. Extra keys are ignored."""
        self._traced("write", "write_weights_d2h", self._write, state_dict, mode="sync")

    def read_weights_into(self, state_dict: Mapping[str, torch.Tensor]) -> int:
        """Copies the newest version into the tensors, in place, and returns its number."""
        return self._traced("read", "read_weights_into_cpu_actor", self._read, state_dict)

    def close(self) -> None:
        """Safe twice. The channel goes when the last process has closed it."""
        self._subscriber.close()
        self._publisher.close()

    cleanup = close

    # The library is tried first, and refuses other dtypes before it writes anything.

    def _write(self, tensors: dict[str, torch.Tensor]) -> int:
        try:
            version = self._publisher.publish(tensors)
        except weightcast.MismatchError:
            version = self._publisher.publish(
                {key: _converted(key, tensors[key], to.dtype) for key, to in self._stored.items()}
            )
        self._publisher.flush()
        return version

    def _read(self, tensors: dict[str, torch.Tensor]) -> int:
        if not self.version:
            _copy(self._stored, tensors)
            return 0
        try:
            return self._subscriber.pull(tensors)
        except weightcast.MismatchError:
            pass
        staged = {
            key: tensor
            if _library_converts(stored.dtype, tensor.dtype)
            else torch.empty(tensor.shape, dtype=stored.dtype, device="cpu")
            for (key, stored), tensor in zip(self._stored.items(), tensors.values(), strict=True)
        }
        version = self._subscriber.pull(staged)
        _copy({key: staged[key] for key in staged if staged[key] is not tensors[key]}, tensors)
        return version

    def _traced(
        self,
        verb: str,
        label: str,
        action: Callable[[dict[str, torch.Tensor]], int],
        state_dict: Mapping[str, torch.Tensor],
        **details: str,
    ) -> int:
        tensors = {key: state_dict[key] for key in self._stored}
        recorder = self.trace_recorder
        if recorder is None:
            return action(tensors)
        start_ns = time.perf_counter_ns()
        thread_start_ns = time.thread_time_ns() if self.trace_thread_time else None
        version = action(tensors)
        recorder.add_slice(
            f"weight_sync/{label}",
            category="weight_sync",
            start_ns=start_ns,
            end_ns=time.perf_counter_ns(),
            args={"version": version, **details},
        )
        if thread_start_ns is not None:
            recorder.add_counter(
                f"weight_sync/{verb}_thread_cpu_us",
                (time.thread_time_ns() - thread_start_ns) / 1000,
                category="weight_sync",
            )
        return version
