"""A model's own code for loading, which must be shown the checkpoint as `load_state_dict` would."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .._base.limits import Budget
from .._catalogue import Catalogue
from ._meta import memory_of, places

# The hooks in these only rename keys, add them, or get a module ready.
_HARMLESS = ("torch.nn.", "torch.distributed.")
# The loading code in these does nothing for a tensor that already has its values.
_PLAIN = ("torch.nn.modules.module", "torch.nn.modules.batchnorm")


def hooked(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The modules that may change the values on their way, for all the modules below them too."""

    def is_hooked(module: torch.nn.Module) -> bool:
        hooks = module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()
        return not all((getattr(h, "__module__", None) or "").startswith(_HARMLESS) for h in hooks)

    return list(filter(is_hooked, modules))


def only_copies(
    model: torch.nn.Module, modules: Iterable[torch.nn.Module], tensors: Iterable[torch.Tensor]
) -> bool:
    """Whether `load_state_dict` would run no code but torch's copying, to fill these tensors."""
    return (
        _is_plain(model.load_state_dict)
        and {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
        and all(
            _is_plain(module._load_from_state_dict)
            and type(module).set_extra_state is torch.nn.Module.set_extra_state
            and not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
            for module in modules
        )
    )


def _is_plain(method: Any) -> bool:
    """By where its code is, since a patch may have taken its place and its name."""
    return getattr(method, "__globals__", {}).get("__name__") in _PLAIN


def memory_below(modules: list[torch.nn.Module]) -> set[Hashable]:
    return {memory_of(tensor) for module in modules for *_, tensor in places(module.modules())}


def saved_versions(catalogue: Catalogue, stored: Mapping[str, str]) -> dict[str, Any]:
    """The saved `_metadata`, from which a hook learns what version of its module it is given.

    Its keys are modules' paths, which follow the tensors from their `stored` names to their keys.
    """
    from .._graph.nodes import Call
    from .._table.lossless import lossless
    from .._values.builder import Builder
    from .._write.places import keyed
    from .._write.rooting import at_root

    graph, context = lossless(catalogue.table), catalogue.context
    top = at_root(catalogue, graph.root, catalogue.root)
    attributes = {step.name: step.value for step in keyed(top.state)} if type(top) is Call else {}
    steps = Budget("max_objects", context.limits.max_objects, "hashing the structure's keys")
    builder = Builder(graph.leaves, [None] * len(graph.leaves), steps, context.output_budget())
    built = builder.build(replace(graph, root=attributes.get("_metadata"), constants=None))
    saved = {
        # This is left by a load with `assign=True`, and would make the next one assign too.
        path: {key: value for key, value in own.items() if key != "assign_to_params_buffers"}
        for path, own in (built.items() if isinstance(built, dict) else ())
        if isinstance(own, dict)
    }
    versions = dict(saved)
    for key, name in stored.items():
        while key and name and key.rpartition(".")[2] == name.rpartition(".")[2]:
            key, name = key.rpartition(".")[0], name.rpartition(".")[0]
            versions[key] = saved.get(name, {})
    return versions
