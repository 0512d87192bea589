"""A relay between the ranks of a `torch.distributed` process group."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from numbers import Integral
from typing import Any, NoReturn

from .. import _native
from .._errors import ClosedError, InvalidError, InvalidTypeError, PeerLostError, TimeoutError
from .._lifetime import Attached
from .._torch.tensors import loaded_torch
from .._weights.arguments import HOST, device_number
from .group import store_of

_SIGNAL_CHECK = timedelta(seconds=0.25)
_ID_POLL_SECONDS = 0.01


@contextlib.contextmanager
def _using_group() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"the relay's process group failed: {error}") from error


class _HostLink:
    """A process group's collectives on host memory, as the library calls them."""

    device = HOST

    def __init__(self, torch: Any, group: Any, timeout: float | None) -> None:
        self._torch, self._group, self.timeout = torch, group, timeout

    def connect(self, handle: _native.Relay) -> None:
        handle.connect(self._group.rank(), self._group.size())

    def step(self, handle: _native.Relay, wait: bool) -> int:
        return handle.step(wait, self._broadcast, self._sum)

    def _options(self, kind: str) -> Any:
        options = getattr(self._torch.distributed, kind)()
        if self.timeout is not None and self.timeout < 1e9:
            options.timeout = timedelta(seconds=max(float(self.timeout), 0.001))
        return options

    def _broadcast(self, view: _native.View) -> None:
        """Works on the slot itself, so not even Ctrl-C may end it before the group does."""
        options = self._options("BroadcastOptions")
        options.rootRank = 0
        with _using_group():
            work = self._group.broadcast([self._torch.from_dlpack(view)], options)
            try:
                work.wait()
            finally:  # a signal's handler may have raised before the wait began
                work.wait()

    def _sum(self, view: _native.View) -> None:
        """Works on a copy, which Ctrl-C can leave behind."""
        words = self._torch.from_dlpack(view)
        total = words.clone()
        with _using_group():
            work = self._group.allreduce([total], self._options("AllreduceOptions"))
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                    work.wait(_SIGNAL_CHECK)
            work.wait()
        words.copy_(total)


class _NcclLink:
    """The library's own NCCL communicator between a group's ranks, who meet through its store.

    The group's collectives are never used. When one of those loses a rank, its wait ignores the
    relay's timeout, and then PyTorch's watchdog ends the process.
    """

    def __init__(self, torch: Any, group: Any, timeout: float | None) -> None:
        self.device = device_number("cuda")
        self._rank, self._size = group.rank(), group.size()
        self._store = store_of(group)
        self.timeout = self._store.timeout.total_seconds() if timeout is None else timeout
        self._must_meet = False

    def connect(self, handle: _native.Relay) -> None:
        """Leaves it to the next step, since meeting is collective and this call is not."""
        self._must_meet = True

    def step(self, handle: _native.Relay, wait: bool) -> int:
        if self._must_meet:
            self._must_meet = False
            with _using_group():
                nccl_id = self._share_id(handle)
            handle.connect_nccl(self._rank, self._size, nccl_id)
        return handle.step(wait)

    def _share_id(self, handle: _native.Relay) -> bytes:
        """An id serves once, so each rank counts its meetings to tell which key is this one's."""
        meeting = self._store.add(f"weightcast/meetings of rank {self._rank}", 1)
        key = f"weightcast/id {meeting}"
        if self._rank == 0:
            self._store.set(key, _native.Relay.nccl_id())
        deadline = time.monotonic() + self.timeout
        while not self._store.check([key]):  # the store's own wait is deaf to Ctrl-C
            handle.require_open()
            if time.monotonic() > deadline:
                raise PeerLostError(f"the relay's rank 0 has not stepped in {self.timeout:g} s")
            time.sleep(_ID_POLL_SECONDS)
        return bytes(self._store.get(key))


def _link_over(group: Any, timeout: float | None) -> _HostLink | _NcclLink:
    torch = loaded_torch()
    if torch is None or (group is None and not torch.distributed.is_initialized()):
        raise InvalidError("a relay needs a process group: call init_process_group() first")
    group = torch.distributed.group.WORLD if group is None else group
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise InvalidTypeError(f"group must be a process group of this rank's, not {group!r}")
    return (_NcclLink if group.name() == "nccl" else _HostLink)(torch, group, timeout)


class Relay(Attached[_native.Relay]):
    """One rank's part in mirroring the channel `name` from rank 0's host to the other ranks'.

    Subscribers there open the same name. The channel need not exist yet. Run one rank on each
    host, or with an NCCL group one on each GPU, and give the relay a group of its own.

    Args:
        name: The channel.
        group: A `torch.distributed` process group; by default the whole world. Mirrors are in host
            memory, or with an NCCL group on the current GPU.
        slots: Of this rank's mirror. By default as many as the channel has.
        timeout: Seconds for each collective, a whole version's included, and for readers to free
            a slot of a mirror. `None` leaves the group's own, or with NCCL its store's.
    """

    def __init__(
        self, name: str, group: Any = None, *, slots: int | None = None, timeout: float | None = 60
    ) -> None:
        if slots is not None and not (isinstance(slots, Integral) and slots >= 1):
            raise InvalidError(f"slots must be a positive integer, or None, not {slots!r}")
        self._link = link = _link_over(group, timeout)
        self._timeout = timeout
        super().__init__(name, _native.Relay.open(name, link.device, slots or 0, link.timeout))
        link.connect(self._handle)

    def connect(self, group: Any = None) -> None:
        """Carries on over a new group after a failure. The mirror stays readable meanwhile."""
        link = _link_over(group, self._timeout)
        if link.device != self._link.device:
            raise InvalidError(f"relay {self._name!r} needs a group for the same device")
        link.connect(self._handle)
        self._link = link

    def step(self) -> int:
        """Collective: forwards the newest version if it is new. Does not wait for one.

        Returns:
            The number of the version that this rank's mirror now has; 0 before the first.

        Raises:
            PeerLostError: A rank has died, stopped or gone silent. `connect` must come next.
            TimeoutError: Readers pin every slot of some mirror. The ranks may step again.
        """
        return self._link.step(self._handle, wait=False)

    def run(self) -> None:
        """Collective: forwards versions as they come, until this is closed or a rank is lost."""
        self._require_open()
        while True:
            try:
                self._link.step(self._handle, wait=True)
            except TimeoutError as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            except ClosedError:
                return

    def _attach(self) -> NoReturn:
        raise InvalidError(f"relay {self._name!r} cannot leave its process, as its group cannot")

    def _unpickler(self) -> NoReturn:
        self._attach()
