"""The three kinds of vLLM engine behind one interface.

Every method is a coroutine, but only those for an `AsyncLLM` ever suspend. The others block.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import inspect
import json
import time
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import urlsplit

from weightcast import Error, InvalidError, InvalidTypeError, PeerLostError, UnavailableError

from ._rank import METHOD, Reply, VersionId

_NEEDS_BACKEND = 'the engine needs weight_transfer_config={"backend": "weightcast"}'


class Engine(ABC):
    """What an updater needs of vLLM."""

    is_shared = True  # others can wake it while the updater waits

    @abstractmethod
    async def send(self, request: str) -> list[Reply]:
        """Gives the request to every rank, and returns their replies."""

    @abstractmethod
    async def is_paused(self) -> bool:
        """Whether it is paused, by an updater or by anyone else."""

    @abstractmethod
    async def pause(self, mode: str) -> None:
        """Stops generation. Nothing that was cached before this is used after `resume`."""

    @abstractmethod
    async def load(self, version: VersionId) -> None:
        """Has the ranks load what they have chosen, and tells vLLM its number."""

    @abstractmethod
    async def resume(self) -> None:
        """Undoes `pause`."""

    async def sleep(self, seconds: float) -> None:
        """Blocks or suspends, as the other methods do."""
        time.sleep(seconds)


class Offline(Engine):
    """An `LLM`. Its caller is not generating while it updates, so there is nothing to pause."""

    is_shared = False

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    async def send(self, request: str) -> list[Reply]:
        return list(self._llm.collective_rpc(METHOD, args=(request,)))

    async def is_paused(self) -> bool:
        return False

    async def pause(self, mode: str) -> None:
        pass

    async def load(self, version: VersionId) -> None:
        llm = self._llm
        llm.start_weight_update()
        llm.update_weights({"update_info": {"version": version}})
        llm.finish_weight_update(str(version[0]))

    async def resume(self) -> None:
        llm = self._llm
        llm.llm_engine.reset_encoder_cache()
        if not llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise Error("vLLM could not reset its prefix cache: update again")


class Asynchronous(Engine):
    """An `AsyncLLM`."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    async def send(self, request: str) -> list[Reply]:
        return list(await self._llm.collective_rpc(METHOD, args=(request,)))

    async def is_paused(self) -> bool:
        return bool(await self._llm.is_paused())

    async def pause(self, mode: str) -> None:
        await self._llm.pause_generation(mode=mode, clear_cache=True)

    async def load(self, version: VersionId) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.start_weight_update()
        await self._llm.update_weights(WeightTransferUpdateRequest({"version": version}))
        await self._llm.finish_weight_update(str(version[0]))

    async def resume(self) -> None:
        await self._llm.resume_generation()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Server(Engine):
    """A server's development routes. There is no timeout: a pause lasts as long as a request."""

    def __init__(self, url: str) -> None:
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        self._url, self._parts = url, urlsplit(url)
        if self._parts.scheme not in kinds or not self._parts.hostname:
            raise InvalidError(f"a server's address is like 'http://127.0.0.1:8000', not {url!r}")
        self._connect = kinds[self._parts.scheme]

    def _call(self, verb: str, route: str, **body: object) -> Any:
        path, headers = self._parts.path.rstrip("/") + route, {"Content-Type": "application/json"}
        try:
            with contextlib.closing(self._connect(self._parts.netloc)) as connection:
                connection.request(verb, path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise PeerLostError(f"vLLM at {self._url} does not answer: {error}") from error
        if response.status == http.HTTPStatus.NOT_FOUND:
            raise UnavailableError(
                f"{self._url} has no route {route}: it must be the root of vLLM 0.32 or later, "
                "started with VLLM_SERVER_DEV_MODE=1"
            )
        if response.status != http.HTTPStatus.OK:
            hint = f"; {_NEEDS_BACKEND}" if route == "/collective_rpc" else ""
            raise Error(f"vLLM at {self._url} failed {route} with {response.status}: {text}{hint}")
        return json.loads(text)

    async def send(self, request: str) -> list[Reply]:
        return list(self._call("POST", "/collective_rpc", method=METHOD, args=[request])["results"])

    async def is_paused(self) -> bool:
        return bool(self._call("GET", "/is_paused")["is_paused"])

    async def pause(self, mode: str) -> None:
        self._call("POST", f"/pause?mode={mode}&clear_cache=true")

    async def load(self, version: VersionId) -> None:
        self._call("POST", "/start_weight_update")
        self._call("POST", "/update_weights", update_info={"version": version})
        self._call("POST", "/finish_weight_update", weight_version=str(version[0]))

    async def resume(self) -> None:
        self._call("POST", "/resume")


def engine_of(target: Any) -> Engine:
    """Wraps the engine, and checks as much of its setup as it can without a request."""
    if isinstance(target, str):
        return Server(target)
    if not hasattr(target, "collective_rpc"):
        raise InvalidTypeError(f"expected an LLM, an AsyncLLM or a server's URL, not {target!r}")
    if not hasattr(target, "get_weight_version"):
        raise UnavailableError("this vLLM has no weight versions: weightcast needs 0.32 or later")
    is_async = inspect.iscoroutinefunction(target.collective_rpc)
    config = (target if is_async else target.llm_engine).vllm_config.weight_transfer_config
    if config is None or config.backend != "weightcast":
        raise InvalidError(_NEEDS_BACKEND)
    return Asynchronous(target) if is_async else Offline(target)
