"""Telling an optimizer's state from a model's weights, by the tensors' names alone.

Names are all that a flat file has, so the same test serves a training checkpoint and its
conversion. These are the forms:

| Saved by | A name |
|---|---|
| `torch.optim`, under any key | `state.0.exp_avg`, `optimizer_states.0.state.3.step` |
| `torch.distributed.checkpoint` | `optim.state.layers.0.weight.exp_avg` |
| DeepSpeed, Megatron, optax | `optimizer_state_dict.fp32_flat_groups.0`, `opt_state.0.mu.w` |
| bitsandbytes | `state.0.__bnb_optimizer_quant_state__.absmax1` |

A model may have a child that is called `state` or `optimizer` too, so one such step is never
evidence enough.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress

#: Running averages of gradients or their squares. They need float32's range, but not its precision.
MOMENTS = frozenset(
    {
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_avg_sq_row",
        "exp_avg_sq_col",
        "exp_avg_var",
        "exp_avg_diff",
        "exp_inf",
        "momentum_buffer",
        "square_avg",
        "grad_avg",
        "acc_delta",
    }
)
# Only an optimizer keeps these for a parameter.
_OPTIMIZER_KEYS = MOMENTS | {"__bnb_optimizer_quant_state__", "row_var", "col_var", "state1"}
# Other things have these too, so they count only under a parameter's number.
_COMMON_KEYS = frozenset({"step", "sum", "momentum", "variance", "prev", "ax", "prev_flat_grad"})

_WORTH_A_LOOK = re.compile(r"state\.|[Oo]ptim|OPTIM|opt_?[Ss]tate|exp_avg")
_OPTIMIZER_WORD = re.compile(r"[Oo]ptim(?:i[sz]ers?)?(?![a-z])|OPTIMIZER|(?<![a-z])opt_?[Ss]tate")
# OPT is a model too, so this counts only above a numbered `state`.
_SHORT_KEY = re.compile(r"[._]opts?(?:[._A-Z0-9]|$)")
_MODULE_TENSOR = re.compile(r"(?:\w+_)?(?:weight|bias)(?:_\w{1,12})?|running_mean")
# An optimizer that was pickled whole refers to the model's own parameters.
_OPTIMIZED_PARAMETER = re.compile(r"(?:^|\.)param_groups\.\d+\.params\.\d+$")


def find_optimizer_state(names: Sequence[str]) -> list[str]:
    """Return those of a checkpoint's names that belong to an optimizer's state, in their order."""
    suspects = list(filter(_WORTH_A_LOOK.search, names))
    if not suspects:
        return []
    found = {
        *_under_optimizer_keys(suspects),
        *_under_state_keys(suspects),
        *_pairs_of_moments(suspects),
    }
    return [name for name in suspects if name in found and not _OPTIMIZED_PARAMETER.search(name)]


def is_moment(name: str) -> bool:
    """Return whether a tensor of an optimizer's state is one of the usual moments."""
    return name.rpartition(".")[2] in MOMENTS


def _under_optimizer_keys(names: Iterable[str]) -> Iterable[str]:
    """Yield the names under a key such as `optimizer`, unless what is there is a module."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        word = _OPTIMIZER_WORD.search(name)
        if word and (end := name.find(".", word.end())) >= 0:
            groups[name[:end]].append(name)
    for path, members in groups.items():
        key_start = path.rfind(".") + 1
        says_state = any("state" in name[key_start:].lower() for name in members)
        if says_state or not _has_module_tensor(members):
            yield from members


def _under_state_keys(names: Iterable[str]) -> Iterable[str]:
    """Yield the names in the `state` of an optimizer's state dict, which has an entry a parameter.

    An entry's key is the parameter's number, or its dotted name.
    """
    numbered: defaultdict[str, list[str]] = defaultdict(list)
    named: list[str] = []
    for name in names:
        owner, found, entry = f".{name}".rpartition(".state.")
        parameter, _, key = entry.partition(".")
        if found and key and parameter.isdigit():
            numbered[owner].append(name)
        elif found and key:
            named.append(name)

    for owner, members in numbered.items():
        steps = {step for name in members for step in name[len(owner) :].split(".")[2:]}
        is_likely = not owner or bool(steps & _COMMON_KEYS or _SHORT_KEY.search(owner))
        if steps & _OPTIMIZER_KEYS or (is_likely and not _has_module_tensor(members)):
            yield from members

    paths = [name.rpartition(".") for name in named]
    entries = {parent for parent, _, key in paths if key in _OPTIMIZER_KEYS}
    yield from compress(named, (parent in entries for parent, _, _ in paths))
    yield from (name for name in named if ".__bnb_optimizer_quant_state__." in name)


def _pairs_of_moments(names: Sequence[str]) -> Iterable[str]:
    """Yield Adam's two moments wherever both are kept side by side."""
    known = set(names)
    for second in names:
        before, found, after = f".{second}.".rpartition(".exp_avg_sq.")
        first = f"{before}.exp_avg.{after}"[1:-1]
        if found and first in known:
            yield first
            yield second


def _has_module_tensor(names: Iterable[str]) -> bool:
    """Return whether any of these ends as the parameters of torch's own modules do."""
    last_steps = {name.rpartition(".")[2] for name in names}
    return any(map(_MODULE_TENSOR.fullmatch, last_steps))
