"""The binding declares DLPack's structs itself. They are those of the header that PyTorch ships."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXCHANGE_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

pytestmark = pytest.mark.skipif(not EXCHANGE_TABLE, reason="this PyTorch has no exchange table")


def pytorch_headers():
    """A wheel has them in the package, and conda in the environment."""
    for prefix in (torch.__path__[0], sys.prefix, sys.base_prefix):
        if Path(prefix, "include/ATen/dlpack.h").exists():
            return Path(prefix, "include")
    return pytest.skip("this PyTorch came without its headers")


def test_structs_constants_and_dtype_codes(tmp_path):
    folders = [
        f"-I{ROOT / 'include'}",
        f"-I{ROOT / 'src/python/ext'}",
        f"-idirafter{pytorch_headers()}",
    ]
    sources = [Path(__file__).with_name("dlpack_abi.c"), ROOT / "src/python/ext/tensors/dlpack.c"]
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, *folders, *sources, "-o", tmp_path / "compare"], check=True)
    subprocess.run([tmp_path / "compare"], check=True)


def test_capsule_names():
    """With a wrong name for the table, tensors would only take a slower way, unnoticed."""
    header = (ROOT / "src/python/ext/tensors/dlpack.h").read_text()
    capsules = {
        "DL_CAPSULE": torch.ones(1).__dlpack__(),
        "DL_VERSIONED_CAPSULE": torch.ones(1).__dlpack__(max_version=(1, 1)),
        "DL_EXCHANGE_CAPSULE": EXCHANGE_TABLE,
    }
    theirs = {key: re.search('".*"', repr(capsule))[0] for key, capsule in capsules.items()}
    assert dict(re.findall(r"#define (\w+_CAPSULE) (.*)", header)) == theirs
