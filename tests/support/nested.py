"""Seeded nested checkpoints of torch's own making: views, modules, real classes and cycles."""

import argparse
import collections
import sys

import numpy as np

from . import generate, kinds

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "uint8", "bool", "complex64")


class Maker:
    """Without `classes`, it makes only what `torch.load(weights_only=True)` accepts."""

    def __init__(self, rng, classes, without=()):
        self.rng, self.classes, self.torch = rng, classes, sys.modules["torch"]
        self.without = without
        self.torch.manual_seed(rng.getrandbits(32))
        #: A tensor over all of each storage that others view.
        self.bases = [self._random(rng.choice([1, 40, 600])) for _ in range(rng.randint(1, 3))]
        self._made, self._open = [], []

    def _random(self, *shape):
        dtype = getattr(self.torch, self.rng.choice(DTYPES))
        values = self.torch.randn(shape, dtype=dtype if dtype.is_complex else None)
        return (values * 3 if dtype.is_signed else values.abs() * 3).to(dtype)

    def value(self, depth=4):
        rng = self.rng
        if self._made and rng.random() < 0.15:
            # Something saved before, or a container that this lies within.
            return rng.choice(rng.choice([self._made, self._open or self._made]))
        if depth and (depth > 2 or rng.random() < 0.6):
            value = self._container(depth)
        else:
            makers = [self._view] * 4 + [self._parameter, self._special, self._scalar]
            value = rng.choice(makers + [self._module, self._other] * self.classes)()
        self._made.append(value)
        return value

    def _container(self, depth):
        rng, options = self.rng, [dict, list, tuple, collections.OrderedDict]
        if self.classes:
            options += [argparse.Namespace, kinds.AttributeDict, kinds.Steps, kinds.Pair]
            options += [kinds.Slotted, kinds.Labelled, collections.deque, collections.defaultdict]
        kind = rng.choice([option for option in options if option not in self.without])
        if issubclass(kind, tuple) or kind is kinds.Slotted:
            items = self.value(depth - 1), self.value(depth - 1)
            return items if kind is tuple else kind(*items)
        self._open.append(made := kind())
        for key in rng.sample(["weight", "é模", "x.y", "a b", "rate"], rng.randint(0, 4)):
            item = self.value(depth - 1)
            if isinstance(made, dict):
                made[rng.choice([key, key, len(made), (key, None)])] = item
            elif kind is argparse.Namespace:
                setattr(made, key, item)
            else:
                made.append(item)
        if kind in (collections.OrderedDict, kinds.Labelled) and rng.random() < 0.5:
            made.note = self._scalar()
        return self._open.pop()

    def _view(self):
        base = self.rng.choice(self.bases)
        offset, shape, strides = generate.layout(self.rng, len(base))
        view = base.as_strided(shape, strides, offset)
        return view.conj() if self.rng.random() < 0.3 else view

    def _parameter(self):
        tensor = self._view()
        learns = tensor.is_floating_point() and self.rng.random() < 0.7
        if self.rng.random() < 0.6:
            tensor = self.torch.nn.Parameter(tensor, learns)
        else:
            tensor = tensor.detach().requires_grad_(learns)
        if self.rng.random() < 0.3:
            tensor.scale = self.rng.choice([self._view, self._scalar])()
        return tensor

    def _special(self):
        torch, dense = self.torch, self.torch.randn(3, 4).relu()
        makers = [dense.to_sparse, dense.to_sparse_csr().clone, torch.nn.BatchNorm1d(3).state_dict]
        makers.append(lambda: torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8))
        return self.rng.choice(makers)()

    def _scalar(self):
        torch = self.torch
        own = [torch.Size([2, 3]), torch.device("cuda", 1), torch.bfloat16]
        # torch.save writes empty bytes in a way that weights_only refuses.
        plain = [value for value in kinds.unchanged() if value != b""]
        return self.rng.choice([*plain, *own, collections.Counter("aab")])

    def _module(self):
        nn = self.torch.nn
        module = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
        module[2].weight = module[0].weight
        module[1].register_buffer("cache", self._view(), persistent=self.rng.random() < 0.5)
        module.held = [self.rng.choice(self._open or [None])]
        return module.train(self.rng.random() < 0.5)

    def _other(self):
        arrays = np.arange(6, dtype="f4").reshape(2, 3), np.asfortranarray(np.eye(2, 3, dtype="i2"))
        others = (value for value, _, _ in kinds.changed() if type(value) not in self.without)
        return self.rng.choice([*arrays, *others])
