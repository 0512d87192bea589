"""The types of the arguments `memory`, `device`, `dtype` and `remote`, and a test for a type.

The frameworks' classes are known by their attributes or names, so that none need be installed.
"""

import os
import sys
from collections.abc import Mapping
from typing import Protocol, TypeAlias


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _NumPyDType(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def itemsize(self) -> int: ...


Device: TypeAlias = str | _TorchDevice
"""One of "auto", "host", "cpu", "cuda" and "cuda:N", or a `torch.device`."""

DType: TypeAlias = str | type | _TorchDType | _NumPyDType
"""A name such as "bf16", a scalar type such as `np.float32`, or a dtype of PyTorch or NumPy."""

DTypeRules: TypeAlias = DType | Mapping[str, DType | None]
"""One dtype for all tensors, or one for each glob pattern over their names."""

Location: TypeAlias = str | os.PathLike[str]
"""A path, or a remote's address such as "s3://bucket/prefix"."""


def is_a(value: object, module: str, *kinds: str) -> bool:
    """Whether it is of one of the module's types, which it cannot be unless that is imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(value, getattr(loaded, k, ())) for k in kinds)
