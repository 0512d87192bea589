"""Tells PyTorch of weightcast's writes, and finds the writes that PyTorch does not count.

The extension imports this module while it is being loaded.
"""

import functools
import importlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .tensors import loaded_torch

VERSION_COUNTER = "_version"  # the attribute of a tensor that each write in place raises


def announcers() -> tuple[Callable[[tuple[Any, ...]], None], Callable[[], None]]:
    """The extension calls both after each write. The first makes a backward pass through the old
    values of some tensors fail, and the second makes autocast forget its casts."""
    torch = loaded_torch()
    return torch.autograd.graph.increment_version, torch.clear_autocast_cache


class _Watch:
    """Adds to `events` when one of some storages is freed, or an optimizer steps on it."""

    def __init__(self, tensors: tuple[Any, ...]) -> None:
        self.events: list[object] = []
        report = self.events.append  # runs no Python code, which Ctrl-C could cut short
        self.storages = {id(s): weakref.ref(s, report) for s in _storages(tensors)}
        _watches.add(weakref.ref(self, _watches.discard))


_watches: set[weakref.ref[_Watch]] = set()


def _storages(tensors: Iterable[Any]) -> Iterator[Any]:
    for tensor in tensors:
        try:
            yield tensor.untyped_storage()
        except (RuntimeError, ValueError):  # it has none
            continue


def watch_storages(tensors: tuple[Any, ...]) -> tuple[list[object], object]:
    """A list that is empty until the tensors change without a trace in their counters or addresses,
    and an object that the caller must keep for as long as it looks at that list.

    `half().float()` leaves the counters alone and may well get the old addresses back. But it frees
    the old storages, which weak references report without keeping the memory. A fused optimizer
    raises no counter either, but like any other it runs PyTorch's global step hooks.
    """
    if tensors:
        _hook_optimizers()
    watch = _Watch(tensors)
    return watch.events, watch


@functools.cache
def _hook_optimizers() -> None:
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, *_: object) -> None:
    """A compiled step raises the counters, and its graph must not be broken. A fused step is never
    compiled, so there the break costs nothing."""
    compiler = loaded_torch().compiler
    if not compiler.is_compiling():
        _note_step(optimizer)
    elif any(group.get("fused") for group in optimizer.param_groups):
        compiler.disable(_note_step)(optimizer)


def _note_step(optimizer: Any) -> None:
    watches = [watch for alive in _watches.copy() if (watch := alive()) and not watch.events]
    if watches:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        stepped = set(map(id, _storages(parameters)))
        for watch in watches:
            if not stepped.isdisjoint(watch.storages):
                watch.events.append(None)
