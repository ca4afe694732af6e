"""The peers that several groups of rows have. Each function takes the name of an input."""

import safetensors.numpy
import safetensors.torch
import torch
from inputs import File
from measure import Call, Peer


def each_value(function, tensors):
    return {name: function(tensor) for name, tensor in tensors.items()}


def torch_load(name, **keywords):
    return Peer("torch.load", Call(torch.load, File(name), **keywords))


def torch_mapped(name, method):
    """torch maps the file, and makes each result with one of a tensor's methods."""

    def load(path):
        return each_value(getattr(torch.Tensor, method), torch.load(path, mmap=True))

    return Peer(f"torch.load(mmap=True), {method}()", Call(load, File(name)))


def numpy_load_file(name):
    return Peer("safetensors.numpy.load_file", Call(safetensors.numpy.load_file, File(name)))


def torch_load_file(name):
    """safetensors maps the file and reads nothing until it is used, so each tensor is cloned."""

    def load(path):
        return each_value(torch.clone, safetensors.torch.load_file(path))

    return Peer("safetensors.torch.load_file, cloned", Call(load, File(name)))


def in_torch(name):
    """Return an argument: an input, loaded as torch tensors."""
    return Call(torch.load, File(name), weights_only=False)


def in_numpy(name):
    """Return an argument: an input, loaded as arrays."""
    return Call(each_value, torch.Tensor.numpy, in_torch(name))
