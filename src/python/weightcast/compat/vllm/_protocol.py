"""How requests reach an engine's ranks, and the search by which the ranks agree on a version.

A rank sends an error as a reply and does not raise it: after one rank of several has raised, vLLM
takes the others' replies for answers to later requests. Only the last rank may raise.

vLLM drops the replies of all data-parallel replicas but the first, and passes on only their
exceptions. So when such a replica has an objection, its last rank raises one that holds the reply.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

import weightcast
from weightcast import Error, VersionSearch

T = TypeVar("T")

VersionId = list[int]  # a version's number and its run; a list, since it travels as JSON
Request = dict[str, Any]  # the "name" of a rank's method, its "arguments", and their "sender"
Reply = dict[str, Any]
Ask = Callable[..., Coroutine[Any, Any, list[Reply]]]  # calls the named method of every rank
Sleep = Callable[[float], Awaitable[None]]

# The name of the workers' method that leads to `Rank.answer`.
METHOD = "weightcast_request"

# The route to that method on a server. vLLM ignores the query, which marks the lines of its log.
ROUTE = "/collective_rpc?weightcast"

# The keys of a reply that keep an update from going on.
_OBJECTIONS = "error", "lacks", "preempted", "is_broken"

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0


class Source(NamedTuple):
    """What the ranks read, and what they load it as. The fields are an updater's options."""

    channel: str
    remote: str | None = None
    prefix: str = ""
    subset: bool = False
    adapter: str | None = None
    rename: str | None = None  # only a token for the function, which stays with the updater


def checked(replies: list[Reply]) -> list[Reply]:
    """Raises the first error among the replies."""
    for reply in replies:
        if "error" in reply:
            raise getattr(weightcast, reply["error"])(reply["message"])
    return replies


def raise_objection(replies: list[Reply]) -> None:
    """Raises if any rank objects. In hexadecimal, its reply survives vLLM's quoting."""
    for reply in replies:
        if any(reply.get(key) for key in _OBJECTIONS):
            raise Error(f"a reply for the updater: weightcast<{json.dumps(reply).encode().hex()}>")


def objection_in(error: Exception) -> Reply | None:
    """The reply that `raise_objection` sent, if that is what this error came from."""
    found = re.search(r"weightcast<([0-9a-f]+)>", str(error))
    return json.loads(bytes.fromhex(found[1])) if found else None


async def pin_common_version(ask: Ask, sleep: Sleep, seconds: float) -> VersionId | None:
    """Has all ranks pin one version, no older than the newest that any had at the call.

    Returns None if no rank has a version, as when a new learner has just taken the name over, or if
    a rank that lags has not caught up in about that many seconds.
    """
    search = VersionSearch()
    for earlier_rounds in range(3 + int(seconds / _FIRST_PAUSE_SECONDS)):
        and_newest = search.leader is not None  # ranks never wait, so every one may lead
        replies = await ask("pin", candidates=search.candidates, and_newest=and_newest)
        pinned = [reply["pinned"] for reply in replies]
        if and_newest and not any(pinned):
            return None
        if found := search.advance(pinned, [reply["newest"] for reply in replies]):
            return list(found)
        if earlier_rounds:
            await sleep(_FIRST_PAUSE_SECONDS)
    return None


async def choose(
    ask: Ask, sleep: Sleep, seconds: float, version: Sequence[int], **names: object
) -> bool:
    """Has all ranks get that version ready to load, waiting for those that it has yet to reach.

    Returns False if a rank has passed the version by, or still lacks it after that many seconds.
    Time is counted in pauses, so that ranks which each run this function stay in step.
    """
    pause = _FIRST_PAUSE_SECONDS
    while True:
        replies = await ask("choose", version=version, **names)
        lacking = [reply for reply in replies if reply.get("lacks")]
        if not lacking or seconds <= 0 or any(reply["has_passed"] for reply in lacking):
            return not lacking
        await sleep(pause)
        seconds, pause = seconds - pause, min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def sleep_blocking(seconds: float) -> None:
    time.sleep(seconds)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, so the same code serves engines with and without
    asyncio."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it suspended")
