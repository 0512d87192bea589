"""A relay whose link is a `torch.distributed` process group."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from datetime import timedelta
from numbers import Integral
from typing import Any, NoReturn

from . import _native
from ._attached import Attached
from ._errors import ClosedError, InvalidError, InvalidTypeError, PeerLostError, TimeoutError
from ._frameworks import HOST, device_number, loaded_torch

_GPU_PAUSE = 0.01  # seconds between idle steps, since a rank that waits on a GPU spins there
_SIGNAL_CHECK = timedelta(seconds=0.25)


class _Link:
    """A process group's collectives, as the library calls them."""

    def __init__(self, group: Any, timeout: float | None) -> None:
        torch = loaded_torch()
        if torch is None or (group is None and not torch.distributed.is_initialized()):
            raise InvalidError("a relay needs a process group: call init_process_group() first")
        self._torch = torch
        self.group = torch.distributed.group.WORLD if group is None else group
        if not isinstance(self.group, torch.distributed.ProcessGroup):
            raise InvalidTypeError(f"group must be a process group of this rank's, not {group!r}")
        self.device = device_number("cuda" if self.group.name() == "nccl" else "cpu")
        self._timeout = timeout

    def _options(self, kind: str) -> Any:
        options = getattr(self._torch.distributed, kind)()
        if self._timeout is not None and self._timeout < 1e9:
            options.timeout = timedelta(seconds=max(float(self._timeout), 0.001))
        return options

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(f"the relay's process group failed: {error}") from error

    def _finish(self, work: Any, tensor: Any) -> None:
        work.wait()
        if tensor.is_cuda:
            self._torch.cuda.current_stream(tensor.device).synchronize()

    def broadcast(self, view: _native.View) -> None:
        """Works on the slot itself, so not even Ctrl-C may end it before the group does."""
        tensor = self._torch.from_dlpack(view)
        options = self._options("BroadcastOptions")
        options.rootRank = 0
        with self._collective():
            work = self.group.broadcast([tensor], options)
            try:
                self._finish(work, tensor)
            finally:  # a signal's handler may have raised before the wait began
                work.wait()

    def sum(self, view: _native.View) -> None:
        """Works on a copy, which Ctrl-C can leave behind."""
        words = self._torch.from_dlpack(view)
        total = words.clone() if self.device == HOST else words.cuda(self.device - 1)
        with self._collective():
            work = self.group.allreduce([total], self._options("AllreduceOptions"))
            while not total.is_cuda and not work.is_completed():
                with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                    work.wait(_SIGNAL_CHECK)
            self._finish(work, total)
        words.copy_(total)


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
            a slot of a mirror. `None` leaves the group's own.
    """

    def __init__(
        self, name: str, group: Any = None, *, slots: int | None = None, timeout: float | None = 60
    ) -> None:
        if slots is not None and not (isinstance(slots, Integral) and slots >= 2):
            raise InvalidError(f"slots must be an integer of at least 2, or None, not {slots!r}")
        self._link = _Link(group, timeout)
        self._timeout = timeout
        super().__init__(name, _native.Relay.open(name, self._link.device, slots or 0, timeout))
        self.connect(group)

    def connect(self, group: Any = None) -> None:
        """Carries on over a new group after a failure. The mirror stays readable meanwhile."""
        link = _Link(group, self._timeout)
        if link.device != self._link.device:
            raise InvalidError(f"relay {self._name!r} needs a group for the same device")
        pause = 0 if link.device == HOST else _GPU_PAUSE
        self._handle.connect(link.group.rank(), link.group.size(), pause)
        self._link = link

    def step(self) -> int:
        """Collective: forwards the newest version if it is new. Does not wait for one.

        Returns:
            The number of the version that this rank's mirror now has; 0 before the first.

        Raises:
            PeerLostError: A rank has died, stopped or gone silent. `connect` must come next.
            TimeoutError: Readers pin every slot of some mirror. The ranks may step again.
        """
        return self._handle.step(self._link.broadcast, self._link.sum, False)

    def run(self) -> None:
        """Collective: forwards versions as they come, until this is closed or a rank is lost."""
        self._require_open()
        while True:
            try:
                self._handle.step(self._link.broadcast, self._link.sum, True)
            except TimeoutError as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            except ClosedError:
                return

    def _attach(self) -> NoReturn:
        raise InvalidError(f"relay {self._name!r} cannot leave its process, as its group cannot")

    def __reduce__(self) -> NoReturn:
        self._attach()
