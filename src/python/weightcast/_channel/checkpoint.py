"""Saves a version as a checkpoint."""

from .. import _native
from .._types import Location
from .remote import address_of, encode_path
from .versions import VersionNumber, number_in_run, run_of


def save(
    name: str,
    path: Location,
    *,
    remote: Location | None = None,
    version: int | None = None,
    prefix: str = "",
    timeout: float | None = 10,
) -> VersionNumber:
    """Writes a version of the channel `name` in safetensors format, and returns its number.

    The file appears whole or not at all, and has the version's step and meta.

    Args:
        path: The file to write or replace. In a folder, the file is `model.safetensors`. A folder
            that does not exist yet is named by a str that ends in a slash.
        remote: Read the channel's log in this remote, which needs no job to be running.
        version: A kept version, or any that the log has, instead of the newest.
        prefix: Save only the tensors whose names begin with this, and save them without it.
        timeout: Seconds to wait for the channel and again for its first version, or for each
            request to the remote.

    Raises:
        NotFoundError: There is no such version.
    """
    places = encode_path(path, "path"), address_of(remote)
    run = 0 if version is None else run_of(version)
    return number_in_run(*_native.save(name, *places, version, run, prefix, timeout))
