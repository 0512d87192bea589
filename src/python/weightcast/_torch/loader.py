"""Calls a module's `load_state_dict`, and tells whether its state can serve another version."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from .. import _native
from .._errors import InvalidError
from .loading import load
from .modules import Tree, memory_of
from .tensors import is_torch_tensor, loaded_torch, view_of


def _is_kept(storage: Any) -> bool:
    """Fresh pages on the host cost several times the copy into them. On a GPU, PyTorch's allocator
    makes new memory cheap, and the model needs the room between pulls."""
    return bool(storage.device.type == "cpu")


def _is_ordinary(value: Any) -> bool:
    return type(value) is loaded_torch().Tensor and memory_of(value) is not None


class Loader:
    """A module and a state for it, which may have temporary tensors in the place of its own.

    Load code may keep or change whatever it is given. So it gets a copy of the state with aliases
    of the temporary tensors, and those are used again only if nothing refers to their memory.
    """

    def __init__(self, own: Tree, state: Any, left_out: Sequence[Any]) -> None:
        """`left_out` has the module's tensors that no pull writes, and so no guard watches."""
        self._own, self._state = own, state
        self._memories = [memory_of(value) or 0 for value in own.values]
        self._left_out = list(filter(is_torch_tensor, left_out))
        self._setting = self._find_setting()

        own_ids = set(map(id, own.values))
        others = {key: value for key, value in state.items() if id(value) not in own_ids}
        is_plain = own.is_plain and all(map(_is_ordinary, others.values()))
        self._is_reusable, self._temporaries = is_plain, others if is_plain else {}
        self._metadata = {k: dict(v) for k, v in state._metadata.items()} if is_plain else None
        self._storages = [tensor.untyped_storage() for tensor in self._temporaries.values()]
        self._handles = [storage._cdata for storage in self._storages]
        self._uses: object = None  # what `_find_uses` gives while load code has nothing
        # The sizes of the storages that have no memory between loads, by their index.
        self._freed = {i: s.nbytes() for i, s in enumerate(self._storages) if not _is_kept(s)}

    def _find_setting(self) -> object:
        return loaded_torch().is_inference_mode_enabled(), list(map(view_of, self._left_out))

    def _find_uses(self) -> object:
        """It changes if code keeps a temporary tensor or its storage, or moves its memory."""
        torch = loaded_torch()
        return (
            list(map(torch._C._storage_Use_Count, self._handles)),
            list(map(sys.getrefcount, self._storages)),
            list(map(torch.UntypedStorage.data_ptr, self._storages)),
        )

    def can_repeat(self) -> bool:
        """Whether it can run again, given that the guard finds the module's tensors in place."""
        return self._is_reusable and self._find_setting() == self._setting

    def prepare(self) -> None:
        """Comes before the state is written."""
        if any(pinned := list(map(_native.is_pinned, self._memories))):  # a load would crash
            name = self._own.names[pinned.index(True)]
            raise InvalidError(f"tensor {name!r} is a view of a channel's slot, which is read-only")
        for i, size in self._freed.items():
            if self._storages[i].nbytes() != size:
                self._storages[i].resize_(size)

    def _lend(self) -> Any:
        if not self._is_reusable:
            return self._state
        state: Any = OrderedDict(self._state)
        for key, tensor in self._temporaries.items():
            state[key] = tensor.data
        state._metadata = self._state._metadata
        return state

    def run(self) -> None:
        if self._uses is None or self._freed:
            self._uses = self._find_uses()
        load(self._own, self._lend())
        self._is_reusable = (
            self._is_reusable
            and self._find_uses() == self._uses
            and self._metadata == self._state._metadata
        )
        for i in self._freed if self._is_reusable else ():
            self._storages[i].resize_(0)
