"""One rank's subscription to a channel, and the requests by which an updater directs it.

Only ranks open the channel, since the updater may be on another host. A rank never waits, because
that would stop its engine.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import weightcast
from weightcast import (
    Error,
    ExistsError,
    Fetcher,
    InvalidError,
    MismatchError,
    NotFoundError,
    PeerLostError,
    PublisherLostError,
    Snapshot,
    Subscriber,
    TimeoutError,
    UnavailableError,
    View,
)

from ._protocol import Reply, Request, Source, VersionId

# What a subscriber that never waits raises while its channel is absent or being replaced.
_NOT_NOW = NotFoundError, TimeoutError, MismatchError


class Model(Protocol):
    """What a rank needs of the code that loads its model."""

    def names(self, source: Source) -> list[str]:
        """The model's own names, for `rename`."""

    def prepare(
        self, views: Mapping[str, View], meta: Any, source: Source, left_alone: Sequence[str]
    ) -> Callable[[], None]:
        """Returns the call that loads these tensors, or raises `MismatchError`."""


class _Held(NamedTuple):
    """A version that the model holds."""

    version: VersionId
    step: int
    meta: Any
    source: Source


def subscribe(
    channel: str, device: Any, timeout: float | EllipsisType | None, remote: str | None = None
) -> Subscriber:
    """Reads on the model's GPU if weightcast can use it. vLLM loads from host memory too."""
    if str(device).startswith("cuda"):
        with contextlib.suppress(UnavailableError):
            return Subscriber(channel, device=device, remote=remote, timeout=timeout)
    return Subscriber(channel, device="cpu", remote=remote, timeout=timeout)


def id_of(snapshot: Snapshot) -> VersionId:
    return [snapshot.version, snapshot.run]


def _is_on_gpu(snapshot: Snapshot) -> bool:
    return next(iter(snapshot.values())).device != "cpu"


class Rank:
    """The methods that return a `Reply` are the requests.

    An update sends `look`, `pin` one or more times, `choose`, `begin`, `preempted`, `load` and
    `end`. The engine is paused after `begin`, and resumed before `end`. An update that is cut short
    sends `unpin` in place of `load`.

    Args:
        model: Loads the versions.
        device: Where the model is.

    Attributes:
        preempted_requests: The requests that vLLM began and then put back in its queue.
    """

    def __init__(self, model: Model, device: Any) -> None:
        self.model, self._device = model, device
        self.preempted_requests: set[str] = set()
        self._source = Source("")
        self._owner: str | None = None  # the updater whose requests are carried out
        self._beats = 0  # how many signs of life the owner has given
        self._subscriber: Subscriber | None = None
        self._fetcher: Fetcher | None = None
        self._fetched: tuple[str, str | None] | None = None  # its channel and remote
        self._leftover: VersionId | None = None  # of a learner that went before that was opened
        self._pins: list[Snapshot] = []
        self._chosen: tuple[Snapshot, Callable[[], None]] | None = None  # and how to load it
        self._fallback: list[Snapshot] = []  # stays pinned during the search for a newer version
        self._uncounted: Snapshot | None = None  # loaded and closed, but not yet marked as used
        self._held: dict[str | None, _Held] = {}  # by adapter, with None for the base weights
        self._origins: dict[str | None, tuple[str, int]] = {}  # the channel and run of each
        self._first_run = 0  # of the first version that was loaded
        self._broken: set[str | None] = set()  # loaded only in part, so the engine must not run
        self._is_asleep = False  # the model's memory is unmapped, so a load would crash
        self._is_updating = False  # between `begin` and `end`
        self._is_announced = False  # the owner has sent `end` for what is held
        self._owes_resume = False  # an updater paused the engine, and may have died since

    def answer(self, request: Request) -> Reply:
        """Carries out a request. The reply repeats its "time", for `Session._ask`."""
        try:
            reply = self._carry_out(request["name"], request["sender"], request["arguments"])
        except Exception as error:
            kind, message = type(error).__name__, str(error)
            if getattr(weightcast, kind, None) is not type(error):
                logging.getLogger("weightcast").exception("a request failed")
                kind, message = "Error", f"a rank of the engine failed with {error!r}"
            reply = {"error": kind, "message": message}
        return reply | {"time": request.get("time")}

    def _carry_out(self, name: str, sender: str | None, arguments: dict[str, Any]) -> Reply:
        """A request without a sender comes from the engine's own loader or from a trainer."""
        if name == "look":
            return self.look(sender, **arguments)
        if sender == self._owner:
            reply: Reply = getattr(self, name)(**arguments)
            return reply
        if name in ("beat", "close"):
            return {}
        if self._owner is None:
            raise PeerLostError("the engine was restarted, or updated by a trainer, in mid-update")
        raise ExistsError("another Updater has taken the engine over")

    def forget_weights(self) -> None:
        """Notes that vLLM has discarded or replaced the weights."""
        self._held.clear()
        self._origins.pop(None, None)

    def set_asleep(self, is_asleep: bool) -> None:
        """Whoever put the engine to sleep wakes it, so no updater may resume it."""
        self._is_asleep = is_asleep
        if is_asleep:
            self._owes_resume = False
            self._held.clear()

    def _open(self) -> Subscriber:
        """The subscriber, which is replaced once a learner with other tensors has the name."""
        old, channel = self._subscriber, self._source.channel
        if old is not None and old.name == channel:
            with contextlib.suppress(MismatchError):
                old.status()
                return old
        self._subscriber = subscribe(channel, self._device, timeout=0)
        self._leftover = self._uncounted = None
        if old is not None:
            old.close()  # only now, so that the channel and its count of versions last
        if (status := self._subscriber.status()).learner in ("lost", "finished"):
            self._leftover = [status.newest, status.run]
        return self._subscriber

    def _fetch(self) -> None:
        """A subscriber that never waits would be gone before it had fetched anything, so a rank has
        a fetcher of its own. The loader's goes on for an updater that names no remote."""
        channel, remote = self._source.channel, self._source.remote
        if (
            not self._fetched
            or self._fetched[0] != channel
            or remote not in (None, self._fetched[1])
        ):
            self._stop_fetching()
            self._fetcher = None if remote is None else Fetcher(channel, remote)
            self._fetched = channel, remote
        if self._fetcher is not None:
            with contextlib.suppress(TimeoutError):
                self._fetcher.wait(0)  # for its warnings and errors

    def _stop_fetching(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = self._fetched = None

    def _current(self) -> _Held | None:
        """What the model holds, unless that was loaded with other options."""
        held = self._held.get(self._source.adapter)
        return held if held and held.source[2:] == self._source[2:] else None

    def _state(self) -> Reply:
        """Numbers identify a version only within one run, so later runs' labels name the run."""
        state: Reply = {"held": None, "label": None, "owes_resume": self._owes_resume}
        if held := self._current():
            number, run = held.version
            label = str(number) if run == self._first_run else f"{number}@{run}"
            state |= {"held": held.version, "label": label}
        return state

    def look(self, sender: str | None, source: list[Any], replaces: str | None = None) -> Reply:
        """Makes the sender the owner, unless there is another that it does not mean to replace.

        The reply has the newest version and the learner's state. As in `Subscriber.follow`, a
        learner that had gone before this rank opened the channel counts as lost, and its version as
        left over.
        """
        if sender != self._owner:
            if sender is not None and self._owner not in (None, replaces):
                return {"rival": self._owner, "beats": self._beats}
            self._owner, self._is_announced = sender, False
            self.unpin()
        self._source = Source(*source)
        reply = self._state() | {"is_asleep": self._is_asleep, "is_announced": self._is_announced}
        if self._is_updating:  # no update is under way, so the last one was cut short
            reply |= {"held": None, "is_unfinished": True}
        self._fetch()
        try:
            status = self._open().status()
        except _NOT_NOW:
            return reply | {"learner": "absent", "newest": None, "is_leftover": False}
        newest = [status.newest, status.run]
        is_leftover = newest == self._leftover
        return reply | {
            "learner": "lost" if is_leftover and status.learner == "finished" else status.learner,
            "newest": newest if status.newest else None,
            "is_leftover": is_leftover,
            "status": list(status),
        }

    def beat(self) -> Reply:
        """Notes that the owner lives."""
        self._beats += 1
        return {}

    def holds(self, version: VersionId) -> Reply:
        """Objects unless the model has that version."""
        return {"lacks": self._state()["held"] != version}

    def _require_awake(self) -> None:
        if self._is_asleep:
            raise InvalidError("the engine's weights are asleep: wake them before an update")

    def pin(self, candidates: list[VersionId], and_newest: bool) -> Reply:
        """One round of a `VersionSearch`."""
        self._require_awake()
        self._pins = [snapshot for snapshot in self._pins if id_of(snapshot) in candidates]
        self._chosen, pinned, newest = None, list(map(id_of, self._pins)), [0, 0]
        numbers = [version[0] for version in candidates if version not in pinned]
        with contextlib.suppress(*_NOT_NOW):
            subscriber = self._open()
            newest = [(status := subscriber.status()).newest, status.run]
            for number in (*numbers, None) if and_newest else numbers:
                with contextlib.suppress(*_NOT_NOW):
                    self._pins.append(subscriber.snapshot(version=number, used=False))
        return {"pinned": list(map(id_of, self._pins)), "newest": newest}

    def _views(self, snapshot: Snapshot) -> dict[str, View]:
        prefix = self._source.prefix
        return {key[len(prefix) :]: snapshot[key] for key in snapshot if key.startswith(prefix)}

    def names(self, version: VersionId) -> Reply:
        """The names of that version's tensors, and the model's own."""
        self.pin([version], and_newest=False)
        stored = [name for pin in self._pins if id_of(pin) == version for name in self._views(pin)]
        return {"stored": stored, "own": self.model.names(self._source)}

    def choose(
        self,
        version: VersionId,
        renamed: dict[str, str | None] | None = None,
        left_alone: Sequence[str] = (),
    ) -> Reply:
        """Keeps only that version pinned, and does all that can be done before the engine pauses.

        Data-parallel replicas other than the first took no part in the search, so they may have yet
        to pin the version, or to receive it.

        Args:
            renamed: The model's name for each tensor that it knows by another, or None to skip it.
            left_alone: The model's own names that the channel does not fill.
        """
        number, run = self.pin([version], and_newest=False)["newest"]
        self._pins = [pin for pin in self._pins if id_of(pin) == version][:1]
        if not self._pins:
            return {"lacks": True, "has_passed": run == version[1] and number > version[0]}
        snapshot, source, renamed = self._pins[0], self._source, renamed or {}
        pairs = ((renamed.get(name, name), view) for name, view in self._views(snapshot).items())
        views = {name: view for name, view in pairs if name is not None}
        try:
            if not views:
                raise MismatchError(f"no tensor is left to load with the prefix {source.prefix!r}")
            self._chosen = snapshot, self.model.prepare(views, snapshot.meta, source, left_alone)
        except MismatchError as error:
            self._pins = []
            raise MismatchError(f"channel {source.channel!r}: {error}") from error
        with contextlib.suppress(*_NOT_NOW):
            _ = self._open().transport  # has CUDA pin host slots, from which it then copies faster
        return {}

    def begin(self, pauses: bool) -> Reply:
        """Notes who must resume the engine, in case the updater dies before it has done so."""
        self._is_updating, self._is_announced = True, False
        self._owes_resume |= pauses
        self._fallback = list(self._pins)
        return self._state()

    def preempted(self) -> Reply:
        """The requests that a pause has left in the queue with part of their answer."""
        return {"preempted": sorted(self.preempted_requests)}

    def load(self) -> Reply:
        """Loads the chosen version, and lets go of it."""
        chosen, source = self._chosen, self._source
        self.unpin()
        self._require_awake()
        if chosen is None:
            raise PeerLostError("the engine was shut down in mid-update")
        snapshot, load = chosen
        self._held.pop(source.adapter, None)
        self._broken.add(source.adapter)
        with snapshot:
            try:
                load()
                self._confirm(snapshot)
            except Exception as error:
                logging.getLogger("weightcast").exception("the reload failed")
                kind = PublisherLostError if isinstance(error, PublisherLostError) else Error
                raise kind(f"the reload failed, and the engine must not run: {error!r}") from error
        self._broken.remove(source.adapter)
        self._held[source.adapter] = _Held(id_of(snapshot), snapshot.step, snapshot.meta, source)
        self._first_run, self._uncounted = self._first_run or snapshot.run, snapshot
        stacked = self._note_origin(snapshot.run)
        return self._state() | {"is_broken": bool(self._broken), "stacked": stacked}

    def _note_origin(self, run: int) -> list[list[str]]:
        """Returns each adapter that this load has newly put on base weights from a channel, with
        that channel's name. Later versions of the same run are no news."""
        loaded, origin = self._source.adapter, (self._source.channel, run)
        is_news, self._origins[loaded] = self._origins.get(loaded) != origin, origin
        if not is_news or None not in self._origins:
            return []
        base = self._origins[None][0]
        return [[name, base] for name in self._origins if name and loaded in (None, name)]

    def _confirm(self, snapshot: Snapshot) -> None:
        """Raises if the snapshot was in the device memory of a learner that has ended since."""
        if self._subscriber is None or not _is_on_gpu(snapshot):
            return
        with (
            contextlib.suppress(Error),
            self._subscriber.snapshot(version=snapshot.version, used=False) as now,
        ):
            if _is_on_gpu(now):  # a learner that finishes moves it to the host
                return
        raise PublisherLostError(
            f"channel {self._subscriber.name!r} lost its learner, and with it the GPU memory of "
            f"version {snapshot.version}, while that was being loaded"
        )

    def unpin(self) -> Reply:
        """Lets go of every version."""
        self._pins, self._fallback, self._chosen = [], [], None
        return self._state() | {"is_broken": bool(self._broken)}

    def end(self) -> Reply:
        """Notes that requests now get the held version, so this rank counts as its reader."""
        snapshot, self._uncounted = self._uncounted, None
        self._is_updating, self._owes_resume, self._is_announced = False, False, True
        if (held := self._current()) is None:
            return {"held": None}
        with contextlib.suppress(*_NOT_NOW):
            if snapshot is None:  # it was loaded through an earlier subscriber
                snapshot = self._open().snapshot(version=held.version[0], used=False)
            if id_of(snapshot) == held.version:
                snapshot.mark_used()
        return {"held": held.version, "step": held.step, "meta": held.meta}

    def close(self) -> Reply:
        """Lets go of the channel and of the owner. A later `look` begins again."""
        self.unpin()
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = self._owner = self._uncounted = None
        self._stop_fetching()
        return {}
