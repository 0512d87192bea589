"""Points a module's parameters at a pinned slot, so that many actors share one copy.

On the host they point into a window for good, and a pull puts another slot behind that. On a GPU
each pull makes new tensors. Buffers are always copied, since a module may write to them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, NamedTuple

from .. import _native
from .._errors import MismatchError
from .._torch.tensors import loaded_torch, view_of


def as_sources(tensors: _native.Tensors) -> _native.Tensors:
    """The same tensors for a check that does not mind their being read-only."""
    return _native.Tensors(tensors.names, tensors.values, None, False)


def _set_data(pairs: Iterable[tuple[Any, Any]], convert: Callable[[Any], Any]) -> None:
    """Points each parameter at what `convert` makes of its source.

    An inference tensor accepts only another as its data, and a normal one only a normal one.
    """
    for is_inference, alike in itertools.groupby(pairs, lambda pair: pair[0].is_inference()):
        with loaded_torch().inference_mode(is_inference):
            for parameter, source in alike:
                parameter.data = convert(source)


def _copy(pairs: list[tuple[Any, Any]]) -> None:
    """Writes through `data`, so that only the guard raises the buffers' counters."""
    torch = loaded_torch()
    if pairs:
        with torch.inference_mode():  # in which both kinds of tensor can be written
            for buffer, source in pairs:
                buffer.data.copy_(source)
    torch.clear_autocast_cache()


@functools.cache
def _kind(dtype: object, device: object) -> str:
    return f"{str(dtype).removeprefix('torch.')} on {device}"


def _require_alike(name: str, parameter: Any, view: Any) -> None:
    here = _kind(parameter.dtype, parameter.device)
    there = f"{view.dtype} on {view.device}"
    if here != there:
        raise MismatchError(
            f"with copy=False, parameter {name!r} must be {there} as the channel's is, not {here}"
        )


def _stored_names(tensors: _native.Tensors, stored: Container[str]) -> Iterable[str]:
    """The library has checked that each name which the channel lacks is tied to another."""
    if all(map(stored.__contains__, tensors.names)):
        return tensors.names
    pairs = list(zip(tensors.names, map(view_of, tensors.values), strict=True))
    twins = {view: name for name, view in pairs if name in stored}
    return [name if name in stored else twins[view] for name, view in pairs]


class _Parts(NamedTuple):
    """A module's tensors, each once, with the names that they are stored under."""

    parameters: list[tuple[Any, str]]
    buffers: list[tuple[Any, str]]
    ties: list[tuple[str, str]]  # names that the module has one tensor for


def _sort(tensors: _native.Tensors, stored: Container[str]) -> _Parts:
    parameter, first_names = loaded_torch().nn.Parameter, dict[Hashable, str]()
    parts = _Parts([], [], [])
    for name, value in zip(_stored_names(tensors, stored), tensors.values, strict=True):
        is_parameter = isinstance(value, parameter)
        # Parameters that only share memory can be given an address each.
        if (tie := id(value) if is_parameter else view_of(value)) in first_names:
            parts.ties.append((first_names[tie], name))
        else:
            (parts.parameters if is_parameter else parts.buffers).append((value, name))
            first_names[tie] = name
    names, values = (tuple(pair[i] for pair in parts.buffers) for i in (1, 0))
    _native.Tensors(names, values, None, True).device()  # refuses buffers that cannot be written
    return parts


class _Window:
    """The library's window for some names. It lasts as long as any tensor points into it."""

    def __init__(self, handle: _native.Subscriber, names: tuple[str, ...]) -> None:
        self.names, self.native = names, _native.Window(handle, names)
        self._positions = {name: i for i, name in enumerate(names)}

    def address(self, name: str) -> int:
        return self.native.address(self._positions[name])

    def tensor(self, name: str) -> Any:
        """With no stream to agree on, a capsule is several times quicker than the protocol."""
        return loaded_torch().from_dlpack(self.native.view(self._positions[name]).__dlpack__())

    def has(self, parameter: Any, name: str) -> bool:
        return bool(parameter.data_ptr() == self.address(name) and parameter.is_contiguous())


class ZeroCopy:
    """No pin has an owner here: it lasts as long as any parameter points into its slot."""

    def __init__(self, stored: Container[str], device: str) -> None:
        self._stored, self._device = stored, device
        self._parts = _Parts([], [], [])
        self._window: _Window | None = None
        # Each buffer with its source in the window; None unless the parameters all point there.
        self._buffers: list[tuple[Any, Any]] | None = None

    def pull(
        self,
        handle: _native.Subscriber,
        guard: _native.Guard,
        tensors: _native.Tensors,
        version: int | None,
    ) -> int:
        """Checks everything before it changes anything, and leaves the commit to its caller.

        It returns 0 if the version must be copied: a learner that finishes moves it off its GPU,
        and one that is short of slots cannot spare this one.
        """
        pin, held = handle.pin(version)
        window, buffers = self._window, self._buffers
        if window and buffers is not None and pin.is_on_host and guard.record_if_in_place():
            for tie in self._parts.ties:
                pin.check_tie(*tie)
            handle.begin(*held)
            with contextlib.suppress(MismatchError):  # a new owner has parted what was tied
                window.native.show(pin)
                _copy(buffers)
                return held[0]

        handle.check(as_sources(tensors))
        parts = _sort(tensors, self._stored)
        for tie in parts.ties:
            pin.check_tie(*tie)
        if self._device != "cpu" if pin.is_on_host else not pin.can_be_kept:
            handle.begin(*held)
            self.give_back(loaded_torch().empty_like)  # their values may have gone with the learner
            return 0
        for parameter, name in parts.parameters:
            _require_alike(name, parameter, pin.view(name))
        handle.begin(*held)
        self._parts, self._buffers = parts, None
        if pin.is_on_host:
            self._point_into_window(handle, pin)
        else:
            self._point_into_slot(pin)
        guard.record_pull()
        return held[0]

    def _point_into_slot(self, pin: _native.Pin) -> None:
        def tensor(name: str) -> Any:
            return loaded_torch().from_dlpack(pin.view(name))

        _set_data(self._parts.parameters, tensor)
        _copy([(buffer, tensor(name)) for buffer, name in self._parts.buffers])

    def _show(
        self, handle: _native.Subscriber, pin: _native.Pin, names: tuple[str, ...]
    ) -> _Window:
        if self._window is not None and self._window.names == names:
            with contextlib.suppress(MismatchError):
                self._window.native.show(pin)
                return self._window
        self._window = _Window(handle, names)
        self._window.native.show(pin)
        return self._window

    def _point_into_window(self, handle: _native.Subscriber, pin: _native.Pin) -> None:
        parameters, buffers, ties = self._parts
        names = {name for _, name in (*parameters, *buffers)}.union(*ties)
        window = self._show(handle, pin, tuple(sorted(names)))
        strays = [(p, name) for p, name in parameters if p.numel() and not window.has(p, name)]
        _set_data(strays, window.tensor)
        sources = [(buffer, window.tensor(name)) for buffer, name in buffers]
        _copy(sources)
        # The window itself compares the names that share an address in it.
        ties[:] = [tie for tie in ties if window.address(tie[0]) != window.address(tie[1])]
        self._buffers = sources

    def give_back(self, make: Callable[[Any], Any] | None = None) -> None:
        """Gives the parameters private, writable storage, by default with the values they have.

        Those in the window keep their addresses, unless only the channel ties them to another.
        """
        self._buffers, lent, first_names = None, [], dict[int, str]()
        window = self._window
        if window is not None:
            window.native.detach()
        for parameter, name in self._parts.parameters:
            address = parameter.data_ptr()
            is_twin = window is not None and first_names.setdefault(address, name) != name
            # An empty one has no address, but on a GPU holds the pin all the same.
            if is_twin or _native.is_pinned(address) or not parameter.numel():
                lent.append((parameter, parameter.data))
        _set_data(lent, make or loaded_torch().clone)
        self._parts = _Parts([], [], [])
