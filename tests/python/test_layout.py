"""Dependencies point down: no file uses one from a layer above its own, or beside it."""

import ast
import re
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parents[2]

# From the top. A folder may include its own files and those of any later row. The folders of one
# row know nothing of each other. A subfolder that is not listed belongs to its parent.
C_LAYERS = [
    ["src/cli"],
    ["src/cli/commands", "src/cli/doctor"],
    ["src/cli/report"],
    ["src/cli/support"],
    ["src/python/ext/objects"],
    ["src/python/ext/tensors"],
    ["src/python/ext/core"],
    ["src/checkpoint"],
    ["src/inspect"],
    ["src/relay", "src/reducer", "src/batcher"],
    ["src/pool"],
    ["src/channel/publisher", "src/channel/subscriber"],
    ["src/remote"],
    ["src/remote/log"],
    ["src/remote/store"],
    ["src/channel/route"],
    ["src/channel/group", "src/channel/mirror"],
    ["src/channel/writer"],
    ["src/channel/protocol"],
    ["src/copy"],
    ["src/device"],
    ["src/patch"],
    ["src/tensor"],
    ["kernels", "src/shm"],
    ["src/base"],
    ["include"],
]
C_ROWS = {folder: row for row, folders in enumerate(C_LAYERS) for folder in folders}
C_SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE_FOLDERS = ["include", "src", ".", "src/python/ext"]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def layer_of(root, file):
    """The innermost listed folder that holds the file, or None."""
    parents = PurePosixPath(file.relative_to(root)).parents
    return next((str(parent) for parent in parents if str(parent) in C_ROWS), None)


def included_files(root, file):
    """The project's own files that a file includes, found as the compiler would find them."""
    folders = [file.parent, *(root / folder for folder in INCLUDE_FOLDERS)]
    for name in INCLUDE.findall(file.read_text()):
        found = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if found:
            yield found.resolve()


def wrong_includes(root):
    files = [file for top in ("src", "kernels", "include") for file in (root / top).rglob("*")]
    for file in sorted(file for file in files if file.suffix in C_SUFFIXES):
        layer = layer_of(root, file)
        if layer is None:
            yield f"{file.relative_to(root)} is in no layer"
            continue
        for included in included_files(root, file):
            other = layer_of(root, included)
            if other != layer and (other is None or C_ROWS[other] <= C_ROWS[layer]):
                yield f"{file.relative_to(root)} includes {included.relative_to(root)}"


def test_every_include_points_down():
    assert [folder for folder in C_ROWS if not (ROOT / folder).is_dir()] == []
    assert list(wrong_includes(ROOT)) == []


@pytest.mark.parametrize(
    ("file", "name", "complaint"),
    [
        ("src/relay/a.c", '"reducer/a.h"', "includes src/reducer/a.h"),
        ("src/channel/writer/a.c", "<reducer/a.h>", "includes src/reducer/a.h"),
        ("src/device/cuda/a.c", '"../../reducer/a.h"', "includes src/reducer/a.h"),
        ("kernels/cuda/a.cu", '"src/reducer/a.h"', "includes src/reducer/a.h"),
        ("src/channel/a.c", "<stdio.h>", "is in no layer"),
    ],
)
def test_an_include_against_the_order_is_found(tmp_path, file, name, complaint):
    root = tmp_path.resolve()
    texts = {
        "src/reducer/a.h": "",
        "src/cli/main.c": '#include "reducer/a.h"\n',
        file: f"#include {name}\n",
    }
    for path, text in texts.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    assert list(wrong_includes(root)) == [f"{file} {complaint}"]


# The same for the package. Each name is a module or a subpackage of it, and "" is `__init__`.
PYTHON_LAYERS = [
    ["compat", "__main__"],
    [""],
    ["_reducer", "_buffers"],
    ["_channel"],
    ["_ranks"],
    ["_weights"],
    ["_torch", "_jax"],
    ["_lifetime"],
    ["_waiting"],
    ["_inspect", "_installed"],
    ["_meta"],
    ["_errors", "_native", "_types"],
    ["_imports"],
]
PYTHON_ROWS = {name: row for row, names in enumerate(PYTHON_LAYERS) for name in names}
PACKAGE = ROOT / "src/python/weightcast"


def imported_layers(parts, text):
    """The layers that a module with this path in the package imports from, at any depth."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            targets = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ["weightcast", *parts][: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            targets = [[*base, alias.name] for alias in node.names]
        else:
            continue
        for top, first in ((*target, "")[:2] for target in targets):
            if top == "weightcast":
                yield first if first in PYTHON_ROWS else ""


def wrong_imports(package):
    for file in sorted(package.rglob("*.py")):
        parts = file.relative_to(package).with_suffix("").parts
        layer = parts[0].replace("__init__", "")
        if layer not in PYTHON_ROWS:
            yield f"{file.relative_to(package)} is in no layer"
            continue
        for other in imported_layers(parts, file.read_text()):
            if other != layer and PYTHON_ROWS[other] <= PYTHON_ROWS[layer]:
                yield f"{file.relative_to(package)} imports {other or 'the package'}"


def test_every_import_points_down():
    assert list(wrong_imports(PACKAGE)) == []


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("_weights/a.py", "from .._channel.publisher import Publisher", "imports _channel"),
        ("_torch/a.py", "def f():\n    from .. import _jax", "imports _jax"),
        ("_ranks/a.py", "import weightcast._reducer.reducer", "imports _reducer"),
        ("_errors.py", "from weightcast import Publisher", "imports the package"),
        ("_other.py", "", "is in no layer"),
    ],
)
def test_an_import_against_the_order_is_found(tmp_path, file, text, complaint):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    assert list(wrong_imports(tmp_path)) == [f"{file} {complaint}"]
