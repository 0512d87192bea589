"""Points a module's parameters at a pinned slot, so that many actors share one copy."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._errors import MismatchError
from ._frameworks import loaded_torch, version_bumper
from ._weights import Binding


def _set_data(pairs: Iterable[tuple[Any, Any]], convert: Callable[[Any], Any]) -> None:
    """Points each parameter at what `convert` makes of its source.

    An inference tensor accepts only another as its data, and a normal one only a normal one.
    """
    for is_inference, alike in itertools.groupby(pairs, lambda pair: pair[0].is_inference()):
        with loaded_torch().inference_mode(is_inference):
            for parameter, source in alike:
                parameter.data = convert(source)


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


class ZeroCopy:
    """The pin has no owner here: it lasts as long as any parameter points into its slot."""

    def __init__(self, bound: Binding, indices: dict[str, int]) -> None:
        self._bound = bound
        self._indices = indices
        self._parameters: list[Any] = []
        self.forget()

    def forget(self) -> None:
        """Makes the next pull take a pin of its own, as it must in a forked child."""
        self._lock = threading.RLock()
        self._held = (0, 0, 0)

    def pull(self, handle: _native.Subscriber) -> int:
        held = self._held
        if handle.is_current(held) or (held[0] and handle.newest() in (held, (0, 0, 0))):
            return held[0]
        with self._lock:
            tensors = self._bound.current()
            handle.check(tensors)
            pin, version = handle.pin()
            self._adopt(tensors, pin)
            self._held = handle.held = version
        return version[0]

    def _adopt(self, tensors: _native.Tensors, pin: _native.Pin) -> None:
        """Checks everything before it changes anything."""
        torch = loaded_torch()
        parameters, buffers = [], {}
        for name, value in zip(tensors.names, tensors.values, strict=True):
            view = pin.view(self._indices[name])
            if isinstance(value, torch.nn.Parameter):
                _require_alike(name, value, view)
                parameters.append((value, view))
            else:
                buffers[name] = value, view
        destinations = tuple(value for value, _ in buffers.values())
        _native.Tensors(tuple(buffers), destinations, None, True).device()  # refuses the unwritable

        self._parameters = [parameter for parameter, _ in parameters]
        version_bumper()(self._parameters)
        if all(parameter.is_cpu for parameter in self._parameters):  # so no stream to agree on
            _set_data(parameters, lambda view: torch.from_dlpack(view.__dlpack__()))
        else:
            _set_data(parameters, torch.from_dlpack)
        with torch.inference_mode():  # in which both kinds of tensor can be written
            for buffer, view in buffers.values():
                buffer.copy_(torch.from_dlpack(view))

    def give_back(self) -> None:
        """Gives the parameters private storage with the values that they have."""
        with self._lock:
            self._held = (0, 0, 0)
            # An empty one has no address, but holds the pin all the same.
            lent = [p for p in self._parameters if _native.is_pinned(p.data_ptr()) or not p.numel()]
            _set_data(((parameter, parameter.data) for parameter in lent), loaded_torch().clone)
            self._parameters = []
