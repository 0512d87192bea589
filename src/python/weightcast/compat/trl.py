"""TRL's GRPO and RLOO trainers, which update their vLLM server through a channel.

docs/guides/trl.md is the manual. TRL has no plug-in point, so each trainer here runs TRL's own
constructor with `_Generation` in the place of TRL's `VLLMGeneration`. That class publishes the
weights, and its `_Client` has the server load them. TRL's own classes and modules stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import trl
from accelerate.utils import broadcast_object_list, is_peft_model
from torch.distributed.tensor import DTensor
from transformers import Trainer

from weightcast import (
    Error,
    ExistsError,
    InvalidError,
    InvalidTypeError,
    NotFoundError,
    PeerLostError,
    UnavailableError,
    VersionNumber,
)
from weightcast.compat.transformers import Publisher, check_adapter
from weightcast.compat.vllm import Updater

__all__ = ["GRPOTrainer", "RLOOTrainer"]

T = TypeVar("T")

_log = logging.getLogger("weightcast")

_ATTEMPTS = 3  # for each request, so that one which crashes the server is not sent for ever

_START_UP_LABEL = "default"  # vLLM's `weight_version` until something updates the engine

# The settings of a LoraConfig that vLLM cannot serve, and that TRL does not look for.
_UNSERVED_SETTINGS = "trainable_token_indices", "alora_invocation_tokens"


def _unsupported(reason: object) -> UnavailableError:
    return UnavailableError(
        f"weightcast supports the interface of TRL 1.21, and {trl.__version__} differs: {reason}"
    )


def _require(owner: Any, method: str, *names: str) -> None:
    """Refuses a release in which that method is missing, or does not use all of these names."""
    code = getattr(getattr(owner, method, None), "__code__", None)
    if code is None:
        raise _unsupported(f"{owner.__name__} has no method {method}")
    if missing := [name for name in names if name not in code.co_names]:
        raise _unsupported(f"{owner.__name__}.{method} does not use {missing[0]}")


try:
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration, select_adapter_sync
except ImportError as error:
    raise _unsupported(error) from error

_require(VLLMClient, "__init__", "_get", "check_server")
_require(VLLMClient, "_post")
_require(VLLMClient, "generate", "model")
_require(VLLMClient, "chat")
_require(VLLMClient, "image_features")
_require(VLLMClient, "get_sequence_logprobs")
_require(VLLMGeneration, "__init__", "_init_vllm", "_dist", "server_base_url", "server_timeout")
_require(VLLMGeneration, "generate", "vllm_client", "broadcast_object_list")
for _trainer in trl.GRPOTrainer, trl.RLOOTrainer:
    _require(_trainer, "__init__", "VLLMGeneration", "vllm_generation")
    _require(_trainer, "_generate_single_turn", "sync_weights", "_last_loaded_step")


@dataclass(frozen=True)
class _Options:
    """The arguments that the trainers add to TRL's."""

    channel: str
    remote: str | os.PathLike[str] | None
    adapter: bool | None
    publisher_options: Mapping[str, Any]


class _Failure:
    """What the main process broadcasts in place of a result. It raises when it is unpacked."""

    def __init__(self, error: Exception) -> None:
        # Other libraries' errors may hold sockets, which cannot be pickled.
        self._kind = type(error) if isinstance(error, Error) else Error
        self._message = f"the main process failed with {type(error).__name__}: {error}"

    def __iter__(self) -> NoReturn:
        raise self._kind(self._message)


class _Client(VLLMClient):
    """A client that returns only what the server made with `version`."""

    version: VersionNumber

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.updater: Updater[str] | None = None  # None while the channel is not open
        self.adapter: str | None = None  # the name that versions are served under, if as adapters
        self._lock, self._loads = threading.Lock(), 0

    def require_start_up_weights(self) -> None:
        """An adapter is added to the server's base weights, so those must still be the model's."""
        label = self._get(f"{self.base_url}/weight_info")["weight_version"]
        if label != _START_UP_LABEL:
            raise InvalidError(
                f"the vLLM server at {self.base_url} has the weight_version {label!r}, so an "
                "earlier update may have replaced its base weights: restart it to serve an adapter"
            )

    def generate(self, *arguments: Any, **options: Any) -> Any:
        return self._on_version(functools.partial(super().generate, *arguments, **options))

    def chat(self, *arguments: Any, **options: Any) -> Any:
        return self._on_version(functools.partial(super().chat, *arguments, **options))

    def image_features(self, *arguments: Any, **options: Any) -> Any:
        return self._on_version(functools.partial(super().image_features, *arguments, **options))

    def get_sequence_logprobs(self, *arguments: Any, **options: Any) -> Any:
        request = functools.partial(super().get_sequence_logprobs, *arguments, **options)
        return self._on_version(request)

    def _on_version(self, request: Callable[[], T]) -> T:
        """A restarted server has its start-up weights, and TRL resends a failed request unasked.
        So an answer counts only if the server had the version before it, and still has it."""
        for _ in range(_ATTEMPTS):
            loads = self.load_version()
            try:
                answer = request()
            except Exception:  # TRL raises plain ones
                if self.load_version() == loads:
                    raise
            else:
                if self.load_version() == loads:
                    return answer
            _log.warning("vLLM at %s lost its weights during a request", self.base_url)
        raise PeerLostError(f"vLLM at {self.base_url} was lost {_ATTEMPTS} times in one request")

    def load_version(self) -> int:
        """Loads the version unless the server has it, and returns how many loads there have been.
        By that count, a thread learns of a restart that another thread has already made good."""
        with self._lock:
            if self.updater is None:
                raise InvalidError("the server has no version yet: call sync_weights() first")
            if not self._has_version(self.updater):
                self._loads += 1
                self.updater.update(at_least=self.version)
                if self.adapter is not None:
                    self._restore_label()
            return self._loads

    def _restore_label(self) -> None:
        """The updater labels an adapter's version too, which would tell the next training that the
        base weights were replaced."""
        with contextlib.suppress(OSError):  # the server has died, and will start with that label
            route = f"{self.base_url}/update_weight_version"
            self._post(route, json={"new_version": _START_UP_LABEL})

    def _has_version(self, updater: Updater[str]) -> bool:
        try:
            updater.status()  # which brings `held` up to date
        except (NotFoundError, PeerLostError):
            return False
        return updater.held.run == self.version.run and updater.held.number >= self.version


class _Generation(VLLMGeneration):
    """Generation by a server that takes its weights from a channel. Every rank makes each call.

    Attributes:
        opened: Closes the publisher and the updater. The next sync opens them again.
    """

    def __init__(self, trainer: Trainer, options: _Options, **arguments: Any) -> None:
        self._trainer, self._options = trainer, options
        self._publisher: Publisher | None = None
        self.opened = contextlib.ExitStack()
        super().__init__(**arguments)

    def _init_vllm(self) -> None:
        if self._dist.is_zero3 or self._dist.fsdp_version == 1:
            raise UnavailableError(
                "weightcast cannot publish the flat shards of FSDP1 or of DeepSpeed's ZeRO-3: "
                "use FSDP2, DDP, or ZeRO-1 or ZeRO-2"
            )
        self._is_adapter_only = self._on_main_process(self._connect)

    def _connect(self) -> bool:
        """Makes the client, and returns whether only the adapter is to be published."""
        url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
        self.vllm_client = _Client(base_url=url, connection_timeout=self.server_timeout)
        server = self.vllm_client.get_server_info()
        if (server["weight_transfer_config"] or {}).get("backend") != "weightcast":
            raise InvalidError(
                f"the vLLM server at {url} needs "
                """--weight-transfer-config '{"backend": "weightcast"}'"""
            )
        wanted = self._options.adapter
        if wanted is False or (wanted is None and not is_peft_model(self.model)):
            return False
        try:
            self._require_servable_adapter(server)
        except InvalidError as error:
            if wanted:
                raise
            _log.warning("the merged model is published, and not the adapter alone: %s", error)
            return False
        # vLLM serves an adapter as a model.
        self.vllm_client.model = self.vllm_client.adapter = self._options.channel
        return True

    def _require_servable_adapter(self, server: Mapping[str, Any]) -> None:
        check_adapter(self.model)
        self.vllm_client.require_start_up_weights()
        if not is_peft_model(self.model) or not select_adapter_sync(
            server, self.model, max_staleness=0
        ):
            raise InvalidError(  # TRL has logged the exact reason
                "an adapter alone needs a PeftModel with plain LoRA, and a server with "
                "--enable-lora and without data parallelism"
            )
        config = self.model.peft_config[self.model.active_adapters[0]]
        for setting in _UNSERVED_SETTINGS:
            if getattr(config, setting, None):
                raise InvalidError(f"vLLM cannot serve an adapter that has {setting}")

    @contextlib.contextmanager
    def _telling_other_ranks(self) -> Iterator[None]:
        """For a block at whose end the other ranks wait for a broadcast from the main process."""
        try:
            yield
        except Exception as error:
            if self.accelerator.is_main_process:
                broadcast_object_list([_Failure(error)])
            raise

    def _on_main_process(self, action: Callable[[], T]) -> T:
        """Runs it there alone. Every rank gets its result, or raises."""
        with self._telling_other_ranks():
            message = (action(),) if self.accelerator.is_main_process else None
        result: T
        (result,) = broadcast_object_list([message])[0]
        return result

    def generate(self, *arguments: Any, **options: Any) -> Any:
        with self._telling_other_ranks():
            return super().generate(*arguments, **options)

    def sync_weights(self) -> None:
        """Publishes the weights, and returns once the server generates with them."""
        self.publish()
        self._on_main_process(self._update_server)

    def publish(self) -> None:
        """Shards are written by the ranks that hold them, and replicas by the main process."""
        if self._dist.is_fsdp or any(isinstance(p, DTensor) for p in self.model.parameters()):
            self._publish(torch.distributed.group.WORLD)
        else:
            self._on_main_process(lambda: self._publish(None))

    def _publish(self, group: object) -> None:
        # It is made only now, because the trainer shards the model when it starts.
        if self._publisher is None or self._publisher.closed:
            self._publisher = self.opened.enter_context(self._make_publisher(group))
        step, timeout = self._trainer.state.global_step, self._trainer.args.ddp_timeout
        self._version = self._publisher.publish(step=step, timeout=timeout)

    def _make_publisher(self, group: object) -> Publisher:
        options = self._options
        # On the GPU, slots would take memory that the optimiser has yet to ask for.
        chosen = {"memory": "host", **options.publisher_options}
        try:
            return Publisher(
                options.channel,
                self.model,
                adapter=self._is_adapter_only,
                group=group,
                remote=options.remote,
                **chosen,
            )
        except ExistsError as error:
            raise ExistsError(f"{error}; each training needs a channel= of its own") from error

    def _update_server(self) -> None:
        client, options = self.vllm_client, self._options
        if client.updater is None:
            if client.adapter is not None:  # another training may have run since `_connect`
                client.check_server(self.server_timeout)
                client.require_start_up_weights()
            client.updater = self.opened.enter_context(
                Updater(
                    client.base_url,
                    options.channel,
                    adapter=client.adapter,
                    remote=options.remote,
                    timeout=self.server_timeout,
                )
            )
            self.opened.callback(setattr, client, "updater", None)
        client.version = self._version
        client.load_version()


def _with_global(function: Any, name: str, value: object) -> Callable[..., Any]:
    """A copy of the function, for which that global name has another value."""
    names = function.__globals__ | {name: value}
    copy = types.FunctionType(
        function.__code__, names, argdefs=function.__defaults__, closure=function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Trainer(Trainer):
    """What the two trainers add to TRL's, each of which comes next in the order of their bases."""

    def __init__(
        self,
        *arguments: Any,
        channel: str = "policy",
        remote: str | os.PathLike[str] | None = None,
        adapter: bool | None = None,
        publisher_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        init = super().__init__.__func__
        config = inspect.signature(init).bind(self, *arguments, **options).arguments.get("args")
        if config is None or not config.use_vllm or config.vllm_mode != "server":
            raise InvalidError('weightcast needs args with use_vllm=True and vllm_mode="server"')
        if not isinstance(adapter, bool | None):
            raise InvalidTypeError(f"adapter must be True, False or None, not {adapter!r}")
        ours = _Options(channel, remote, adapter, publisher_options or {})
        self._is_using_channel = False
        generation = functools.partial(_Generation, self, ours)
        _with_global(init, "VLLMGeneration", generation)(self, *arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        """TRL's `train`. It ends by publishing the final weights and finishing the channel."""
        with self._using_channel():
            output = super().train(*arguments, **options)
            self.vllm_generation.publish()
        return output

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        """The loop of `evaluate` and `predict`, which outside `train` opens the channel itself."""
        with self._using_channel():
            return super().evaluation_loop(*arguments, **options)

    @contextlib.contextmanager
    def _using_channel(self) -> Iterator[None]:
        """The outermost block finishes the channel, or after an error leaves its learner lost."""
        if self._is_using_channel:
            yield
            return
        self._is_using_channel = True
        try:
            with self.vllm_generation.opened:
                yield
        finally:
            # TRL syncs only when the step changes, but the weights may change without it now.
            self._is_using_channel, self._last_loaded_step = False, -1


class GRPOTrainer(_Trainer, trl.GRPOTrainer):
    """TRL's `GRPOTrainer` in server mode. It takes TRL's arguments, and these keywords.

    Args:
        channel: The name of the channel, and of the adapter on the server.
        remote: A folder or "s3://bucket/prefix", through which a server on another host gets the
            weights.
        adapter: With True only a PEFT model's LoRA adapter is published, and with False the merged
            weights. By default it is the adapter alone, if that gives the server the same model.
        publisher_options: Further arguments of the `Publisher`, such as `dtype` or `memory`.
    """


class RLOOTrainer(_Trainer, trl.RLOOTrainer):
    """TRL's `RLOOTrainer` in server mode, with the further arguments of `GRPOTrainer`."""
