"""Loads another build of the package, so that one run can compare the two."""

import importlib
import sys


def import_build(folder):
    """The package in that folder, which this process then has beside its own."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] == "weightcast"]
        return {name: sys.modules.pop(name) for name in names}

    if not (folder / "weightcast" / "__init__.py").exists():
        raise SystemExit(f"{folder} holds no build of the package")
    ours = take_modules()
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("weightcast")
    finally:
        sys.path.pop(0)
        take_modules()
        sys.modules.update(ours)
