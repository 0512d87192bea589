"""The parts of `torch.distributed` that have no public name, or none in every release."""

from datetime import timedelta
from typing import Any

from .tensors import loaded_torch


def store_of(process_group: Any) -> Any:
    if hasattr(process_group, "get_group_store"):
        return process_group.get_group_store()
    return loaded_torch().distributed.distributed_c10d._get_process_group_store(process_group)


def options_for(collective: str, timeout: timedelta | None) -> Any:
    """The options of a collective such as "Allreduce". A broadcast's root is rank 0."""
    options = getattr(loaded_torch().distributed.distributed_c10d, f"{collective}Options")()
    if timeout is not None:
        options.timeout = timeout
    return options
