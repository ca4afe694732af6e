"""Folders as transformers and its kin lay them out, made without those."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from . import folders

_RNG = np.random.default_rng(0)
TENSORS = {
    "a.weight": _RNG.random((16, 16), np.float32),
    "a.bias": _RNG.random(16, np.float32),
    "b.weight": _RNG.random((8, 16), np.float32),
}
CONFIG = '{\n  "model_type": "tiny",\n  "dtype": "float32"\n}\n'
PIPELINE = {
    "model_index.json": '{"_class_name": "Tiny"}',
    "empty/": None,
    "text_encoder/config.json": CONFIG,
    "text_encoder/pytorch_model.bin": TENSORS,
    "tokenizer/merges.txt": "a b\n",
    "unet/config.json": '{"sample_size": 4}',
    "unet/diffusion_pytorch_model.bin": TENSORS,
    "vae/diffusion_pytorch_model.safetensors": TENSORS,
}
#: The pipeline's weights as safetensors.
HALVED = [
    "text_encoder/model.safetensors",
    "unet/diffusion_pytorch_model.safetensors",
    "vae/diffusion_pytorch_model.safetensors",
]


def built(folder, layout):
    """Write text, bytes and mappings of arrays, each at its path."""
    for name, content in layout.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith(".safetensors"):
            save_file(content, path)
        elif content is not None:
            path.write_bytes(folders.saved(content))
    return folder


def sharded(stem, suffix, **metadata):
    """The layout of `TENSORS` in two shards."""
    first, second = (f"{stem}-0000{n}-of-00002.{suffix}" for n in (1, 2))
    homes = dict(zip(TENSORS, (first, second, second), strict=True))
    shards = {f: {n: TENSORS[n] for n in homes if homes[n] == f} for f in (first, second)}
    index = json.dumps({"metadata": metadata, "weight_map": homes})
    return shards | {f"{stem}.{suffix}.index.json": index}


def files(where):
    """The paths of the files under a folder, or in a layout."""
    if isinstance(where, dict):
        return sorted(path for path, content in where.items() if content is not None)
    return sorted(path.relative_to(where).as_posix() for path in where.rglob("*") if path.is_file())


def dtypes(folder):
    """Those in each safetensors file."""
    paths = (path for path in files(folder) if path.endswith(".safetensors"))
    return {path: {str(a.dtype) for a in load_file(folder / path).values()} for path in paths}
