"""A TorchRL weight-sync scheme that carries weights through a channel.

Importing this module imports TorchRL.
"""

from __future__ import annotations

import importlib
import secrets
import weakref
from collections.abc import Iterable
from typing import Any

from weightcast import (
    ClosedError,
    Error,
    InvalidError,
    Publisher,
    PublisherLostError,
    Subscriber,
    TimeoutError,
)
from weightcast._torch import loading, modules
from weightcast._types import Device

__all__ = ["WeightcastSyncScheme"]

# Imported by name, so that mypy finds the same types whether or not these are installed.
torch: Any = importlib.import_module("torch")
_schemes: Any = importlib.import_module("torchrl.weight_update.weight_sync_schemes")

_EXTRA_STATE = "__extra_state__"
_WORKER_ROLE = "torchrl-worker"  # so that no other subscriber counts as a worker


def _flatten(weights: Any) -> dict[str, Any]:
    """A TensorDict's or state dict's tensors, under the names that `state_dict()` uses."""
    if isinstance(weights, dict) and any(isinstance(key, int) for key in weights):
        raise InvalidError("all workers get the same weights; they cannot be given per worker")
    items = weights.items() if isinstance(weights, dict) else weights.items(True, True)
    return {key if isinstance(key, str) else ".".join(key): value for key, value in items}


def _untied(tensors: dict[str, Any]) -> dict[str, Any]:
    """Gives each name a tensor of its own, so that a channel made from them ties none.

    It can then also take a clone of the model, in which shared layers have come apart.
    """
    first = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    return {
        name: tensor if first[tensor.data_ptr()] == name else torch.empty_like(tensor)
        for name, tensor in tensors.items()
    }


def _reload(module: torch.nn.Module) -> None:
    """Runs the load code of a module whose tensors have been filled behind its back."""
    tree = modules.walk(module)
    if loading.has_post_hooks(tree) or loading.prefixes_seen_first(tree):
        state = module.state_dict()
        state.update({key: v.clone() for key, v in state.items() if torch.is_tensor(v)})
        loading.load(tree, state)


def _finish_gpu_work(tensors: Iterable[Any]) -> None:
    """Waits for their GPUs, since a collector uses other streams than the thread that pulls."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


class _Sending:
    """TorchRL's transport, on the learner's side."""

    def __init__(self, publisher: Publisher, readers: int, timeout: float | None) -> None:
        self._publisher, self._readers, self._timeout = publisher, readers, timeout
        self._count = len(publisher.tensors)

    def publish(self, weights: Any) -> None:
        tensors = _flatten(weights)
        only = tensors if len(tensors) < self._count else None
        self._publisher.publish(tensors, only=only, timeout=self._timeout)

    def send_weights(self, weights: Any) -> None:
        self.publish(weights)
        if self._readers:
            self._publisher.wait_for_readers(self._readers, self._timeout, role=_WORKER_ROLE)

    def close(self) -> None:
        self._publisher.close()


class _Receiving:
    """TorchRL's transport, on a worker's side."""

    def __init__(self, subscriber: Subscriber) -> None:
        self.subscriber = subscriber

    def receive_weights(
        self, timeout: float | None = None, *, weights: Any, model: Any, strategy: Any = None
    ) -> Any:
        """Fills `weights`, which are the model's, and returns them; or None if nothing is new."""
        try:
            self.subscriber.wait(timeout=timeout)
        except TimeoutError:
            return None
        tensors = _flatten(weights)
        _finish_gpu_work(tensors.values())
        self._pull(tensors)
        if (extra := weights.get(_EXTRA_STATE, None)) is not None:
            model.set_extra_state(extra.flatten_keys(".").to_dict())
        if isinstance(model, torch.nn.Module):
            _reload(model)
        _finish_gpu_work(tensors.values())
        return weights.exclude(_EXTRA_STATE)

    def _pull(self, tensors: dict[str, Any]) -> None:
        """Tries twice: a learner that finishes during a copy from its GPU leaves a host copy."""
        try:
            self.subscriber._pull(tensors, None, waits=True)
        except PublisherLostError:
            try:
                self.subscriber._pull(tensors, None, waits=True)
            except PublisherLostError as error:  # a worker would take this for a harmless end
                raise Error(
                    f"channel {self.subscriber.name!r} lost its learner during a pull, which may "
                    "have left the policy's weights undefined"
                ) from error

    def close(self) -> None:
        self.subscriber.close()


class WeightcastSyncScheme(_schemes.WeightSyncScheme):  # type: ignore[misc]
    """For a collector's `weight_sync_schemes`. No policy call sees parts of two versions.

    Args:
        sync: Whether `update_policy_weights_` waits until every worker has the weights.
        name: The channel's name. By default a new one, which the attribute `name` gives.
        memory: Where versions are kept, as for `Publisher`.
        timeout: Seconds that either side waits for the other.
    """

    shared_transport: Any  # the base's property

    def __init__(
        self,
        *,
        sync: bool = True,
        name: str | None = None,
        memory: Device = "auto",
        timeout: float | None = 60,
    ) -> None:
        super().__init__()
        self.sync = sync
        self.name = f"torchrl-{secrets.token_hex(8)}" if name is None else name
        self._memory, self._timeout = memory, timeout
        self._devices: list[Any] = []  # of the workers' policies; None means as on the learner
        self._learner_devices: dict[str, Any] = {}
        self._source: Any = None  # what a send without weights or a collector sends

    def create_transport(self, **_: Any) -> _Sending | _Receiving:
        """This side's end of the channel."""
        if not self.initialized_on_sender:
            return _Receiving(self._subscribe())
        tensors = _flatten(self.strategy.extract_weights(self._source))
        self._learner_devices = {name: tensor.device for name, tensor in tensors.items()}
        publisher = Publisher(self.name, _untied(tensors), memory=self._memory)
        return _Sending(publisher, len(self._devices) if self.sync else 0, self._timeout)

    # The learner's side.

    def _init_on_sender_impl(
        self,
        *,
        model_id: str | None = None,
        context: Any = None,
        model: Any = None,
        weights: Any = None,
        params_map: dict[int, Any] | None = None,
        devices: Iterable[Any] = (),
        num_workers: int = 0,
        **_: Any,
    ) -> None:
        self.model_id, self.context = model_id or "policy", context
        self._devices = list(devices) or [None] * num_workers
        self._source = weights if model is None else model
        if params_map is not None:
            if self._source is not None or context is not None:
                raise InvalidError("pass params_map without a collector, a model or weights")
            self._source = _common_weights(params_map)
            self._devices = [_device_of(params_map[worker]) for worker in sorted(params_map)]
        if context is not None:
            self._devices = list(context.policy_device)
            self._source = _find_model(context, self.model_id)
        if self._source is None:
            raise InvalidError("the scheme needs a collector, a model, weights or a params_map")
        self.shared_transport = self.create_transport()
        if context is not None:  # a collector does not shut its schemes down
            weakref.finalize(context, self.shared_transport.close)

    def _setup_connection_and_weights_on_sender_impl(self, *, weights: Any = None) -> None:
        source = self._source if weights is None else weights
        self.shared_transport.publish(self.strategy.extract_weights(source))

    def send(self, weights: Any = None, worker_ids: int | list[int] | None = None) -> None:
        """Publishes `weights`, by default the model's, to all workers."""
        chosen = {worker_ids} if isinstance(worker_ids, int) else worker_ids
        if chosen is not None and set(chosen) != set(range(len(self._devices))):
            raise InvalidError(f"all workers get the same weights, not only {worker_ids}")
        if weights is None and self.context is not None:
            weights = _schemes._resolve_model(self.context, self.model_id)
            if weights is None:
                raise InvalidError("the collector has only a policy_factory: pass it the weights")
        super().send(self._source if weights is None else weights)

    # A worker's side.

    def _init_on_receiver_impl(
        self,
        model_id: str,
        context: Any = None,
        *,
        model: Any = None,
        worker_idx: int | None = None,
        **_: Any,
    ) -> None:
        self.model_id, self.model, self.worker_idx = model_id, model, worker_idx
        self.context = context

    def _materialise(self) -> None:
        """Allocates the policy's tensors, which a collector sends to workers without storage."""
        index = self.worker_idx or 0
        device = self._devices[index] if index < len(self._devices) else None

        def allocate(key: str | tuple[str, ...], tensor: Any) -> Any:
            name = key if isinstance(key, str) else ".".join(key)
            where = device or self._learner_devices.get(name, "cpu")
            return torch.empty_like(tensor, device=where) if tensor.is_meta else None

        weights = self.weights.exclude(_EXTRA_STATE).detach()
        fresh = weights.named_apply(allocate, nested_keys=True, filter_empty=True)
        if fresh is not None:
            self.apply_weights(fresh, inplace=False)

    def _subscribe(self) -> Subscriber:
        tensors = _flatten(self.weights)
        return Subscriber(self.name, tensors, role=_WORKER_ROLE, timeout=self._timeout)

    def _setup_connection_and_weights_on_receiver_impl(self, **_: Any) -> None:
        self._materialise()
        self.shared_transport = self.create_transport()
        receive = self.shared_transport.receive_weights
        if receive(self._timeout, weights=self.weights, model=self.model) is None:
            raise TimeoutError(f"channel {self.name!r} got no weights in {self._timeout} s")
        self._follow_if_ready()

    @property
    def context(self) -> Any:
        """The collector. A worker's is set only after the first weights have arrived."""
        return super().context

    @context.setter
    def context(self, context: Any) -> None:
        _schemes.WeightSyncScheme.context.fset(self, context)
        self._follow_if_ready()

    def _follow_if_ready(self) -> None:
        """Only a collector has the lock that keeps a pull out of a policy call."""
        is_connected = isinstance(self._shared_transport, _Receiving)
        if is_connected and self.context is not None and self._background_thread is None:
            self._start_background_receiver()

    def _background_receive_loop(self) -> None:
        transport = self.shared_transport
        try:
            while transport.subscriber.wait():
                self.receive()
        except (ClosedError, PublisherLostError):
            pass
        finally:
            transport.close()

    def receive(self, timeout: float | None = None) -> Any:
        """Brings the model to the newest version and returns its weights; None if it had it.

        Within a collector, where weights arrive by themselves, it does not wait for a new one.
        """
        if (context := self.context) is None:
            return super().receive(timeout)
        with context._weight_update_lock:
            return super().receive(0)

    def shutdown(self) -> None:
        """Closes this side's end of the channel."""
        if self._shared_transport is not None:
            self._shared_transport.close()
        super().shutdown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared_transport": None, "_source": None}


def _common_weights(params_map: dict[int, Any]) -> Any:
    """Worker 0's weights, of which the others must be copies, on any device."""
    if not params_map or set(params_map) != set(range(len(params_map))):
        raise InvalidError("params_map must map each worker's index, from 0 up, to its weights")
    first = _flatten(params_map[0])
    for worker, weights in params_map.items():
        tensors = _flatten(weights)
        for name in {**first, **tensors}:
            if not _same_tensor(first.get(name), tensors.get(name)):
                raise InvalidError(
                    f"all workers get the same weights, but in params_map {name!r} differs "
                    f"between workers 0 and {worker}"
                )
    return params_map[0]


def _same_tensor(one: Any, other: Any) -> bool:
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return one is other or bool(torch.allclose(one.cpu(), other.cpu(), 0, 0, equal_nan=True))


def _device_of(weights: Any) -> Any:
    """The one device of all its tensors, or None."""
    devices = {tensor.device for tensor in _flatten(weights).values()}
    return devices.pop() if len(devices) == 1 else None


def _find_model(collector: Any, model_id: str) -> Any:
    model = _schemes._resolve_model(collector, model_id)
    if model is not None or model_id != "policy":
        return model
    first, *others = collector.policy_factory
    if any(factory is not first for factory in others):
        raise InvalidError(
            "all workers get the same weights: give the collector one policy_factory, or also a "
            "policy to take them from"
        )
    return first()
