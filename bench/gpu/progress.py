"""Keeps the steps and logs of an unfinished check, so that the next call can go on from there."""

import dataclasses
import hashlib
import json
from pathlib import Path

from steps import Step

SOURCES = "CMakeLists.txt pyproject.toml bench cmake docs/examples include kernels src tests"


def fingerprint(root: Path, conditions: object) -> str:
    """Of all that results depend on. It reads the sources, since a copy has other dates."""
    hasher = hashlib.sha256(repr(conditions).encode())
    for name in SOURCES.split():
        for path in sorted([root / name, *(root / name).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                hasher.update(bytes(path.relative_to(root)) + b"\0" + path.read_bytes())
    return hasher.hexdigest()[:16]


def save(folder: Path, steps: list[Step]) -> None:
    """A kill leaves either the old list or the new one."""
    draft = folder / "steps.draft"
    draft.write_text(json.dumps([dataclasses.asdict(step) for step in steps]))
    draft.replace(folder / "steps.json")


def load(folder: Path) -> list[Step]:
    try:
        return [Step(**fields) for fields in json.loads((folder / "steps.json").read_text())]
    except FileNotFoundError:
        return []
