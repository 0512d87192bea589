"""Loads a version into a vLLM model, after checking that it fits without touching the model.

vLLM's own loading code is no check. It fails halfway, which ruins the model, or it passes over a
missing tensor and cuts down one that is too large. Nor does a model list what it takes: its
`load_weights` renames, fuses and slices. So that code is rehearsed on a twin, a copy of the model
whose parameters have no memory, and each copy into a parameter is recorded.

Some code cannot run without the parameters' values. The version is then loaded unchecked, as vLLM
itself would load it.
"""

from __future__ import annotations

import copy
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch's manual has it
from torch.utils.dlpack import from_dlpack
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import layer_ref_sentinel
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from weightcast import MismatchError, View

from . import _experts
from ._releases import mark_loaded

Tensors = dict[str, torch.Tensor]

_CONVERTIBLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16}

# Parameters that the quantisation's settings give, and that no checkpoint has.
_CONFIGURED = ("input_scale_ub",)

_log = logging.getLogger("weightcast")


def _tensors_in(views: Mapping[str, View]) -> Tensors:
    """Tensors over the views' memory. They keep its slot pinned."""
    return {name: from_dlpack(view) for name, view in views.items()}


def _converts(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a copy keeps the values' meaning. Quantised values have none without their scales."""
    if given == wanted or not (given.is_floating_point or wanted.is_floating_point):
        return True
    return wanted in _CONVERTIBLE and given in _CONVERTIBLE | {torch.float8_e8m0fnu}


def _needed_values(error: Exception) -> bool:
    """Whether PyTorch raised this because a tensor has no memory. No one class tells that."""
    return isinstance(error, RuntimeError | TypeError) and bool(
        re.search(r"\bmeta\b(?![.'])", str(error), re.IGNORECASE)
    )


def _blank(tensor: torch.Tensor, layer: torch.nn.Module, twin: torch.nn.Module) -> torch.Tensor:
    """A tensor like this one with no memory. Its weight loader is bound to the twin, and lacks
    the wrapper by which a reload puts off loading until the layer is complete."""
    blank: torch.Tensor = to_meta_tensor(tensor)
    for key, found in vars(tensor).items():
        value = found
        while getattr(value, "__name__", None) == "online_process_loader" or isinstance(
            value, _experts.ZeroingLoader
        ):
            value = value.__wrapped__
        if isinstance(value, MethodType) and value.__self__ in (layer, layer_ref_sentinel):
            value = MethodType(value.__func__, twin)
        vars(blank)[key] = value
    return blank


def _twin_of(layer: torch.nn.Module, made: dict[torch.nn.Module, Any]) -> Any:
    """A shallow copy, with parameters as they were before vLLM repacked or quantised them."""
    if layer in made:
        return made[layer]
    twin: Any = object.__new__(type(layer))
    made[layer] = twin
    for key, value in vars(layer).items():  # the twin gets its own tables of parts
        vars(twin)[key] = copy.copy(value) if isinstance(value, (dict, set)) else value
    parameters, buffers = get_layerwise_info(layer).restore_metadata
    live = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    parameters = parameters | {k: v for k, v in live.items() if k in SKIP_TENSORS}
    unsaved = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
    unsaved_names = unsaved.keys() - layer.state_dict().keys() if unsaved else ()
    buffers = {k: v for k, v in buffers.items() if k not in unsaved_names}
    for name in live | parameters | buffers:
        if hasattr(twin, name):
            delattr(twin, name)
    for name, value in parameters.items():
        twin.register_parameter(name, _blank(value, layer, twin))
    for name, value in buffers.items():
        twin.register_buffer(name, _blank(value, layer, twin))
    for name, child in layer.named_modules(remove_duplicate=False):
        if name and "." not in name:
            twin.add_module(name, _twin_of(child, made))
    vars(twin).pop("load_weights", None)  # a wrapper, which is bound to the real model
    return twin


class _Rehearsal(TorchDispatchMode):
    """Runs a twin's `load_weights`, and records its copies instead of making them.

    Attributes:
        current: The name of the tensor that is being loaded.
        filled: For each storage, how many elements were written.
        origins: For each storage, the names of the tensors that went into it.
        targets: For each storage, the views of it that those were copied to.
        reach: For each tensor that was read, the position after the last element read.
        edited: The tensors that the loading code writes to.
        bypassed: The storages of the plain parameters whose weight loader was not called.
    """

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensors = tensors
        self._names = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
        self.current = ""
        self.filled: dict[object, int] = defaultdict(int)
        self.origins: dict[object, list[str]] = defaultdict(list)
        self.targets: dict[object, list[torch.Tensor]] = defaultdict(list)
        self.reach: dict[str, int] = {}
        self.edited: set[str] = set()
        self.bypassed: set[object] = set()

    def watch_plain_parameters(self, twin: torch.nn.Module) -> None:
        """A reload gives each such parameter a loader, and loses what is written without it."""

        def loader(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
            self.bypassed.discard(param.untyped_storage())
            default_weight_loader(param, loaded_weight)

        for parameter in twin.parameters():
            if getattr(parameter, "weight_loader", default_weight_loader) is default_weight_loader:
                self.bypassed.add(parameter.untyped_storage())
                vars(parameter)["weight_loader"] = loader

    def pairs(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._tensors.items():
            self.current = name
            yield name, tensor

    def _note_read(self, value: object) -> None:
        if isinstance(value, (list, tuple)):
            for item in value:
                self._note_read(item)
        elif isinstance(value, torch.Tensor) and value.untyped_storage() in self._names:
            name = self._names[value.untyped_storage()]
            steps = zip(value.shape, value.stride(), strict=True)
            last = int(value.storage_offset()) + sum((n - 1) * step for n, step in steps)
            end = (last + 1) * value.itemsize // self._tensors[name].itemsize
            if value.numel():
                self.reach[name] = max(self.reach.get(name, 0), end)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self._note_read(args)
        if torch.Tag.inplace not in func.tags:
            return func(*args, **(kwargs or {}))
        target, storage = args[0], args[0].untyped_storage()
        if storage in self._names:
            self.edited.add(self._names[storage])
            return target
        self.filled[storage] += target.numel()
        if func is not torch.ops.aten.copy_.default:
            return func(*args, **(kwargs or {}))
        if not target.is_meta:  # a temporary, or memory that the twin shares with the model
            return target
        given = args[1]
        if not _converts(given.dtype, target.dtype):
            raise TypeError(f"it is {given.dtype}, and the model has {target.dtype}")
        if given.numel() != target.numel():
            raise ValueError(f"{tuple(given.shape)} of it would go into {tuple(target.shape)}")
        self.origins[storage].append(self._names.get(given.untyped_storage(), self.current))
        self.targets[storage].append(target)
        return target

    def has_filled(self, layer: torch.nn.Module, parameter: torch.Tensor) -> bool:
        storage = parameter.untyped_storage()
        count = getattr(parameter, "weight_loader_numel", None)  # without padding, where known
        targets = self.targets[storage]
        if count is None and targets and parameter.dim() > 1 and _experts.is_padded(layer):
            return _experts.is_whole(layer, parameter, targets, self.origins[storage])
        return self.filled[storage] >= (parameter.numel() if count is None else count)


def _required(twin: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    """The parameters that a checkpoint must fill, with their layers.

    Attention layers' scales have defaults, and those of layers that are quantised as they load are
    computed.
    """
    for prefix, layer in twin.named_modules():
        computes_scales = getattr(getattr(layer, "quant_method", None), "uses_meta_device", False)
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            is_computed = name.endswith(_CONFIGURED) or (computes_scales and "scale" in name)
            if not (is_computed or is_deferred_attention_layer(layer)):
                yield name, layer, parameter


def _unwanted(model: torch.nn.Module, tensors: Tensors) -> set[str]:
    """The tensors at which the model's loading code fails. After each, it goes on with the rest."""
    twin, rehearsal = _twin_of(model, {}), _Rehearsal(tensors)
    pairs, unwanted = rehearsal.pairs(), set[str]()
    while True:
        try:
            with torch.no_grad(), rehearsal:
                twin.load_weights(pair for pair in pairs)  # it may close what it is given
            return unwanted
        except Exception as error:
            if _needed_values(error) or rehearsal.current in unwanted:
                return unwanted
            unwanted.add(rehearsal.current)


class _Recipe:
    """How a model loads tensors of these names, shapes and dtypes.

    Args:
        left_alone: The layers that keep their values, by name.

    Raises:
        MismatchError: It cannot.
    """

    def __init__(
        self, model: torch.nn.Module, tensors: Tensors, config: Any, left_alone: Collection[str]
    ) -> None:
        self._left_alone = left_alone
        self._refills: dict[str, str] = {}  # tied parameters that the channel lacks, and from what
        self._must_agree: list[tuple[str, str]] = []  # tensors that go into one parameter
        self._written_directly: dict[str, torch.nn.Parameter] = {}  # as gpt-oss does its sinks
        self._configured = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if name.endswith(_CONFIGURED) and name.rpartition(".")[0] not in left_alone
        }
        twin, rehearsal = _twin_of(model, {}), _Rehearsal(tensors)
        rehearsal.watch_plain_parameters(twin)
        try:
            with torch.no_grad(), rehearsal:
                twin.load_weights(rehearsal.pairs())
        except Exception as error:
            kind, name, cause = type(model).__name__, rehearsal.current, str(error)[:300]
            if _needed_values(error):
                _log.warning("versions go into %s unchecked: its loading code needs values", kind)
                self._edited = set(tensors)
                return
            shape = f" of shape {tuple(tensors[name].shape)}" if name else ""
            raise MismatchError(
                f"{kind} cannot load {name!r}{shape}: {cause or 'its shape is wrong'}"
            ) from error
        self._edited = rehearsal.edited
        self._check_parameters(model, twin, rehearsal)
        self._check_tensors(tensors, twin, rehearsal, config)

    def _check_parameters(self, model: torch.nn.Module, twin: Any, rehearsal: _Rehearsal) -> None:
        """Each parameter must be filled whole, or be tied to one that is."""
        live = dict(model.named_parameters(remove_duplicate=False))
        first_origins: dict[int, str] = {}
        lacking = {}
        for name, layer, parameter in _required(twin):
            origins = rehearsal.origins[parameter.untyped_storage()]
            if name.rpartition(".")[0] in self._left_alone:
                if origins:
                    raise MismatchError(f"{origins[0]!r} fills {name!r}, which is to be left alone")
                continue
            is_direct = origins and parameter.untyped_storage() in rehearsal.bypassed
            if is_direct and name in live and live[name].shape == parameter.shape:
                self._written_directly[name] = live[name]
            if not rehearsal.has_filled(layer, parameter):
                lacking[name] = origins
            elif len(origins) == 1 and name in live:
                first = first_origins.setdefault(id(live[name]), origins[0])
                if first != origins[0]:
                    self._must_agree.append((first, origins[0]))
        for name, origins in lacking.items():
            if origins or id(live.get(name)) not in first_origins:
                got = f", which gets only {', '.join(map(repr, origins[:4]))}" if origins else ""
                raise MismatchError(f"a tensor is missing for the model's {name!r}{got}")
            self._refills[name] = first_origins[id(live[name])]

    @staticmethod
    def _check_tensors(tensors: Tensors, twin: Any, rehearsal: _Rehearsal, config: Any) -> None:
        """No tensor may be used only in part. Where the ranks slice one, the last reads its end."""
        reach, is_last = rehearsal.reach, get_tp_group().is_last_rank
        parallel = config.parallel_config
        are_spread = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
        of_experts = {
            origin: reads_end
            for _, layer, parameter in _required(twin)
            if (reads_end := _experts.reads_the_end(layer)) is not None
            for origin in rehearsal.origins[parameter.untyped_storage()]
        }
        for name, end in reach.items():
            # Experts in a layer of another kind may be spread in any way.
            reads_end = of_experts.get(name, is_last and not (are_spread and "experts" in name))
            if reads_end and end < tensors[name].numel():
                shape = tuple(tensors[name].shape)
                raise MismatchError(f"{name!r} of shape {shape} is larger than the model's")
            bias = name.removesuffix("weight") + "bias"
            if bias in tensors and bias not in reach:
                raise MismatchError(f"the model has no place for {bias!r}")

    def check(self, views: Mapping[str, View]) -> None:
        """Raises `MismatchError` if this version has two values for what the model ties."""
        for names in self._must_agree:
            a, b = (from_dlpack(views[name]) for name in names)
            if a.data_ptr() != b.data_ptr() and not torch.equal(a, b):
                raise MismatchError("the model ties {!r} and {!r}, which differ".format(*names))

    def load(self, model: Any, tensors: Tensors) -> None:
        _experts.zero_padding_on_reload(model)
        for name, live in self._written_directly.items():
            if model.get_parameter(name).is_meta:  # a reload has put the real one aside
                layer, _, key = name.rpartition(".")
                setattr(model.get_submodule(layer), key, live)
        with torch.no_grad():
            model.load_weights(
                (name, tensor.clone() if name in self._edited else tensor)
                for name, tensor in tensors.items()
            )
            # Sharing memory is not enough: a layer may keep a repacked copy of its weight. And a
            # reload leaves stray bytes in any parameter of a layer that it is not given.
            refills = {name: tensors[origin] for name, origin in self._refills.items()}
            for name, value in (refills | self._configured).items():
                parameter = model.get_parameter(name)
                getattr(parameter, "weight_loader", default_weight_loader)(parameter, value)
                mark_loaded(model, name)


class CheckedLoader:
    """Checks versions and loads them. It rehearses only when their layout changes."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._layout: object = None

    def check(
        self,
        model: torch.nn.Module,
        tensors: Mapping[str, View],
        subset: bool = False,
        left_alone: Collection[str] = (),
    ) -> None:
        """Raises `MismatchError` if a load would not give the model exactly that version.

        Args:
            subset: Pass over the tensors that the model cannot load.
            left_alone: The layers that keep their values, by name.
        """
        shapes = [(name, view.shape, view.dtype) for name, view in tensors.items()]
        if (layout := (shapes, subset, left_alone)) != self._layout:
            self._layout = None
            self._unwanted = _unwanted(model, _tensors_in(tensors)) if subset else set()
            self._recipe = _Recipe(model, self._wanted(tensors), self._config, left_alone)
            self._layout = layout
        self._recipe.check(tensors)

    def _wanted(self, views: Mapping[str, View]) -> Tensors:
        return _tensors_in({k: view for k, view in views.items() if k not in self._unwanted})

    def load(self, model: torch.nn.Module, tensors: Mapping[str, View]) -> None:
        """Loads the version last checked, into a new model or one whose reload is open."""
        self._recipe.load(model, self._wanted(tensors))
