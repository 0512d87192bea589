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
from .._weights.arguments import dtype_name
from .._weights.spec import listed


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
    if pairs:
        with loaded_torch().inference_mode():  # in which both kinds of tensor can be written
            for buffer, source in pairs:
                buffer.data.copy_(source)


@functools.cache
def _kind(dtype: object, device: object) -> str:
    return f"{dtype_name(dtype)} on {device}"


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


class ZeroCopy:
    """No pin has an owner here: it lasts as long as any parameter points into its slot."""

    def __init__(self, stored: Container[str], device: str) -> None:
        self._stored, self._device = stored, device
        self._parts = _Parts([], [], [])
        self._window: _native.Window | None = None  # it too lasts while anything points into it
        self._views: dict[str, _native.View] = {}  # of the window
        self._addresses: dict[str, int] = {}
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
        if window and buffers is not None and pin.is_on_host and guard.is_in_place():
            for tie in self._parts.ties:
                pin.check_tie(*tie)
            handle.begin(*held)
            with contextlib.suppress(MismatchError):  # a new owner has parted what was tied
                window.show(pin)
                _copy(buffers)
                guard.record_pull(True)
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
        guard.record_pull(False)
        return held[0]

    def _point_into_slot(self, pin: _native.Pin) -> None:
        def tensor(name: str) -> Any:
            return loaded_torch().from_dlpack(pin.view(name))

        _set_data(self._parts.parameters, tensor)
        _copy([(buffer, tensor(name)) for buffer, name in self._parts.buffers])

    def _show(self, handle: _native.Subscriber, pin: _native.Pin, names: set[str]) -> None:
        if self._window is not None and self._views.keys() == names:
            with contextlib.suppress(MismatchError):
                return self._window.show(pin)
        window = _native.Window(handle, tuple(names))
        window.show(pin)
        views = window.views()
        addresses = dict(zip(views, listed(views, writable=False).addresses(), strict=True))
        self._window, self._views, self._addresses = window, views, addresses
        return None

    def _point_into_window(self, handle: _native.Subscriber, pin: _native.Pin) -> None:
        def tensor(name: str) -> Any:
            """With no stream to agree on, a capsule is several times quicker than the protocol."""
            return loaded_torch().from_dlpack(self._views[name].__dlpack__())

        parameters, buffers, ties = self._parts
        self._show(handle, pin, {name for _, name in (*parameters, *buffers)}.union(*ties))
        at = self._addresses
        strays = [(p, n) for p, n in parameters if p.data_ptr() != at[n] or not p.is_contiguous()]
        _set_data(strays, tensor)
        _copy(sources := [(buffer, tensor(name)) for buffer, name in buffers])
        ties[:] = [(a, b) for a, b in ties if at[a] != at[b]]  # the window compares the others
        self._buffers = sources

    def give_back(self, make: Callable[[Any], Any] | None = None) -> None:
        """Gives the parameters private, writable storage, by default with the values they have.

        Those in the window keep their addresses, unless only the channel ties them to another.
        """
        self._buffers, lent, first_names = None, [], dict[int, str]()
        window = self._window
        if window is not None:
            window.detach()
        for parameter, name in self._parts.parameters:
            address = parameter.data_ptr()
            is_twin = window is not None and first_names.setdefault(address, name) != name
            # An empty one has no address, but on a GPU holds the pin all the same.
            if is_twin or _native.is_pinned(address) or not parameter.numel():
                lent.append((parameter, parameter.data))
        _set_data(lent, make or loaded_torch().clone)
        self._parts = _Parts([], [], [])
