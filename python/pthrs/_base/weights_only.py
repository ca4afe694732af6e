"""The globals that `torch.load(weights_only=True)` accepts after a plain `import torch`."""

#: The release whose list this is. A test compares it with the torch installed.
TORCH_VERSION = "2.13"

_SPARSE_TYPES = ("BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_DENSE_TYPES = (*_SPARSE_TYPES, "Bool")
_DENSE_CLASSES = (
    *(f"{kind}Tensor" for kind in _DENSE_TYPES),
    *(f"{kind}Storage" for kind in (*_DENSE_TYPES, "ComplexDouble", "ComplexFloat")),
)
_SPARSE_CLASSES = tuple(f"{kind}Tensor" for kind in _SPARSE_TYPES)

_ALLOWED = {
    "_codecs": ("encode",),
    "builtins": ("bytearray", "complex", "set"),
    "collections": ("Counter", "OrderedDict"),
    "torch": (
        *("Size", "Tensor", "device"),
        *_DENSE_CLASSES,
        *(f"Q{kind}Storage" for kind in ("Int8", "Int32", "UInt8", "UInt2x4", "UInt4x2")),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (*range(1, 9), 16, 32, 64)),
        *("bool", "bfloat16", "float16", "float32", "float64", "float4_e2m1fn_x2"),
        *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
        *("complex32", "complex64", "complex128"),
        *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
        *("qint8", "qint32", "quint8", "quint2x4", "quint4x2"),
        *("per_tensor_affine", "per_tensor_symmetric", "per_channel_symmetric"),
        *("per_channel_affine", "per_channel_affine_float_qparams"),
    ),
    "torch._tensor": ("_rebuild_from_type_v2",),
    "torch._utils": (
        "_rebuild_device_tensor_from_cpu_tensor",
        "_rebuild_device_tensor_from_numpy",
        "_rebuild_meta_tensor_no_storage",
        "_rebuild_nested_tensor",
        "_rebuild_parameter",
        "_rebuild_parameter_with_state",
        "_rebuild_qtensor",
        "_rebuild_sparse_tensor",
        "_rebuild_tensor",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
        "_rebuild_wrapper_subclass",
    ),
    "torch.cuda": _DENSE_CLASSES,
    "torch.cuda.sparse": _SPARSE_CLASSES,
    "torch.distributed._mesh_layout": ("_FlatLayout", "_MeshLayout"),
    "torch.nested._internal.nested_tensor": ("NestedTensor", "_rebuild_njt"),
    "torch.nn.parameter": ("Parameter",),
    "torch.serialization": ("_get_layout",),
    "torch.sparse": _SPARSE_CLASSES,
    "torch.storage": ("TypedStorage", "UntypedStorage"),
}

# Of the Python 2 modules that torch renames, those that become one of the above.
_RENAMED = {
    "__builtin__": "builtins",
    "UserDict": "collections",
    "UserList": "collections",
    "UserString": "collections",
}


def is_allowed(spelling: str) -> bool:
    """Return whether torch accepts this `module.name`, spelt as in the file."""
    module, _, name = spelling.rpartition(".")
    return name in _ALLOWED.get(_RENAMED.get(module, module), ())
