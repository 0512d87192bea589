"""Trains one thinc model in several processes, through the `proxy` of each node's parameters.

The owner calls `share` and then `step`; workers call `attach` and then only run forward and
backward. A node's id differs between processes, so the server knows it by its position in
`model.walk()`.

thinc code may edit a parameter in place. Such an edit cannot be refused, because some of thinc's
kernels reject a read-only array and others write to it anyway. So it is found by comparison.
"""

from __future__ import annotations

import copy
import os
import threading
from typing import Any, NamedTuple

from weightcast import InvalidError, MismatchError, ParamServer
from weightcast._reducer.param_server import Key
from weightcast._reducer.reducer import Timeout

__all__ = ["SharedModel", "attach", "share"]


def share(model: Any, name: str, **options: Any) -> SharedModel:
    """Creates a `ParamServer`, with those options, from an initialised model, and links the two."""
    return SharedModel(model, ParamServer(name, _params_of(model), **options))


def attach(
    model: Any, name: str, rank: int | None = None, *, timeout: Timeout = ...
) -> SharedModel:
    """Links an initialised model to the server of one like it, whose parameters it then has."""
    params = _params_of(model)
    server = ParamServer.attach(name, rank, timeout=timeout)
    try:
        _require_alike(params, server.get_params())
    except BaseException:
        server.close()
        raise
    return SharedModel(model, server)


def _params_of(model: Any) -> dict[Key, Any]:
    params = {}
    for position, node in enumerate(model.walk()):
        if node.shims:
            raise InvalidError(f"layer {node.name!r} keeps its parameters in another framework")
        if node._params.proxy is not None:
            raise InvalidError(f"layer {node.name!r} is already shared")
        for name in filter(node.has_param, node.param_names):
            params[position, name] = node.get_param(name)
    if not params:
        raise InvalidError("the model has no parameters; call its initialize() first")
    return params


def _require_alike(ours: dict[Key, Any], theirs: dict[Key, Any]) -> None:
    for key in {**ours, **theirs}:
        here, there = (
            f"{side[key].dtype}{list(side[key].shape)}" if key in side else "absent"
            for side in (ours, theirs)
        )
        if here != there:
            raise MismatchError(
                f"parameter {key[1]!r} of layer {key[0]} is {here} here, but {there} in the server"
            )


class _LocalParam(NamedTuple):
    array: Any  # the one that thinc has
    unedited: Any  # what the server held when the two last agreed


# Keeps one thread's update of an array from looking like an edit to another. It is not a link's
# own, since a link may be pickled with its model.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class SharedModel:
    """The link between a model and its server, from `share` or `attach`.

    Attributes:
        server: The `ParamServer`, keyed by a layer's position and a parameter's name.
    """

    def __init__(self, model: Any, server: ParamServer) -> None:
        self.server = server
        self._nodes = list(model.walk())
        self._positions = {node.id: position for position, node in enumerate(self._nodes)}
        self._version = 0
        self._params: dict[Key, Any] = {}
        self._local: dict[Key, _LocalParam] = {}
        for node in self._nodes:
            node._params.proxy = self

    def step(self, optimizer: Any, max_norm: float | None = None) -> bool:
        """Runs the optimizer on all gradients since the last step. False if there were none.

        Args:
            optimizer: A thinc optimizer. Its keys are this process's, as in `finish_update`.
            max_norm: As for `ParamServer.take_grads`.
        """
        with _lock:
            for key in self._local:
                self._share_edits(key)
        grads = self.server.take_grads(max_norm)
        if not grads:
            return False
        params = self.server.get_params(grads)
        for (position, name), grad in grads.items():
            node = self._nodes[position]
            weights = node.ops.asarray(params[position, name])
            params[position, name], _ = optimizer((node.id, name), weights, node.ops.asarray(grad))
        self.server.set_params(params)
        return True

    def _newest(self) -> dict[Key, Any]:
        """All parameters, which are copied from the server once for each version."""
        if (version := self.server.version) != self._version:
            params = self.server.get_params()
            self._params = {key: self._nodes[key[0]].ops.asarray(params[key]) for key in params}
            self._version = version
        return self._params

    def _share_edits(self, key: Key) -> None:
        """Sets the elements that were edited in place, and leaves the server's others."""
        array, unedited = self._local[key]
        bits = f"u{array.itemsize}"  # so that a NaN equals itself
        is_edited = array.view(bits) != unedited.view(bits)
        if is_edited.any():
            xp = self._nodes[key[0]].ops.xp
            self.server.set_param(*key, xp.where(is_edited, array, self._newest()[key]))
            self._local[key] = _LocalParam(array, array.copy())

    def get_param(self, model_id: int, name: str) -> Any:
        """For thinc. As without a proxy, it gives the same array until `set_param` replaces it."""
        key = self._positions[model_id], name
        with _lock:
            if key in self._local:
                self._share_edits(key)
            newest = self._newest()[key]
            array, unedited = self._local.get(key) or (newest.copy(), newest)
            if unedited is not newest:
                array[...] = newest
            self._local[key] = _LocalParam(array, newest)
            return array

    def set_param(self, model_id: int, name: str, value: Any) -> None:
        """For thinc."""
        key = self._positions[model_id], name
        with _lock:
            self.server.set_param(*key, value)
            replaced = self._local.pop(key, None)
            if replaced is not None and replaced.array is value:
                self._local[key] = _LocalParam(value, value.copy())

    def set_grad(self, model_id: int, name: str, value: Any) -> None:
        """For thinc."""
        self.server.set_grad(self._positions[model_id], name, value)

    def inc_grad(self, model_id: int, name: str, value: Any) -> None:
        """For thinc."""
        self.server.inc_grad(self._positions[model_id], name, value)

    def close(self) -> None:
        """Leaves the model on its own, with the newest parameters. Safe twice."""
        try:
            for position, name in () if self.server.closed else self.server.param_keys:
                self._nodes[position].get_param(name)  # the node keeps what this returns
        finally:
            for node in self._nodes:
                if node._params.proxy is self:
                    node._params.proxy = None
            self.server.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A deep copy of the model gets the newest parameters, and None in place of this link."""
        for position, name in self.server.param_keys:
            node = self._nodes[position]
            value = self.get_param(node.id, name)
            kept = node._params._params  # what the node last read; perhaps copied already
            kept[node.id, name] = value
            if id(kept) in memo:
                memo[id(kept)][node.id, name] = copy.deepcopy(value, memo)

    def __enter__(self) -> SharedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
