"""The models of the Python benchmarks, and contents for them that tell which version they are."""

import itertools
import math
import mmap

import numpy as np
import torch
from torch import nn

PERIOD = 65_521  # a prime, so that misplaced tensors do not match by chance


def policy():
    sizes = itertools.pairwise([64, 512, 256, 128, 12])
    return nn.Sequential(*[part for size in sizes for part in (nn.Linear(*size), nn.ELU())][:-1])


def resnet50():
    import timm

    return timm.create_model("resnet50")


def gpt2():
    from transformers import GPT2Config, GPT2Model

    return GPT2Model(GPT2Config())


def tiny():
    return nn.ParameterList(torch.randn(16) for _ in range(10_000))


def resnet50x10():
    return nn.ModuleList(resnet50() for _ in range(10))


def experts():
    """A mixture of experts with many small tensors: 3,319 of them, in 8,210 modules."""
    from transformers import SwitchTransformersConfig, SwitchTransformersModel

    sizes = {"vocab_size": 256, "d_model": 16, "d_ff": 32, "d_kv": 4, "num_heads": 4}
    layers = {"num_layers": 12, "num_sparse_encoder_layers": 6, "num_sparse_decoder_layers": 6}
    return SwitchTransformersModel(SwitchTransformersConfig(num_experts=128, **sizes, **layers))


def one_percent(weights):
    """The names of the last weight matrices that together fit in a hundredth of the bytes."""
    names, room = [], sum(tensor.nbytes for tensor in weights.values()) // 100
    for name, tensor in reversed(weights.items()):
        if tensor.ndim >= 2 and tensor.nbytes <= room:
            names.append(name)
            room -= tensor.nbytes
    return names


MODELS = {model.__name__: model for model in (policy, resnet50, gpt2, tiny, resnet50x10)}


def skeleton(name):
    """The model without any memory."""
    with torch.device("meta"):
        return MODELS[name]()


def layout_of(module):
    return {key: (t.dtype, tuple(t.shape)) for key, t in module.state_dict().items()}


def size_of(layout):
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


class Block:
    """A model's tensors end to end in one mapping: the file at `path`, or else shared by fork.

    The flat copy then moves the very pages that the others move tensor by tensor. Element i of
    each dtype's stretch holds i % PERIOD + version, which float32 holds exactly.
    """

    def __init__(self, layout, path=None):
        if path is None:
            self.bytes = np.frombuffer(mmap.mmap(-1, size_of(layout)), np.uint8)
        else:
            path.touch()
            self.bytes = np.asarray(np.memmap(path, np.uint8, "r+", shape=size_of(layout)))
        self.tensors, self.stretches, start = dict.fromkeys(layout), [], 0
        for dtype in sorted({dtype for dtype, _ in layout.values()}, key=lambda d: -d.itemsize):
            shapes = {key: shape for key, (kind, shape) in layout.items() if kind == dtype}
            counts = [math.prod(shape) for shape in shapes.values()]
            end = start + sum(counts) * dtype.itemsize
            stretch = torch.from_numpy(self.bytes[start:end]).view(dtype)
            for (key, shape), part in zip(shapes.items(), stretch.split(counts), strict=True):
                self.tensors[key] = part.view(shape).data  # which is not tracked as a view
            self.stretches.append(stretch.numpy())
            start = end

    def lend_to(self, module):
        module.load_state_dict(self.tensors, assign=True)
        return module

    def _periods(self, version):
        for stretch in self.stretches:
            expected = np.arange(version, version + min(PERIOD, stretch.size), dtype=stretch.dtype)
            for start in range(0, stretch.size, PERIOD):
                part = stretch[start : start + PERIOD]
                yield part, expected[: part.size]

    def fill(self, version):
        for part, expected in self._periods(version):
            part[:] = expected

    def count_wrong(self, version=None):
        """Elements that are not of that version; by default, of the first element's."""
        version = int(self.stretches[0][0]) if version is None else version
        return sum(int(np.count_nonzero(a != b)) for a, b in self._periods(version))
