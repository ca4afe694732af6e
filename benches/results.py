"""Comparing what pthrs and a peer give, though they run in different processes."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch


def is_tensor(value):
    return isinstance(value, np.ndarray | torch.Tensor)


def nbytes(result):
    """Return the size of the tensors in a mapping or a module. Anything else counts as nothing."""
    if isinstance(result, torch.nn.Module):
        result = result.state_dict()
    if not isinstance(result, Mapping):
        return 0
    return sum(value.nbytes for value in result.values() if is_tensor(value))


def fingerprint(value):
    """Return a checksum of a result that is the same for NumPy and torch, in any order of keys."""
    return zlib.crc32(describe(value).encode())


def describe(value):
    if isinstance(value, torch.nn.Module):
        return describe(value.state_dict())
    if isinstance(value, Mapping):
        items = sorted(f"{key}: {describe(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    if is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{dtype}{tuple(value.shape)} {zlib.crc32(stored_bytes(value))}"
    return repr(value)


def stored_bytes(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def read_without_pthrs(path):
    """Return what a torch file, a safetensors file or a folder of those holds."""
    path = Path(path)
    if path.is_dir():
        shards = map(read_without_pthrs, path.glob("*.safetensors"))
        return {name: tensor for shard in shards for name, tensor in shard.items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, mmap=True, weights_only=False)
