"""Layers of four features that keep more than their parameters, as real models' layers do."""

import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing


class _Folded(nn.Linear):
    """Computes from a copy of its weight, which only loading rebuilds."""

    def __init__(self):
        super().__init__(4, 4)
        self.rebuild()

    def rebuild(self):
        self.register_buffer("folded", dense(self.weight.detach()) * 3, persistent=False)

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.folded, self.bias)


class Hooked(_Folded):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(lambda module, _: module.rebuild())


class Cached(_Folded):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.rebuild()


class Doubled(nn.Linear):
    """Saves its weight transposed and doubled, and undoes that in place as it loads."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(_double)
        self.register_load_state_dict_pre_hook(_halve)


def _double(_, state, prefix, __):
    state[prefix + "weight"] = state[prefix + "weight"].detach().t() * 2


def _halve(_, state, prefix, *__):
    state[prefix + "weight"] = state[prefix + "weight"].div_(2).t()


class Int8(torch.Tensor):
    """Made as torchao's quantised weights are: a wrapper without memory, around two tensors."""

    @staticmethod
    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Int8(**inner)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        aten, first = torch.ops.aten, arguments[0]
        if function in (aten.detach.default, aten.clone.default):
            made = Int8(function(first.codes), function(first.scale))
            return return_and_correct_aliasing(function, arguments, keywords or {}, made)
        if function is aten.copy_.default:
            first.codes.copy_(arguments[1].codes)
            first.scale.copy_(arguments[1].scale)
            return first
        return function(*map(dense, arguments), **(keywords or {}))


def dense(tensor):
    return tensor.codes * tensor.scale if isinstance(tensor, Int8) else tensor


def quantised(layer):
    scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
    codes = (layer.weight.detach() / scale).round().to(torch.int8)
    layer.weight = nn.Parameter(Int8(codes, scale), requires_grad=False)
    layer.load_state_dict(layer.state_dict())
    return layer
