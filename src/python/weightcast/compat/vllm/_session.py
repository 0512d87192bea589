"""An updater's hold on an engine, and the steps of one update.

An engine obeys one updater. Whether that one lives is known at once within a process. Across
processes, a server's updater sends beats from a thread, and a newcomer takes over only if it sees
none. It counts its own looks and not the time, because an engine that is busy delays both alike.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from weightcast import (
    ClosedError,
    Error,
    ExistsError,
    InvalidError,
    InvalidTypeError,
    PeerLostError,
    UnavailableError,
    Version,
)

from ._engines import Engine, Server, has_timed_out
from ._protocol import Reply, Source, VersionId, checked, choose, pin_common_version, run_blocking

Rename = Callable[[str], "str | None"]

_BEAT_SECONDS = 0.5
_SILENT_LOOKS, _LOOK_SECONDS = 30, 0.1  # after which an owner counts as dead
_FRESH_SECONDS = 1.0  # a version that has waited longer for the pause is chosen again
_MOST_ABORTS = 20

_log = logging.getLogger("weightcast")

_PROGRAM = uuid.uuid4().hex
_live: weakref.WeakValueDictionary[str, Session] = weakref.WeakValueDictionary()


def _beat(server: Server, sender: str, is_over: threading.Event) -> None:
    while not is_over.wait(_BEAT_SECONDS):
        with contextlib.suppress(Error):
            run_blocking(server.send({"name": "beat", "arguments": {}, "sender": sender}))


def _is_broken(states: list[Reply]) -> bool:
    return any(state.get("is_broken") for state in states)


def _renaming(rename: Rename, replies: list[Reply]) -> dict[str, object]:
    """Turns `rename`, which leads from the model's names to the channel's, into `Rank.choose`'s
    tables. A model takes more names than it can list, so the channel's own are tried as well."""
    stored = {name for reply in replies for name in reply["stored"]}
    own = dict.fromkeys(name for reply in replies for name in reply["own"])
    answers = {name: rename(name) for name in (*own, *sorted(stored - own.keys()))}
    renamed: dict[str, str | None] = {}
    for name, answer in answers.items():
        if not isinstance(answer, str | None):
            raise InvalidTypeError(f"rename({name!r}) gave {answer!r}, not a str or None")
        if answer and answer in stored and renamed.setdefault(answer, name) != name and name in own:
            raise InvalidError(f"rename gives {answer!r} for both {renamed[answer]!r} and {name!r}")
    # A tensor must not go in under its stored name if `rename` sends that name elsewhere.
    renamed |= {name: None for name in stored - renamed.keys() if name in own or not answers[name]}
    return {
        "renamed": {name: new for name, new in renamed.items() if name != new},
        "left_alone": [name for name in own if answers[name] is None],
    }


class Session:
    """Its methods run one at a time.

    Attributes:
        held: The version that requests get, as of the last reply.
        time: The time of the last reply. Under torchrun it is the first rank's on every rank, so
            that all make the same decisions.
        updated_at: That time at the end of the last update, or None.
    """

    def __init__(self, engine: Engine, source: Source, rename: Rename | None, pause: str) -> None:
        self._engine, self._rename, self._pause = engine, rename, pause
        self._token = f"{_PROGRAM}-{os.getpid()}/{uuid.uuid4().hex}"
        self._source = source if rename is None else Source(*source[:-1], self._token)
        self._is_over, self._is_owner = threading.Event(), False
        self._has_paused = False  # the ranks know that too, unless the server was restarted
        self._is_updating = False  # from `begin` until `end` has been answered
        weakref.finalize(self, self._is_over.set)
        _live[self._token] = self
        self.held, self.time = Version(0, 0), 0.0
        self.updated_at: float | None = None

    def require_open(self) -> None:
        if self._is_over.is_set():
            raise ClosedError(f"the updater of {self._source.channel!r} is closed")

    async def _ask(self, name: str, **arguments: object) -> list[Reply]:
        request = {"name": name, "arguments": arguments, "sender": self._token}
        replies = await self._engine.send(request | {"time": time.monotonic()})
        self.time = replies[0]["time"]
        return checked(replies)

    async def look(self) -> list[Reply]:
        """Asks the ranks about the channel, first taking the engine over if it is free."""
        self.require_open()
        looks = await self._claim()
        if not self._is_owner and isinstance(self._engine, Server):
            server = Server(self._engine.url)
            server.timeout = 0
            arguments = server, self._token, self._is_over
            threading.Thread(target=_beat, args=arguments, name="weightcast", daemon=True).start()
        self._is_owner = True
        if any("is_unfinished" in look for look in looks) and await self._finish():
            looks = await self._claim()
        first = looks[0]
        if not first["held"] or any(look["held"] != first["held"] for look in looks):
            self.held = Version(0, 0)
        elif not first["is_announced"]:  # the loader or an earlier updater brought it
            if not await self._all_hold(first["held"]):
                self.held = Version(0, 0)
                return [look | {"held": None} for look in looks]
            await self._engine.label(first["label"])
            await self._end(first)
        return looks

    async def _all_hold(self, version: VersionId) -> bool:
        """Data-parallel replicas may differ unseen, since each can have a first load of its own."""
        return not any(reply["lacks"] for reply in await self._ask("holds", version=version))

    async def _finish(self) -> bool:
        """Ends an update that was cut short, and returns True, if the engine has one version."""
        states = await self._ask("unpin")
        held = states[0]["held"]
        if _is_broken(states) or (held and not await self._all_hold(held)):
            return False
        if any(state["owes_resume"] for state in states):
            await self._engine.pause(self._pause)  # vLLM may refuse to resume in mid-pause
        await self._go_on(states)
        return True

    async def _claim(self) -> list[Reply]:
        replaces, seen = None, None
        for silent_looks in itertools.count():
            looks = await self._ask("look", source=self._source, replaces=replaces)
            # Under torchrun each rank has its own owner, which is in that rank's process.
            if not (rivals := {look["rival"]: look["beats"] for look in looks if "rival" in look}):
                break
            process = self._token.partition("/")[0]
            local = next((rival for rival in rivals if rival.startswith(f"{process}/")), None)
            if (local and local in _live) or seen not in (None, rivals):
                raise ExistsError("the engine has another Updater: close that one first")
            seen = rivals
            if local or silent_looks >= _SILENT_LOOKS:
                replaces = local or next(iter(rivals))
            else:
                await self._engine.sleep(_LOOK_SECONDS)
        return looks

    async def _choose(self, seconds: float, version: VersionId | None = None) -> VersionId | None:
        """Gets that version ready on every rank, or by default the newest that all can have."""
        ask, sleep = self._ask, self._engine.sleep
        if (version := version or await pin_common_version(ask, sleep, seconds)) is None:
            return None
        names: dict[str, Any] = {}
        if self._rename is not None:
            names = _renaming(self._rename, await ask("names", version=version))
        return version if await choose(ask, sleep, seconds, version, **names) else None

    async def update(self, seconds: float) -> VersionId | None:
        """Loads the newest version, unless the ranks have none in common within those seconds.

        The ranks pin and check it before the pause, so a version that is refused disturbs nothing.
        """
        self.require_open()
        states, has_begun = None, False
        try:
            if version := await self._choose(seconds):
                has_begun, self._is_updating, chosen_at = True, True, self.time
                await self._stop()
                if self.time - chosen_at > _FRESH_SECONDS:
                    newer = await self._choose(min(seconds, _FRESH_SECONDS))
                    version = newer or await self._choose(0, version)
            if version:
                states = await self._ask("load")
        except PeerLostError as error:
            if has_timed_out(error):
                self._engine.timeout = 0  # a server that is frozen is not waited for twice
            raise
        finally:
            states = states or await self._ask("unpin")
            if has_begun:
                await self._go_on(states)
        if version and _is_broken(states):
            raise Error("an earlier reload of other weights failed, so the engine must not run")
        if not (version and self.held.number):  # a sleep may have discarded it already
            return None
        self.updated_at = self.time
        _log.info("channel %r: loaded version %d (step %d)", self._source.channel, *self.held[:2])
        for adapter, channel in states[0]["stacked"]:
            _log.warning(
                "the adapter %r runs on base weights from channel %r, not on the engine's "
                "checkpoint; if it was trained on the checkpoint, restart the engine",
                adapter,
                channel,
            )
        return version

    async def _stop(self) -> None:
        """Pauses. vLLM does not wait for requests that it has preempted, so those are aborted."""
        engine = self._engine
        begun = await self._ask("begin", pauses=self._has_paused or not await engine.is_paused())
        self._has_paused = any(reply["owes_resume"] for reply in begun)
        if not self._has_paused:
            await engine.pause("keep")  # someone else's pause lasts, and this resets the caches
            return
        pause = engine.pause if self._source.adapter is None else engine.pause_briefly
        for _ in range(_MOST_ABORTS):  # of a server's several front ends, one has the request
            await pause(self._pause)
            replies = await self._ask("preempted") if self._pause == "wait" else []
            if not (requests := {request for reply in replies for request in reply["preempted"]}):
                return
            await engine.abort(sorted(requests))
        await pause("abort")

    async def _go_on(self, states: list[Reply]) -> None:
        """Labels and resumes an engine that is whole, whether or not it has the new version."""
        engine, self.held = self._engine, Version(0, 0)
        if _is_broken(states):
            return
        if states[0]["held"]:
            await engine.label(states[0]["label"])
        if engine.is_shared and self._source.adapter is None:
            # A sleep may have been queued behind the load, and `resume` would not heed it.
            states = await self._ask("unpin")
        if any(state["owes_resume"] for state in states):
            await (engine.resume() if self._source.adapter is None else engine.resume_briefly())
        self._has_paused = False
        await self._end(states[0])

    async def _end(self, state: Reply) -> None:
        if state["held"] and self._source.adapter is not None:
            await self._engine.offer(self._source.adapter)
        reply, *_ = await self._ask("end")
        self.held, self._is_updating = Version(0, 0), False
        if reply["held"]:
            self.held = Version(reply["held"][0], reply["step"], reply["meta"])
            self.held.run = reply["held"][1]

    async def close(self) -> None:
        was_open = not self._is_over.is_set()
        self._is_over.set()
        _live.pop(self._token, None)
        if was_open and self._is_owner:
            with contextlib.suppress(PeerLostError):  # a server that has gone holds nothing
                if self._is_updating:
                    # It was taken over, or it has resumed and only cannot list the adapter.
                    with contextlib.suppress(ExistsError, UnavailableError):
                        await self._finish()
                await self._ask("close")
