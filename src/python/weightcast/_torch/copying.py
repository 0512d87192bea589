"""Makes a deep copy of a module that shares nothing with the original, or refuses to."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from .._errors import InvalidError
from .tensors import is_module, is_torch_tensor, loaded_torch


def _referents(value: Any) -> Iterator[Any]:
    """What a container holds, or what a callable other than a module or a class would use."""
    if isinstance(value, (dict, list, tuple)):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell.cell_contents
        import dis  # slow to import, and PyTorch has done so

        steps = dis.get_instructions(value)  # `co_names` would mix attributes with the globals
        named = (value.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL")
        yield from (used for used in named if is_module(used) or is_torch_tensor(used))
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif callable(value) and not is_module(value) and not isinstance(value, type):
        yield getattr(value, "__dict__", None)


def _reaches(value: Any, targets: set[int], seen: dict[int, Any]) -> bool:
    pending = [value]
    while pending:
        if id(value := pending.pop()) in targets:
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _referents(value)
    return False


def copy_module(module: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, which shares functions with the original instead of copying them.

    Raises:
        InvalidError: Such a function would go on using the original.
    """
    uninitialised = loaded_torch().nn.UninitializedBuffer
    for buffer in module.buffers():
        if isinstance(buffer, uninitialised):  # which PyTorch cannot copy
            memo.setdefault(id(buffer), uninitialised(device=buffer.device, dtype=buffer.dtype))
    for part in module.modules():
        for value in vars(part).values():
            # weight_norm and pruning keep a weight that they compute again in each forward pass.
            if is_torch_tensor(value) and not value.is_leaf:
                memo.setdefault(id(value), value.detach().clone())
    made = copy.deepcopy(module, memo)
    originals = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    seen: dict[int, Any] = {}
    for path, part in made.named_modules():
        for name, value in vars(part).items():
            may_refer = callable(value) or (isinstance(value, (dict, list, tuple)) and value)
            # torchao wraps the `extra_repr` of each layer, which takes no part in computing.
            if may_refer and name != "extra_repr" and _reaches(value, originals, seen):
                raise InvalidError(
                    f"{f'{path}.{name}'.lstrip('.')!r} holds a function that refers to the module "
                    "itself, so a copy of the module would compute with the old weights: build "
                    "another module and pass it to pull(), or compile with module.compile()"
                )
    return made
