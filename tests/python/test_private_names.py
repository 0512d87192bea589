"""The private names of PyTorch that weightcast uses. They all stand in `weightcast._torch`, so a
release of PyTorch that changes one fails here, and says where to look."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

SOURCES = Path(__file__).parents[2] / "src/python"
PACKAGE = SOURCES / "weightcast"


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return None


def attributes(make):
    return lambda: dir(make())


def module_path(name):
    return lambda: importlib.import_module(name).__name__.split(".")


def fsdp1_names():
    return vars(importlib.import_module("torch.distributed.fsdp._common_utils")).values()


# Each name, and a function that gives the names among which PyTorch must have it.
PRIVATE_NAMES = {
    **dict.fromkeys(
        [
            "_buffers",
            "_load_from_state_dict",
            "_load_state_dict_post_hooks",
            "_load_state_dict_pre_hooks",
            "_modules",
            "_non_persistent_buffers_set",
            "_parameters",
            "_save_to_state_dict",
            "_state_dict_hooks",
            "_state_dict_pre_hooks",
        ],
        attributes(nn.Module),
    ),
    "_version": attributes(lambda: torch.ones(1)),
    "_metadata": attributes(lambda: nn.Module().state_dict()),
    "_cdata": attributes(lambda: torch.ones(1).untyped_storage()),
    "_storage_Use_Count": attributes(lambda: torch._C),
    "_extra_state": lambda: WithExtraState().state_dict(),
    "_packed_params": attributes(lambda: torch.ao.nn.quantized.Linear(1, 1)),
    "_orig_mod": lambda: dict(torch.compile(nn.Tanh(), backend="eager").named_children()),
    "_checkpoint_wrapped_module": attributes(lambda: checkpoint_wrapper(nn.Tanh())),
    "_fsdp_wrapped_module": fsdp1_names,
    "_checkpoint": module_path("torch.distributed.algorithms._checkpoint"),
    "_fully_shard": module_path("torch.distributed.fsdp._fully_shard"),
    "_get_process_group_store": attributes(lambda: torch.distributed.distributed_c10d),
}

# The names elsewhere that only look private, or that are not PyTorch's.
OTHER_NAMES = {
    "_inspect.py": {"_replace"},  # a named tuple's
    "_ranks/buckets.py": {"_replace"},
    "_weights/trees.py": {"_fields", "_make", "_tensordict"},  # a named tuple's and TensorDict's
    "compat/torchrl.py": {"_resolve_model", "_weight_update_lock"},  # TorchRL's
    # Wrappers' children, as in `_torch`.
    "compat/transformers/_models.py": {"_checkpoint_wrapped_module", "_orig_mod"},
    "compat/transformers/_releases.py": {  # transformers'
        "_adjust_missing_and_unexpected_keys",
        "_keys_to_ignore_on_save",
    },
    "compat/transformers/_slices.py": {"_replace"},
    "compat/trl.py": {"_generate_single_turn"},  # TRL's
    "compat/unilab.py": {"_thread_cpu_us"},  # the end of a metric's name
    "compat/vllm/_adapters.py": {  # vLLM's
        "_adapter_manager",
        "_load_adapter",
        "_validate_moe_lora_format",
    },
    # These name modules of the package.
    "__init__.py": {"_buffers", "_inspect", "_installed", "_ranks", "_reducer"},
    "compat/vllm/_plugin.py": {"_backend"},
    # PyTorch's manual imports TorchDispatchMode from there, and it has no other path.
    "compat/vllm/_checked_loader.py": {"_python_dispatch"},
}

PRIVATE = re.compile(r"_[a-z]\w*[a-z0-9]")


def foreign_names(file):
    """The private names that a file uses in attributes, imports from PyTorch, and texts that are
    one name or a dotted path. It leaves out the attributes of `self` and of `super()`."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            words = [] if is_own else [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = node.value.split(".")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = re.findall(r"\w+", ast.unparse(node))
            words = words if words[1] == "torch" else []
        else:
            continue
        yield from filter(PRIVATE.fullmatch, words)


def own_names():
    """The private attributes that the package's own classes have."""
    for file in PACKAGE.rglob("*.py"):
        yield from re.findall(r"(?:self\.|def |^    )(_\w+)", file.read_text(), re.MULTILINE)


def test_the_list_is_what_the_torch_package_uses():
    used = {name for file in (PACKAGE / "_torch").glob("*.py") for name in foreign_names(file)}
    assert used == set(PRIVATE_NAMES)


def test_no_other_file_uses_one():
    own = set(own_names()) - set(PRIVATE_NAMES)
    found = {
        str(file.relative_to(PACKAGE)): names
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "_torch" and (names := set(foreign_names(file)) - own)
    }
    assert found == OTHER_NAMES


def test_the_extension_names_none():
    texts = "".join(file.read_text() for file in (SOURCES / "ext").rglob("*.[ch]"))
    assert re.findall(r'"(_[a-z]\w*)"', texts) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_pytorch_still_has_the_name(name):
    assert any(found == name for found in PRIVATE_NAMES[name]() if isinstance(found, str))
