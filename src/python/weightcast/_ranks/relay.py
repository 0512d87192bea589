"""A relay between the ranks of a `torch.distributed` process group.

On the host the library calls back for that group's collectives. For an NCCL group it makes a
communicator of its own instead. When a collective of the group's loses a rank, its wait would
ignore the relay's timeout, and then PyTorch's watchdog would end the process.
"""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

from .. import _native
from .._errors import ClosedError, InvalidError, PeerLostError, TimeoutError
from .._lifetime import Attached
from .._torch.distributed import store_of
from .._weights.arguments import HOST, at_least, device_number
from .group import Group, Link, poll, world_or


def _device_of(process_group: Any) -> int:
    return device_number("cuda") if process_group.name() == "nccl" else HOST


class Relay(Attached[_native.Relay]):
    """One rank's part in mirroring the channel `name` from rank 0's host to the other ranks'.

    Subscribers there open the same name. The channel need not exist yet. Run one rank on each
    host, or with an NCCL group one on each GPU, and give the relay a group of its own.

    Args:
        name: The channel.
        group: A `torch.distributed` process group; by default the whole world. Mirrors are in host
            memory, or with an NCCL group on the current GPU.
        slots: How many this rank's mirror has. By default as many as the channel.
        timeout: Seconds for each collective, and for readers to free a slot of a mirror.
            `None` leaves the group's own, or with NCCL its store's.
    """

    _link: Link | None = None  # on the host

    def __init__(
        self, name: str, group: Any = None, *, slots: int | None = None, timeout: float | None = 60
    ) -> None:
        slots = at_least(1, slots, "slots", 0)
        group = world_or(group)
        self._device = _device_of(group)
        if timeout is None and self._device != HOST:
            timeout = store_of(group).timeout.total_seconds()
        self._timeout = timeout
        super().__init__(name, _native.Relay.open(name, self._device, slots, timeout))
        self.connect(group)

    def connect(self, group: Any = None) -> None:
        """Carries on over a new group after a failure. The mirror stays readable meanwhile."""
        group = world_or(group)
        if _device_of(group) != self._device:
            raise InvalidError(f"relay {self._name!r} needs a group for the same device")
        if self._device == HOST:
            self._handle.connect(group.rank(), group.size())
            self._link = Link(group, self._timeout)
        # Making a communicator is collective and this call is not, so it waits for the next step.
        self._process_group, self._needs_communicator = group, self._device != HOST

    def _make_communicator(self) -> None:
        def find_id() -> Any:
            self._require_open()
            return group.peek("NCCL id")

        group = Group(self._process_group, "relay")
        if group.rank == 0:
            group.post("NCCL id", _native.Relay.nccl_id().hex())
        if not (nccl_id := poll(find_id, self._timeout)):
            raise PeerLostError(f"the relay's rank 0 has not stepped in {self._timeout:g} s")
        self._handle.connect_nccl(group.rank, group.size, bytes.fromhex(nccl_id))

    def _step(self, wait: bool) -> int:
        if self._needs_communicator:
            self._needs_communicator = False
            self._make_communicator()
        return self._handle.step(wait, self._link)

    def step(self) -> int:
        """Collective: forwards the newest version if it is new. Does not wait for one.

        Returns:
            The number of the version that this rank's mirror now has; 0 before the first.

        Raises:
            PeerLostError: A rank has died, stopped or gone silent. `connect` must come next.
            TimeoutError: Readers pin every slot of some mirror. The ranks may step again.
            InvalidError: The learner is on another host than rank 0's.
        """
        return self._step(wait=False)

    def run(self) -> None:
        """Collective: forwards versions as they come, until this is closed or a rank is lost."""
        self._require_open()
        while True:
            try:
                self._step(wait=True)
            except TimeoutError as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            except ClosedError:
                return

    def _attach(self) -> NoReturn:
        raise InvalidError(f"relay {self._name!r} cannot leave its process, as its group cannot")

    _unpickler = _attach
