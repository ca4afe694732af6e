"""The ways in which a server could start with other weights than its user meant."""

import glob
import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from .._base.errors import UnsupportedError, listing, quote, warn
from ..torch import Checkpoint

# The files


def refuse_conflicts(checkpoints: list[Checkpoint]) -> None:
    """Raise if two files hold different values under one name. vLLM would keep the last."""
    first_holders: dict[str, Checkpoint] = {}
    for checkpoint in checkpoints:
        for name in checkpoint:
            first = first_holders.setdefault(name, checkpoint)
            if first is not checkpoint and not _same(_view(first, name), _view(checkpoint, name)):
                files = listing(os.path.basename(each.source) for each in (first, checkpoint))
                raise UnsupportedError(
                    f"{os.path.dirname(first.source)}: {files} hold different values for "
                    f'{quote(name)}; choose one with "member" or "variant"'
                )


def refuse_untied_head(checkpoints: list[Checkpoint], dtype: torch.dtype) -> None:
    """Raise if a head differs from the embedding, for a model that ties the two.

    vLLM unties them if the model's own safetensors files have a head, but sees no other file.
    """
    holders = {name: checkpoint for checkpoint in checkpoints for name in checkpoint}
    for head in [name for name in holders if name.endswith("lm_head.weight")]:
        info = holders[head].tensors[head]
        embeddings = [
            name
            for name, holder in holders.items()
            if name != head and holder.tensors[name].shape == info.shape
        ]
        if info.alias_of or not embeddings:
            continue
        values = _view(holders[head], head).to(dtype)
        if not any(_same(values, _view(holders[name], name).to(dtype)) for name in embeddings):
            raise UnsupportedError(
                f"{holders[head].source}: {quote(head)} differs from the embedding, to which the "
                """config ties it; pass --hf-overrides '{"tie_word_embeddings": false}'"""
            )


def _view(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    return checkpoint.read(name, mmap=True)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.dtype == other.dtype and one.equal(other))


def warn_of_other_files(folder: str, chosen: list[str]) -> None:
    """Say which safetensors files an index leaves out."""
    names = set(map(os.path.basename, chosen))
    if any(map(_is_mistrals, names)):
        return
    found = glob.glob("*.safetensors", root_dir=folder)
    if left_out := sorted(name for name in found if name not in names and not _is_mistrals(name)):
        warn(f"{folder}: left out files that the index does not name: {listing(left_out)}")


def _is_mistrals(name: str) -> bool:
    """Return whether a file is of the second copy that Mistral publishes in a model's folder."""
    return name.startswith("consolidated")


# The model


def never_loaded(model: torch.nn.Module, loaded: set[str]) -> list[str]:
    """Return the weights and biases that got no values. Scales for the cache have defaults."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters[name]) for name in loaded & parameters.keys()}
    for module in filter(_quantizes_as_it_loads, model.modules()):
        filled.update(map(id, module.parameters()))
    return [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in filled and parameter.numel() and name.endswith(("weight", "bias"))
    ]


def _quantizes_as_it_loads(module: torch.nn.Module) -> bool:
    """Return whether a layer replaces its parameters and their loaders, so cannot be followed."""
    return bool(getattr(getattr(module, "quant_method", None), "uses_meta_device", False))


class FusedWeight:
    """Notes which parts of a fused weight, such as `qkv_proj`'s, are given to its loader.

    vLLM counts the weight as loaded once it has had any.
    """

    def __init__(self, name: str, parameter: Any, parts: list[str | int], experts: int = 1) -> None:
        self.name = name
        self.parameter = parameter
        self.loader = parameter.weight_loader
        self._parts = parts
        self._experts = experts
        #: For each part that was given, the experts that it was given for.
        self._given: defaultdict[str | int, set[int | None]] = defaultdict(set)
        self._is_whole = False

    def noting_loader(self) -> Callable[..., Any]:
        """Return a function that does what the parameter's loader does, and notes the part."""
        argument_names = list(inspect.signature(self.loader).parameters)

        @wraps(self.loader)
        def load(*args: Any, **keywords: Any) -> Any:
            self._note(dict(zip(argument_names, args, strict=False)) | keywords)
            return self.loader(*args, **keywords)

        return load

    def _note(self, arguments: dict[str, Any]) -> None:
        part = arguments.get("loaded_shard_id", arguments.get("shard_id"))
        has_all_experts = "expert_id" in arguments and arguments["loaded_weight"].ndim > 2
        if part is None or has_all_experts:
            self._is_whole = True
            return
        for each in part if isinstance(part, tuple) else [part]:
            self._given[each].add(arguments.get("expert_id"))

    def lacking_parts(self) -> list[str | int]:
        """Return the parts that it did not get, if it got any."""
        if self._is_whole or not self._given:
            return []
        return [part for part in self._parts if len(self._given[part]) < self._experts]


@contextmanager
def watching_fused_weights(model: torch.nn.Module) -> Iterator[list[FusedWeight]]:
    """Give a model's fused weights, which note their parts until the block ends."""
    weights = list(_fused_weights(model))
    for weight in weights:
        weight.parameter.weight_loader = weight.noting_loader()
    try:
        yield weights
    finally:
        for weight in weights:
            weight.parameter.weight_loader = weight.loader


def _fused_weights(model: torch.nn.Module) -> Iterator[FusedWeight]:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

    for path, module in model.named_modules():
        if _quantizes_as_it_loads(module):
            continue
        for attribute, parameter in module.named_parameters(recurse=False):
            is_weight = attribute.endswith(("weight", "weight_packed"))
            if not (is_weight and hasattr(parameter, "weight_loader")):
                continue
            name = f"{path}.{attribute}"
            if isinstance(module, QKVParallelLinear):
                yield FusedWeight(name, parameter, ["q", "k", "v"])
            elif isinstance(module, MergedColumnParallelLinear):
                sizes = enumerate(module.output_sizes)
                yield FusedWeight(name, parameter, [part for part, size in sizes if size])
            elif isinstance(module, RoutedExperts) and attribute.startswith("w2_"):
                yield FusedWeight(name, parameter, ["w2"], experts=len(parameter))
            elif isinstance(module, RoutedExperts) and attribute.startswith("w13_"):
                parts: list[str | int] = (
                    ["w1", "w3"] if module.moe_config.is_act_and_mul else ["w1"]
                )
                yield FusedWeight(name, parameter, parts, experts=len(parameter))
