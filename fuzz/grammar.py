"""Random pickles in torch's vocabulary: nearly right, so that they get deep into the handlers."""

import math

import numpy as np

from support import forge
from support.forge import Call, Name

EDGES = [
    0,
    1,
    2,
    3,
    -1,
    64,
    65,
    1 << 31,
    1 << 32,
    1 << 57,
    1 << 62,
    (1 << 63) - 1,
    -1 << 63,
    1 << 63,
]
ODD_VALUES = [*EDGES, None, True, 0.5, 1e300, math.nan, "", "0", "a.b", "\ud800", [], {}]
WIDTHS = {
    1: ["uint8", "int8", "bool", "float8_e4m3fn", "float4_e2m1fn_x2", "qint8", "quint4x2"],
    2: ["float16", "bfloat16", "int16", "uint16", "bits16"],
    4: ["float32", "int32", "complex32", "qint32"],
    8: ["float64", "int64", "uint64", "complex64"],
}
DTYPES = {dtype: width for width, dtypes in WIDTHS.items() for dtype in dtypes}
KEYS = ["a", "a.0", "a#2", "0", 0, 1.0, True, None, b"a", "state_dict", "model", "_parameters"]
KEYS += ["model", "model_ema", "netEMA", "schema"]

FROM_TYPE = [
    "torch._tensor._rebuild_from_type_v2",
    "torch._tensor._rebuild_from_type",
    "fastai.torch_core._rebuild_from_type",
]
SHARDED = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"


class Grammar:
    """Each method makes one kind of value, and any part may be swapped for another value."""

    def __init__(self, rng):
        self.rng, self.pick, self.made = rng, rng.choice, []
        self.noise = rng.choice([0, 0.02, 0.1])

    def spoil(self, values):
        def spoilt(value):
            if self.rng.random() >= self.noise:
                return value
            return self.pick(self.made if self.made and self.rng.random() < 0.5 else ODD_VALUES)

        return tuple(map(spoilt, values))

    def call(self, function, *args, **changes):
        if self.rng.random() < self.noise:
            args = args[: self.rng.randint(0, len(args))]
        function = f"torch._utils._rebuild{function}" if function[0] == "_" else function
        self.made.append(Call(function, self.spoil(args), **changes))
        return self.made[-1]

    def shape(self):
        if self.rng.random() < 0.05:
            return (self.pick([0, 1]), *[1] * self.pick([30, 31, 32, 62, 63, 64]))
        if self.rng.random() < 0.05:
            return tuple(self.rng.sample([0, self.pick(EDGES), self.pick(EDGES)], 3))
        return self.spoil(self.rng.choices(range(4), [1, 3, 5, 3], k=self.rng.randint(0, 3)))

    def strides(self, shape):
        return self.spoil(self.rng.choices([0, 1, 1, 2, 3, 9], k=len(shape)))

    def dtype(self):
        return Name(f"torch.{self.pick(list(DTYPES))}")

    def storage(self, dtype=None):
        dtype = dtype or self.pick(list(DTYPES))
        array = np.frombuffer(self.rng.randbytes(64 * DTYPES[dtype]), f"u{DTYPES[dtype]}")
        self.made.append(forge.Storage(array, dtype, self.pick(["cpu"] * 20 + ["meta", "cuda:0"])))
        return self.made[-1]

    def base(self, dtype=None, shape=None):
        shape = self.shape() if shape is None else shape
        return self.storage(dtype), self.pick([0, 0, 1]), shape, self.strides(shape)

    def indices(self, *shape):
        values = self.rng.choices([0, 0, 1, 1, 2, 3], k=math.prod(shape))
        values = [n if type(n) is int and n < 1 << 63 else 0 for n in self.spoil(sorted(values))]
        return forge.tensor(np.array(values, "i8").reshape(shape))

    def strided(self, shape=None):
        flags = self.pick([None] * 5 + [{"neg": True}, {"conj": True}, {"neg": 1, "conj": 1}])
        base = self.base(shape=shape)
        if base[0].typed:
            return self.call("_tensor_v2", *base, False, {}, flags)
        return self.call("_tensor_v3", *base, False, {}, self.dtype(), flags)

    def quantized(self):
        base = self.base(self.pick(["qint8", "quint4x2"]))
        scheme = (Name("torch.per_tensor_affine"), 0.5, self.pick(EDGES))
        if base[2] and base[2][0] in range(4) and self.rng.random() < 0.6:
            count = int(base[2][0])
            channels = [self.pick([[1] * count, self.strided((count,))]) for _ in range(2)]
            scheme = (Name("torch.per_channel_affine"), *channels, 0)
        return self.call("_qtensor", *base, self.spoil(scheme), False, {})

    def sparse(self):
        shape, count = self.shape(), self.rng.randint(0, 2)
        axes = self.rng.randint(0, len(shape))
        layout = self.pick(["coo", "coo", "csr", "csc", "bsr", "bsc"])
        parts = self.indices(axes, count), self.strided((count, *shape[axes:]))
        if layout != "coo":
            block = (1, self.pick([1, 2])) if layout[0] == "b" else ()
            pointers = forge.tensor(np.array([0, 0, count], "i8"))
            parts = pointers, self.indices(count), self.strided((count, *block, *shape))
            shape = (2, 2, *shape)
        data = self.spoil((*parts, shape))
        return self.call("_sparse_tensor", Name(f"torch.sparse_{layout}"), data)

    def ragged(self):
        count, axes = self.rng.randint(0, 3), self.rng.randint(0, 2)
        if self.rng.random() < 0.5:
            layout = self.indices(count, axes), self.indices(count, axes), self.indices(count)
            return self.call("_nested_tensor", self.pick([self.storage, self.tensor])(), *layout)
        values = self.tensor(), self.indices(count + 1), self.pick([None, self.indices(count)]), 1
        names = "values", "offsets", "lengths", "_ragged_idx"
        fields = dict(zip(names, self.spoil(values), strict=True))
        return self.call("torch.nested._internal.nested_tensor._rebuild_njt", fields)

    def array(self):
        code, shape = self.pick(["b1", "f2", "i4", "c8", "O8", "U1"]), self.pick([(), (2, 2), (4,)])
        dtype = self.call("numpy.dtype", code, False, True, state=self.spoil((3, self.pick("<>"))))
        count = math.prod(shape)
        data = [self.value(3)] * count if code == "O8" else self.rng.randbytes(count * int(code[1]))
        if self.rng.random() < 0.1:
            shape, data = self.shape(), b""
        state = self.spoil((1, shape, dtype, self.pick([True, False]), data))
        match self.rng.randrange(5):
            case 0:
                return self.call("numpy.core.multiarray.scalar", dtype, data)
            case 1:
                order = self.pick("CFK"), self.spoil(range(len(shape))[::-1])
                return self.call("numpy.core.numeric._frombuffer", data, dtype, shape, *order)
            case 2:
                args = self.spoil((Name("numpy.ndarray"), (0,), b"b"))
                inner = Name("numpy._core.multiarray._reconstruct"), args, state
                function = self.pick(["array._reconstruct", "device_array.reconstruct_device"])
                return self.call(f"jax._src.{function}_array", *inner, {"weak_type": False})
            case 3:
                args = Name("numpy.ma.MaskedArray"), Name("numpy.ndarray"), (0,), "b"
                state += self.spoil((bytes(self.rng.choices([0, 1, 2], k=count)), None))
                return self.call("numpy.ma.core._mareconstruct", *args, state=state)
        return self.call("numpy.core.multiarray._reconstruct", state=state)

    def attributes(self):
        """A tensor's own, which may be tensors, or lead back to what holds it."""
        earlier = self.pick(self.made or [None])
        found = self.pick([{}, {"SCB": self.strided()}, {"a": earlier, "b": [earlier]}])
        return self.pick([found, found, (None, found), (found, {"slot": self.strided()})])

    def subclass(self):
        inner, kind, attributes = self.tensor(), Name("m.Subclass"), self.attributes()
        if self.rng.random() < 0.3:
            return self.call("_parameter_with_state", inner, False, {}, attributes)
        return self.call(self.pick(FROM_TYPE), Name(inner.function), kind, inner.args, attributes)

    def other_library(self):
        view = (*self.base(self.pick(["float32", "bfloat16", "int8"])), False, {})
        match self.rng.randrange(5):
            case 0:
                return self.call("torch_npu.utils.storage._rebuild_npu_tensor", *view, 2)
            case 1:
                kind, args = self.pick([("tensor", view), ("qtensor", self.quantized().args)])
                return self.call(f"fastai.torch_core._fa_rebuild_{kind}", Name("m.Subclass"), *args)
            case 2:
                return self.call("m.rebuild", *view)
            case 3:
                inner = self.pick([forge.checkpoint, forge.legacy])(Grammar(self.rng).strided())
                plain = forge.dumps(Call("numpy.core.multiarray._reconstruct"))
                return self.call("m.loads", self.pick([inner, inner[:-9], plain, forge.dumps([])]))
        kind, shape = Name(SHARDED), self.shape()
        wrapper = self.spoil((kind, self.dtype(), shape, self.strides(shape), 0, None, None, False))
        shard = self.call("m.Shard", state=(None, {"tensor": self.strided(), "metadata": None}))
        state = self.spoil(([shard], self.call("m.Metadata", state={"size": shape}), None))
        rebuild = Name("torch._utils._rebuild_wrapper_subclass")
        if self.rng.random() < 0.3:
            return self.call(SHARDED, state=state)
        return self.call(FROM_TYPE[0], rebuild, kind, wrapper, state)

    def other_tensor(self):
        kind = self.pick(["torch.Float", "torch.cuda.Long", "torch.Byte", "torch.Half"])
        match self.rng.randrange(7):
            case 0:
                shape = self.shape()
                return self.call(
                    "_meta_tensor_no_storage", self.dtype(), shape, self.strides(shape)
                )
            case 1:
                numbers = list(self.spoil([self.spoil([1, 2]), self.spoil([3, 4])]))
                return self.call(kind + self.pick(["Tensor", "Storage"]), numbers)
            case 2:
                return self.call(f"{kind}Tensor", state=self.spoil(self.base()))
            case 3:
                return self.subclass()
            case 4:
                embedded = forge.legacy(self.storage("float32"))
                return self.call("torch.storage._load_from_bytes", embedded)
            case 5:
                return self.call("_parameter", self.tensor(), False, {})
        return self.call("_device_tensor_from_cpu_tensor", self.tensor(), self.dtype(), "xla:0")

    def on_device(self):
        return self.call("_device_tensor_from_numpy", self.tensor(), self.dtype(), "xla:0", False)

    def tensor(self):
        kinds = [self.quantized, self.sparse, self.ragged, self.array, self.on_device]
        kinds += [self.array, self.subclass, self.other_library, self.other_library]
        return self.pick([self.strided, self.other_tensor] * 2 + kinds)()

    def value(self, depth=0):
        if self.rng.random() < 0.05:
            return forge.checkpoint(Grammar(self.rng).strided())
        if depth > 2 or self.rng.random() < 0.4:
            return self.pick(self.made) if self.made and self.rng.random() < 0.4 else self.tensor()
        # Made before its items, so that they can refer to it.
        self.made.append(items := [])
        items += self.spoil([self.value(depth + 1) for _ in range(self.rng.randint(0, 3))])
        entries = list(zip(self.spoil(self.rng.choices(KEYS, k=len(items))), items, strict=True))
        mapping = forge.Pairs(entries)
        match self.rng.randrange(8):
            case 0:
                return items
            case 1:
                kind = self.pick(["set", "frozenset", "list", "bytearray", "complex"])
                return self.call(f"builtins.{kind}", items)
            case 2:
                return self.call("collections.OrderedDict", self.spoil(entries), entries=entries)
            case 3:
                fields = "_parameters", "_buffers", "_modules", "_local_tensor"
                parts = self.spoil((mapping, mapping, {"child": self.value(3)}, self.value(3)))
                state = dict(self.rng.sample(list(zip(fields, parts, strict=True)), 3))
                return self.call(
                    self.pick(["m.C", "torch.distributed.tensor.DTensor"]), state=state
                )
            case 4:
                state = self.pick([mapping, (None, mapping), items])
                return self.call(self.pick(["m.C", "torch.ScriptObject"]), *items, state=state)
            case 5:
                base = self.pick([mapping, items, None])
                return self.call("copy_reg._reconstructor", Name("m.C"), Name("m.Base"), base)
        return mapping


def checkpoint(rng):
    value = Grammar(rng).value()
    if rng.random() < 0.2:
        return forge.legacy(value, python2=rng.random() < 0.3)
    return forge.checkpoint(value, byteorder=rng.choice(["little", "big"]))
