"""Points a module's parameters at a pinned slot, so that many actors share one copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from . import _native
from ._errors import MismatchError
from ._frameworks import announce_writes, loaded_torch, view_of


def _set_data(pairs: Iterable[tuple[Any, Any]], convert: Callable[[Any], Any]) -> None:
    """Points each parameter at what `convert` makes of its source.

    An inference tensor accepts only another as its data, and a normal one only a normal one.
    """
    for is_inference, alike in itertools.groupby(pairs, lambda pair: pair[0].is_inference()):
        with loaded_torch().inference_mode(is_inference):
            for parameter, source in alike:
                parameter.data = convert(source)


def _from_host(view: _native.View) -> Any:
    """With no stream to agree on, a capsule is several times quicker than the whole protocol."""
    return loaded_torch().from_dlpack(view.__dlpack__())


@functools.cache
def _kind(dtype: object, device: object) -> str:
    return f"{str(dtype).removeprefix('torch.')} on {device}"


def _require_alike(name: str, parameter: Any, view: _native.View) -> None:
    here = _kind(parameter.dtype, parameter.device)
    there = f"{view.dtype} on {view.device}"
    if here != there:
        raise MismatchError(
            f"with copy=False, parameter {name!r} must be {there} as the channel's is, not {here}"
        )


def _require_equal(names: tuple[str, str], views: tuple[_native.View, _native.View]) -> None:
    torch = loaded_torch()
    a, b = (torch.from_dlpack(view).reshape(-1).view(torch.uint8) for view in views)
    if views[0].dtype != views[1].dtype or not (a.data_ptr() == b.data_ptr() or torch.equal(a, b)):
        raise MismatchError(
            f'tensors "{names[0]}" and "{names[1]}" are tied in the destination, but are stored '
            "with different values or dtypes; untie them, or tie them at the source"
        )


class ZeroCopy:
    """The pin has no owner here: it lasts as long as any parameter points into its slot."""

    def __init__(self, indices: dict[str, int], device: str) -> None:
        self._indices, self._device = indices, device
        self._parameters: list[Any] = []

    def pull(
        self, handle: _native.Subscriber, tensors: _native.Tensors, number: int | None
    ) -> tuple[int, int, int] | None:
        """None if the version must be copied: a learner that finishes moves it off its GPU."""
        handle.check(tensors)
        pin, version = handle.pin(number)
        if pin.view(0).device == "cpu" != self._device:
            self.give_back(loaded_torch().empty_like)  # their values may have gone with the learner
            return None
        self._adopt(tensors, pin)
        handle.held = version
        return version[:3]

    def _stored_names(self, tensors: _native.Tensors) -> Iterable[str]:
        """The library has checked that each name which the channel lacks is tied to another."""
        indices = self._indices
        if all(map(indices.__contains__, tensors.names)):
            return tensors.names
        pairs = list(zip(tensors.names, map(view_of, tensors.values), strict=True))
        twins = {view: name for name, view in pairs if name in indices}
        return [name if name in indices else twins[view] for name, view in pairs]

    def _check_ties(self, tensors: _native.Tensors, pin: _native.Pin) -> None:
        parameter, first_names = loaded_torch().nn.Parameter, dict[Hashable, str]()
        for name, value in zip(self._stored_names(tensors), tensors.values, strict=True):
            tie = id(value) if isinstance(value, parameter) else view_of(value)
            if (first := first_names.setdefault(tie, name)) != name:
                views = pin.view(self._indices[first]), pin.view(self._indices[name])
                _require_equal((first, name), views)

    def _adopt(self, tensors: _native.Tensors, pin: _native.Pin) -> None:
        """Checks everything before it changes anything."""
        torch = loaded_torch()
        parameters, buffers, places = [], {}, []
        for name, value in zip(self._stored_names(tensors), tensors.values, strict=True):
            view = pin.view(self._indices[name])
            if isinstance(value, torch.nn.Parameter):
                _require_alike(name, value, view)
                parameters.append((value, view))
                places.append(id(value))  # any other parameter gets an address of its own
            else:
                buffers[name] = value, view
                places.append(value.data_ptr())
        if len(set(places)) < len(places):
            self._check_ties(tensors, pin)
        destinations = tuple(value for value, _ in buffers.values())
        _native.Tensors(tuple(buffers), destinations, None, True).device()  # refuses the unwritable

        convert = _from_host if pin.view(0).device == "cpu" else torch.from_dlpack
        self._parameters = [parameter for parameter, _ in parameters]
        try:
            _set_data(parameters, convert)
            with torch.inference_mode():  # in which both kinds of tensor can be written
                for buffer, view in buffers.values():
                    buffer.copy_(convert(view))
        finally:
            announce_writes((*self._parameters, *tensors.wrappers))

    def give_back(self, make: Callable[[Any], Any] | None = None) -> None:
        """Gives the parameters private storage, by default with the values that they have."""
        # An empty one has no address, but holds the pin all the same.
        lent = [p for p in self._parameters if _native.is_pinned(p.data_ptr()) or not p.numel()]
        _set_data(((parameter, parameter.data) for parameter in lent), make or loaded_torch().clone)
        self._parameters = []
