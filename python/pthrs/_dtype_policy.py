"""The dtype that each tensor gets under a call's `dtype` and `cast`.

`load`, `read` and `stream` owe every floating tensor in the dtype asked for. Writers and
`load_object` convert weights and nothing else, since what they give is used to resume or to serve:

- Scalars are counts and scores. In bfloat16 a count of steps stops at 256.
- NumPy arrays in a file that has torch tensors are statistics, labels or random states.
- The codes and scales of a quantized weight only work as they are.
- An optimizer's state underflows in float16. Its usual moments may become bfloat16, which has
  float32's range.

A pattern that spells out a tensor's last step overrides all that, and converts as torch does.
"""

from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain, compress, filterfalse, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._base.dtypes import CODES, DTYPES, FLOAT_TARGETS, NAMES, WIDTHS, Array, result_codes
from ._base.errors import UnsupportedError, quote
from ._base.patterns import find_matches, glob_matcher, refuse_unmatched, spelling_last_step
from ._catalogue import Catalogue
from ._read.options import ReadOptions
from ._table.columns import Tensors
from ._table.records import INLINE, Tensor
from ._table.vectors import vector

# What only a floating dtype needs is imported when first used, so that a program starts sooner.
if TYPE_CHECKING:
    from ._quantized_weights import ScaledCodes

_IS_QUANTIZED = np.array([dtype.kind == "quantized" for dtype in DTYPES.values()])
_IS_FLOAT = np.array([dtype.kind == "float" for dtype in DTYPES.values()])
#: The codes of the dtypes in which a quantized weight's codes would look like its values.
_WIDE_FLOATS = frozenset(
    CODES[name]
    for name, dtype in DTYPES.items()
    if dtype.kind in ("float", "complex") and dtype.width > 1
)
#: What a caller can ask for.
_CHOICES = (None, "stored", *FLOAT_TARGETS)
_PATTERN_SETS_KEPT = 8


class Dtypes(NamedTuple):
    """Columns with an entry for each tensor asked about.

    Attributes:
        codes: The code of the dtype that it is to have.
        explicit: Whether a pattern spells out its last step. Finite values may then overflow.
        stored_by_request: Whether `"stored"` was asked for it.
    """

    codes: Array
    explicit: Array
    stored_by_request: Array


# Patterns


class _Rules(NamedTuple):
    """What the patterns of a `dtype` mapping match in a catalogue.

    A tensor's rule is the position of the first pattern that matches it, or their number if none
    does.
    """

    by_name: dict[str, int]
    #: The names whose last step their pattern spells out.
    explicit: set[str]
    unmatched: list[str]


def _match(patterns: tuple[str, ...], names: Collection[str]) -> _Rules:
    rules = _Rules(by_name={}, explicit=set(), unmatched=[])
    for rule, matches in enumerate(find_matches(patterns, names)):
        if not matches:
            rules.unmatched.append(patterns[rule])
        taken = list(filterfalse(rules.by_name.__contains__, matches))
        rules.by_name.update(zip(taken, repeat(rule)))
        rules.explicit.update(spelling_last_step(patterns[rule], taken))
    return rules


def _rules(catalogue: Catalogue, patterns: tuple[str, ...]) -> _Rules:
    """Match the patterns once, since a model's loader may read each tensor by a call of its own."""
    known: dict[tuple[str, ...], _Rules] = catalogue.cache.setdefault(_rules, {})
    rules = known.get(patterns)
    if rules is None:
        if len(known) >= _PATTERN_SETS_KEPT:
            known.clear()
        rules = known[patterns] = _match(patterns, catalogue.rows)
    return rules


def unmatched_dtype_patterns(catalogue: Catalogue, options: ReadOptions) -> list[str]:
    """Return the patterns of `dtype` that match none of the catalogue's tensors."""
    if not options.patterns:
        return []
    unmatched = _rules(catalogue, options.patterns).unmatched
    if catalogue.quantized is None:
        return list(unmatched)
    # A dequantized catalogue lacks the scales, which a pattern may still have named.
    unmatched_there = _rules(catalogue.quantized, options.patterns).unmatched
    return [pattern for pattern in unmatched if pattern in unmatched_there]


def require_dtype_matches(catalogue: Catalogue, options: ReadOptions) -> None:
    """Raise a `KeyError` if any pattern of `dtype` matches nothing."""
    if options.patterns:
        unmatched = unmatched_dtype_patterns(catalogue, options)
        refuse_unmatched(f"{catalogue.label}: no tensor matches dtype's", unmatched, catalogue.rows)


def _rules_of_names(
    catalogue: Catalogue, patterns: tuple[str, ...], names: list[str]
) -> tuple[Array, Array]:
    """Return the rule of each name, and whether its pattern spells out its last step."""
    if not patterns:
        return np.zeros(len(names), np.int64), np.zeros(len(names), bool)
    rules = _rules(catalogue, patterns)
    numbers = vector(map(rules.by_name.get, names, repeat(len(patterns))))
    return numbers, np.fromiter(map(rules.explicit.__contains__, names), bool, len(names))


def _rule_without_name(patterns: tuple[str, ...]) -> int:
    """Return the rule of a tensor that has no name, which only a pattern such as `*` matches."""
    matching = (rule for rule, pattern in enumerate(patterns) if glob_matcher(pattern)(""))
    return next(matching, len(patterns))


@cache
def _conversions(cast: str, raw: bool) -> Array:
    """Return the code of the result's dtype, by position in `_CHOICES` and by the stored code."""
    return np.array([result_codes(wanted, cast, raw) for wanted in _CHOICES])


def _as_asked(options: ReadOptions, stored: Array, rules: Array, explicit: Array) -> Dtypes:
    """Return the dtypes of tensors if none is spared."""
    asked = vector(map(_CHOICES.index, options.by_rule()))[rules]
    codes = _conversions(options.cast, options.raw)[asked, stored]
    return Dtypes(codes, explicit, stored_by_request=asked == _CHOICES.index("stored"))


def _sparing(asked: Dtypes, options: ReadOptions, stored: Array, spared: Array) -> Dtypes:
    """Return the dtypes with the `spared` tensors treated as if no `dtype` had been given."""
    spared = spared & ~asked.explicit & ~asked.stored_by_request & ~_IS_QUANTIZED[stored]
    unconverted = result_codes(None, options.cast, options.raw)[stored]
    return asked._replace(codes=np.where(spared, unconverted, asked.codes))


# The questions


def reading_dtypes(catalogue: Catalogue, options: ReadOptions, names: list[str]) -> Dtypes:
    """Return the dtypes in which `load`, `read` and `stream` give these tensors."""
    tensors, slots, _ = catalogue.columns(names)
    stored = tensors.dtype[slots]
    rules, explicit = _rules_of_names(catalogue, options.patterns, names)
    asked = _as_asked(options, stored, rules, explicit)
    if not options.float_targets() or not _scaled_codes(catalogue):
        return asked
    # Codes that stay codes are of no use with scales that have been rounded.
    is_exact = _IS_FLOAT[stored] & (WIDTHS[asked.codes] > WIDTHS[stored])
    return _sparing(asked, options, stored, _quantized_parts(catalogue)[slots] & ~is_exact)


def weight_dtypes(catalogue: Catalogue, options: ReadOptions, names: list[str]) -> Dtypes:
    """Return the dtypes in which a flat file gets these tensors."""
    tensors, slots, _ = catalogue.columns(names)
    stored = tensors.dtype[slots]
    rules, explicit = _rules_of_names(catalogue, options.patterns, names)
    asked = _as_asked(options, stored, rules, explicit)
    if not options.float_targets():
        return asked
    others, moments = _not_weights(catalogue)
    others |= _arrays_beside_torch(catalogue, tensors, numpy_slots=())
    is_scalar = tensors.ndim[slots] == 0
    spared = is_scalar | others[slots] | (moments[slots] & (asked.codes != CODES["bfloat16"]))
    return _sparing(asked, options, stored, spared)


def weight_dtypes_by_slot(
    catalogue: Catalogue,
    options: ReadOptions,
    tensors: Tensors | None = None,
    *,
    numpy_slots: Collection[int] = (),
) -> Dtypes:
    """Return the dtype of each tensor in a saved structure, named or not.

    A tensor with several names follows the first pattern that matches any of them.

    Args:
        tensors: By default the table's. A graph's have the table's first, and may have more.
        numpy_slots: The slots that hold NumPy arrays, if the tensors are in memory and not a file.
    """
    if tensors is None:
        tensors = catalogue.table.columns().tensors
    rules, explicit = _rules_of_slots(catalogue, options.patterns)
    unnamed = _rule_without_name(options.patterns)
    stored, is_scalar = _declared(tensors)
    asked = _as_asked(
        options,
        stored,
        _for_graph(rules, catalogue, tensors, fill=unnamed),
        _for_graph(explicit, catalogue, tensors, fill=False),
    )
    if not options.float_targets():
        return asked
    others, moments = _not_weights(catalogue)
    spared = is_scalar | _arrays_beside_torch(catalogue, tensors, numpy_slots)
    spared |= _for_graph(others, catalogue, tensors, fill=False)
    moments = _for_graph(moments, catalogue, tensors, fill=False)
    spared |= moments & (asked.codes != CODES["bfloat16"])
    return _sparing(asked, options, stored, spared)


def dtypes_asked_by_name(catalogue: Catalogue, options: ReadOptions) -> dict[str, str | None]:
    """Return the `dtype` asked of each tensor that does not simply follow the call's.

    This is for a model's meta tensors, where `None` means the dtype that the model declares.
    """
    dtypes: dict[str, str | None] = {}
    if options.patterns:
        asked = options.by_rule()
        rules = _rules(catalogue, options.patterns)
        dtypes = {name: asked[rule] for name, rule in rules.by_name.items()}
    if options.float_targets():
        # The model takes these as codes and scales, so they must stay so.
        for weight in _scaled_codes(catalogue).values():
            dtypes.update(dict.fromkeys([weight.codes, *weight.companions]))
    return dtypes


def _rules_of_slots(catalogue: Catalogue, patterns: tuple[str, ...]) -> tuple[Array, Array]:
    """Return the rule of each of the table's slots, and whether it spells out the last step."""
    count = len(catalogue.table.columns().tensors)
    rules = np.full(count, _rule_without_name(patterns))
    explicit = np.zeros(count, bool)
    if not patterns:
        return rules, explicit
    names = catalogue.names()
    slots = catalogue.columns(names).slots
    name_rules, name_explicit = _rules_of_names(catalogue, patterns, names)
    rules[slots] = len(patterns)
    np.minimum.at(rules, slots, name_rules)
    explicit[slots[name_explicit & (name_rules == rules[slots])]] = True
    for nested, components in catalogue.table.components.items():
        if components:  # A nested tensor goes by their names.
            rules[nested] = rules[list(components)].min()
    return rules, explicit


def _for_graph(column: Array, catalogue: Catalogue, tensors: Tensors, fill: int) -> Array:
    """Return a column over the table's slots as one over a graph's, whose others get `fill`."""
    table = catalogue.table
    if tensors is table.columns().tensors:
        return column
    # The components of nested tensors come last in the table, and a graph has none of them.
    firsts = (components[0] for components in table.components.values() if components)
    shared = min(len(tensors), len(column), *firsts)
    return np.append(column[:shared], np.full(len(tensors) - shared, fill, column.dtype))


def _declared(tensors: Tensors) -> tuple[Array, Array]:
    """Return each slot's dtype and whether it is a scalar. The columns lack a meta tensor's."""
    stored = tensors.dtype.copy()
    is_scalar = tensors.ndim == 0
    for slot in np.flatnonzero(is_scalar & (tensors.special > 0)).tolist():
        special = tensors.specials[tensors.special[slot] - 1]
        if isinstance(special, Tensor) and special.problem and special.dtype in CODES:
            stored[slot] = CODES[special.dtype]
            is_scalar[slot] = not special.shape
    return stored, is_scalar


# What is not a weight


def is_optimizer_state(catalogue: Catalogue) -> Array:
    """Return for each of the catalogue's names whether it is part of an optimizer's state."""
    from ._base.optimizer_state import find_optimizer_state

    names = catalogue.table.names()
    state = set(find_optimizer_state(names))
    by_row = np.fromiter(map(state.__contains__, names), bool, len(names))
    return by_row[vector(catalogue.rows.values())]


def _not_weights(catalogue: Catalogue) -> tuple[Array, Array]:
    """Return, by slot, what its name says must stay as stored, and an optimizer's usual moments."""
    from ._base.optimizer_state import find_optimizer_state, is_moment

    others = _quantized_parts(catalogue).copy()
    # The table's names, since those under a root may have lost the steps that tell.
    names = catalogue.table.names()
    state = find_optimizer_state(names)
    moments = np.zeros(len(others), bool)
    if state:
        slot_of = dict(zip(names, catalogue.table.columns().slots.tolist(), strict=True))
        for name in state:
            (moments if is_moment(name) else others)[slot_of[name]] = True
    return others, moments


def _scaled_codes(catalogue: Catalogue) -> "dict[str, ScaledCodes]":
    from ._quantized_weights import scaled_codes

    return scaled_codes(catalogue)


def _quantized_parts(catalogue: Catalogue) -> Array:
    """Return, by slot, which tensors are the codes or the scales of a quantized weight."""
    if _quantized_parts not in catalogue.cache:
        weights = _scaled_codes(catalogue).values()
        names = list(chain.from_iterable((each.codes, *each.companions) for each in weights))
        tensors, slots, _ = catalogue.columns(names)
        is_part = np.zeros(len(tensors), bool)
        is_part[slots] = True
        catalogue.cache[_quantized_parts] = is_part
    return np.asarray(catalogue.cache[_quantized_parts])


def _arrays_beside_torch(
    catalogue: Catalogue, tensors: Tensors, numpy_slots: Collection[int]
) -> Array:
    """Return, by slot, which are NumPy arrays, unless the checkpoint has nothing else."""
    is_array = np.zeros(len(tensors), bool)
    is_array[vector(numpy_slots)] = True
    # An array's values are in the pickle. So are a tensor's, if plain `pickle.dump` saved it.
    in_pickle = (tensors.header == INLINE) & (tensors.piece_count == 0)
    if in_pickle.any():
        mentioned = set(catalogue.table.globals())
        if _any_of_numpy(mentioned):
            is_array |= in_pickle
            if "torch.storage._load_from_bytes" in mentioned:
                is_array &= ~_in_torch_storages(catalogue, tensors)
    return is_array & ~is_array.all()


def _any_of_numpy(global_names: Iterable[str]) -> bool:
    return any(name.startswith("numpy.") for name in global_names)


def _in_torch_storages(catalogue: Catalogue, tensors: Tensors) -> Array:
    """Return, by slot, which tensors view one of torch's storages."""
    from ._table.lossless import lossless

    # The slots that only a graph or only the table has are storages and nested tensors' components.
    graph = lossless(catalogue.table)
    in_storage = np.isin(graph.tensors.record, graph.tensors.record[graph.storages])
    return np.append(in_storage[: graph.named], np.ones(len(tensors) - graph.named, bool))


# Codes never pass for weights


def for_dtype(
    catalogue: Catalogue, options: ReadOptions, *, keep_structure: bool = False
) -> Catalogue:
    """Return the catalogue to read under a call's `dtype`. Select names in that one.

    Where a floating dtype is asked of a quantized weight, it has the true weight in place of the
    codes and their scales. Otherwise it is the catalogue itself.

    Args:
        keep_structure: Whether the call gives the saved object, and not only named tensors.
    """
    if not options.float_targets() or not _scaled_codes(catalogue):
        return catalogue
    key = (for_dtype, options.dtype, options.patterns, options.pattern_dtypes, keep_structure)
    if (key, options.raw) not in catalogue.cache:
        from ._dequantizing import dequantized

        weights = _weights_asked_as_floats(catalogue, options)
        if keep_structure and options.raw:
            weights = _without_self_contained(catalogue, weights)
        true = dequantized(catalogue, weights, keep_structure=keep_structure)
        # A catalogue that held itself would keep its files until the garbage collector ran.
        catalogue.cache[key, options.raw] = None if true is catalogue else true
    found: Catalogue | None = catalogue.cache[key, options.raw]
    return catalogue if found is None else found


def weights_by_codes(catalogue: Catalogue) -> "dict[str, ScaledCodes]":
    """Return the catalogue's quantized weights, each by the name of its codes."""
    found: dict[str, ScaledCodes] | None = catalogue.cache.get(weights_by_codes)
    if found is None:
        found = {weight.codes: weight for weight in _scaled_codes(catalogue).values()}
        catalogue.cache[weights_by_codes] = found
    return found


def refuse_codes_in_floats(catalogue: Catalogue, names: list[str], buffer_dtypes: Array) -> None:
    """Raise if a call would fill a floating buffer with codes, and not give their scale too.

    Scaling them unasked would be as wrong for a program that reads the scale by another call.

    Args:
        buffer_dtypes: For each name, the code of its buffer's dtype. It is negative for no buffer.
    """
    weights = weights_by_codes(catalogue)
    if not weights:
        return
    asked = set(names)
    for name, code in zip(names, buffer_dtypes.tolist(), strict=True):
        weight = weights.get(name)
        if weight is None or code not in _WIDE_FLOATS or weight.scale in asked:
            continue
        scale = f"their scale {quote(weight.scale)}" if weight.scale else "their missing scale"
        advice = "to get the codes, read them without out, or load the scale in the same call"
        if weight.is_float8:
            advice = f"pass a floating dtype too, to get the true weight; {advice}"
        raise UnsupportedError(
            f"tensor {quote(name)}: it holds codes, which would pass for weights in a buffer of "
            f"{NAMES[code]} without {scale}; {advice}"
        )


def _weights_asked_as_floats(catalogue: Catalogue, options: ReadOptions) -> list[str]:
    """Return the quantized weights for which a floating dtype is asked, by their true names."""
    weights = list(_scaled_codes(catalogue))
    rules = _match(options.patterns, weights).by_name
    asked = options.by_rule()
    return [name for name in weights if asked[rules.get(name, -1)] in FLOAT_TARGETS]


def _without_self_contained(catalogue: Catalogue, weights: list[str]) -> list[str]:
    """Leave out the codes that a structure keeps with their scales: in one object or optimizer."""
    state = set(compress(catalogue.rows, is_optimizer_state(catalogue)))
    found = _scaled_codes(catalogue)
    return [name for name in weights if name not in state and not found[name].is_wrapped]
