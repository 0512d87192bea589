"""The three kinds of vLLM engine behind one interface.

Every method is a coroutine, but only those for an `AsyncLLM` ever suspend. The others block.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import inspect
import json
import math
import os
import re
from abc import ABC, abstractmethod
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from weightcast import Error, InvalidError, InvalidTypeError, PeerLostError, UnavailableError

from ._protocol import METHOD, ROUTE, Reply, Request, objection_in, sleep_blocking

_NEEDS_BACKEND = 'the engine needs weight_transfer_config={"backend": "weightcast"}'

# The least time that a server gets for a request, and for one that checks or loads weights.
_QUICK_SECONDS, _SLOW_SECONDS = 3.0, 60.0

# vLLM wants a path for each adapter, though the ranks never open this one.
ADAPTER_PATH = "/dev/null"


def has_timed_out(error: PeerLostError) -> bool:
    """Whether the server kept silent, as opposed to refusing or dropping the connection."""
    return isinstance(error.__cause__, TimeoutError)


def _require_reset(has_succeeded: bool) -> None:
    if not has_succeeded:
        raise Error("vLLM could not reset its prefix cache: update again")


class Engine(ABC):
    """What an updater needs of vLLM.

    Attributes:
        is_shared: Whether others can wake it while the updater waits.
        timeout: The seconds for which a server may leave a request unanswered.
    """

    is_shared = True
    timeout = math.inf

    async def send(self, request: Request) -> list[Reply]:
        """Gives the request to every rank, and returns their replies."""
        try:
            results = await self._call_ranks(request)
        except Exception as error:
            if objection := objection_in(error):
                return [objection]
            raise
        if not all(isinstance(result, list) for result in results):
            raise Error("vLLM's ranks answer out of turn since an earlier error: restart it")
        return [reply for result in results for reply in result]

    @abstractmethod
    async def _call_ranks(self, request: Request) -> Any: ...

    @abstractmethod
    async def is_paused(self) -> bool:
        """Whether it is paused, by an updater or by anyone else."""

    @abstractmethod
    async def pause(self, mode: str) -> None:
        """Stops generation. Nothing that was cached before this is used after `resume`."""

    async def pause_briefly(self, mode: str) -> None:
        """`pause` for an adapter, whose load takes less than the 20 ms for which vLLM's own pause
        sleeps. A sleep of level 0 stops only the scheduler, and is over at once."""
        await self.pause(mode)

    async def resume_briefly(self) -> None:
        """Undoes `pause_briefly`."""
        await self.resume()

    @abstractmethod
    async def abort(self, requests: list[str]) -> None:
        """Ends the requests that have those ids in the scheduler."""

    @abstractmethod
    async def label(self, label: str) -> None:
        """Sets vLLM's `weight_version`."""

    @abstractmethod
    async def resume(self) -> None:
        """Undoes `pause`."""

    async def offer(self, adapter: str) -> None:  # noqa: B027
        """Lets requests name the adapter. Only a server keeps a list of those."""

    async def sleep(self, seconds: float) -> None:
        """Blocks or suspends, as the other methods do."""
        await sleep_blocking(seconds)


class Offline(Engine):
    """An `LLM`. Its caller is not generating while it updates, so there is nothing to pause."""

    is_shared = False

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    async def _call_ranks(self, request: Request) -> Any:
        return self._llm.collective_rpc(METHOD, args=(json.dumps(request),))

    async def is_paused(self) -> bool:
        return False

    async def pause(self, mode: str) -> None:
        pass

    async def abort(self, requests: list[str]) -> None:
        self._llm.llm_engine.abort_request(requests, internal=True)

    async def label(self, label: str) -> None:
        self._llm.update_weight_version(label)

    async def resume(self) -> None:
        llm = self._llm
        llm.llm_engine.reset_encoder_cache()
        _require_reset(llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True))


class Asynchronous(Engine):
    """An `AsyncLLM`."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    async def _call_ranks(self, request: Request) -> Any:
        return await self._llm.collective_rpc(METHOD, args=(json.dumps(request),))

    async def is_paused(self) -> bool:
        return bool(await self._llm.is_paused())

    async def pause(self, mode: str) -> None:
        await self._llm.pause_generation(mode=mode, clear_cache=True)

    async def pause_briefly(self, mode: str) -> None:
        await self._llm.sleep(level=0, mode=mode)
        await self._llm.reset_encoder_cache()
        _require_reset(await self._llm.reset_prefix_cache(True, reset_connector=True))

    async def resume_briefly(self) -> None:
        await self._llm.wake_up(["scheduling"])

    async def abort(self, requests: list[str]) -> None:
        await self._llm.abort(requests, internal=True)

    async def label(self, label: str) -> None:
        await self._llm.update_weight_version(label)

    async def resume(self) -> None:
        await self._llm.resume_generation()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Server(Engine):
    """A server's development routes. It raises `PeerLostError` while the server is away."""

    def __init__(self, url: str) -> None:
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        try:
            self.url, self._parts = url, urlsplit(url)
            self._connect = kinds[self._parts.scheme]
            if not self._parts.hostname or self._parts.port == 0:  # a bad port raises
                raise ValueError
        except (KeyError, ValueError):
            raise InvalidError(
                f"a server's address is like 'http://127.0.0.1:8000', not {url!r}"
            ) from None

    def _exchange(self, verb: str, route: str, body: object, is_slow: bool) -> tuple[int, str]:
        path, headers = self._parts.path.rstrip("/") + route, {"Content-Type": "application/json"}
        if route.startswith("/v1/") and (key := os.environ.get("VLLM_API_KEY")):
            headers["Authorization"] = f"Bearer {key}"
        seconds = max(self.timeout, _SLOW_SECONDS if is_slow else _QUICK_SECONDS)
        timeout = None if seconds == math.inf else seconds
        try:
            with contextlib.closing(self._connect(self._parts.netloc, timeout=timeout)) as link:
                link.request(verb, path, json.dumps(body) if body else None, headers)
                response = link.getresponse()
                return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise PeerLostError(f"vLLM at {self.url} does not answer: {error}") from error

    def _call(self, verb: str, route: str, *, is_slow: bool = False, **body: object) -> str:
        status, text = self._exchange(verb, route, body, is_slow)
        if status == HTTPStatus.OK:
            return text
        if status == HTTPStatus.NOT_FOUND:
            needs = "ALLOW_RUNTIME_LORA_UPDATING" if "lora" in route else "SERVER_DEV_MODE"
            raise UnavailableError(
                f"{self.url} has no route {route.partition('?')[0]}: it must be the root of vLLM "
                f"0.32 or later, started with VLLM_{needs}=1"
            )
        message = f"vLLM at {self.url} failed {route} with {status}: {text}"
        if status >= 500 and self._exchange("GET", "/health", None, False)[0] != HTTPStatus.OK:
            raise PeerLostError(message)  # its engine has died, or this is a proxy's answer
        raise Error(f"{message}; {_NEEDS_BACKEND}" if route == ROUTE else message)

    async def _call_ranks(self, request: Request) -> Any:
        is_slow = request["name"] in ("choose", "load")
        text = self._call("POST", ROUTE, is_slow=is_slow, method=METHOD, args=[json.dumps(request)])
        return json.loads(text)["results"]

    async def is_paused(self) -> bool:
        return bool(json.loads(self._call("GET", "/is_paused"))["is_paused"])

    async def _drain(self, route: str) -> None:
        """This lasts as long as the running requests do, provided that the engine still answers."""
        while True:
            try:
                self._call("POST", route)
                return
            except PeerLostError as error:
                if not (has_timed_out(error) and await self.is_paused()):
                    raise

    async def pause(self, mode: str) -> None:
        await self._drain(f"/pause?mode={mode}&clear_cache=true")

    async def pause_briefly(self, mode: str) -> None:
        await self._drain(f"/sleep?level=0&mode={mode}")
        self._call("POST", "/reset_encoder_cache")
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        _require_reset(json.loads(self._call("POST", route))["success"])

    async def resume_briefly(self) -> None:
        self._call("POST", "/wake_up?tags=scheduling")

    async def abort(self, requests: list[str]) -> None:
        """The route takes callers' ids. The scheduler's have a random suffix, and those of a
        request's several samples have an index in front."""
        ids = {*requests, *(request.rpartition("-")[0] or request for request in requests)}
        ids |= {re.sub(r"^\d+_", "", request) for request in ids}
        self._call("POST", "/abort_requests", request_ids=sorted(ids))

    async def label(self, label: str) -> None:
        self._call("POST", "/update_weight_version", new_version=label)

    async def resume(self) -> None:
        self._call("POST", "/resume")

    async def offer(self, adapter: str) -> None:
        models = json.loads(self._call("GET", "/v1/models"))["data"]
        if not any(model["id"] == adapter and model.get("parent") for model in models):
            self._call("POST", "/v1/load_lora_adapter", lora_name=adapter, lora_path=ADAPTER_PATH)


def engine_of(target: Any) -> Engine:
    """Wraps the engine, and checks as much of its setup as it can without a request."""
    if isinstance(target, str):
        return Server(target)
    if not hasattr(target, "collective_rpc"):
        raise InvalidTypeError(f"expected an LLM, an AsyncLLM or a server's URL, not {target!r}")
    if not hasattr(target, "update_weight_version"):
        raise UnavailableError("this vLLM has no weight versions: weightcast needs 0.32 or later")
    is_async = inspect.iscoroutinefunction(target.collective_rpc)
    config = (target if is_async else target.llm_engine).vllm_config.weight_transfer_config
    if config is None or config.backend != "weightcast":
        raise InvalidError(_NEEDS_BACKEND)
    return Asynchronous(target) if is_async else Offline(target)
