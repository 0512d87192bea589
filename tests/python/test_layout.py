"""Dependencies point down: no file includes one from a layer above its own, or beside it."""

import re
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parents[2]

# From the top. A folder may include its own files and those of any later row. The folders of one
# row know nothing of each other. A subfolder that is not listed belongs to its parent.
C_LAYERS = [
    ["src/cli"],
    ["src/cli/commands", "src/cli/doctor"],
    ["src/cli/support"],
    ["src/python/ext/objects"],
    ["src/python/ext/tensors"],
    ["src/python/ext/core"],
    ["src/checkpoint"],
    ["src/relay", "src/reducer", "src/inspect", "src/batcher"],
    ["src/pool"],
    ["src/channel/publisher", "src/channel/subscriber"],
    ["src/channel/group", "src/channel/mirror"],
    ["src/channel/writer"],
    ["src/channel/protocol"],
    ["src/copy"],
    ["src/device"],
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
