"""The dtype that each tensor of a graph is written in."""

from functools import cache
from itertools import compress

import numpy as np

from .._base.dtypes import CODES, DTYPES, FLOAT_TARGETS, NAMES
from .._catalogue import Catalogue
from .._loading import slot_rules
from .._read.options import ReadOptions
from .._read.planner import targets
from .._selection import globbed, rule_of
from .._table.lossless import Lossless
from .sites import Survey

_COUNTERS = ("state.*.step", "*.state.*.step")


def sparing_counters(options: ReadOptions, catalogue: Catalogue | None) -> ReadOptions:
    """Keep an optimizer's counts of steps as stored, unless a pattern is meant for them.

    torch does not widen them again, and in bfloat16 a count stops at 256.
    """
    asked = options.float_targets()
    if not (asked and catalogue) or any(each.endswith("step") for each in options.patterns):
        return options
    found = tuple(compress(_COUNTERS, globbed(catalogue.rows, _COUNTERS)))
    dtypes = ("stored",) * len(found) + options.pattern_dtypes
    return options._replace(patterns=found + options.patterns, pattern_dtypes=dtypes)


def names_by_slot(catalogue: Catalogue | None, graph: Lossless) -> dict[int, list[str]]:
    """A nested tensor goes by the names of its components."""
    if catalogue is None:
        return {}
    names, found = catalogue.names(), dict[int, list[str]]()
    nests = {part: slot for slot, parts in catalogue.table.components.items() for part in parts}
    for name, slot in zip(names, catalogue.columns(names).slots.tolist(), strict=True):
        found.setdefault(nests.get(slot, slot), []).append(name)
    return found


def retyped(
    catalogue: Catalogue | None, options: ReadOptions, graph: Lossless, survey: Survey
) -> tuple[dict[int, str], list[int]]:
    """By slot, the dtypes that change; and the slots that were asked to change but cannot."""
    rules = slot_rules(catalogue, options, None) if catalogue else None
    nests = catalogue.table.components if catalogue else {}
    unnamed = rule_of("", (), options.patterns)
    arrays = {site.slot for site in survey.sites if site.kind == "array"}
    bare = {site.slot for site in survey.sites if site.kind == "bare"}

    def rule(slot: int) -> int:
        whole = graph.slot(survey.wholes[slot]) if slot in survey.wholes else None
        slot = slot if whole is None else whole
        if rules is None or slot >= graph.named:
            return unnamed
        return int(min((rules[part] for part in nests.get(slot, [slot])), default=unnamed))

    @cache
    def target(stored: str, rule: int) -> str:
        new = NAMES[targets(options, np.array([CODES[stored]]), np.array([rule]))[0]]
        return new if new in FLOAT_TARGETS else stored

    changed, refused = {}, []
    for slot, tensor in survey.tensors.items():
        if tensor.dtype in DTYPES and (new := target(tensor.dtype, rule(slot))) != tensor.dtype:
            # A quantized tensor stays so, unless it has no call to say how.
            quantized = DTYPES[tensor.dtype].kind == "quantized" and slot not in bare
            if slot in survey.fixed or quantized or (slot in arrays and new == "bfloat16"):
                refused += [slot] * survey.fixed.get(slot, slot not in survey.wholes)
            else:
                changed[slot] = new
    return changed, refused
