"""Finding the weights that are stored as codes, with their scales in other tensors.

Only names and dtypes tell these from ordinary tensors. torch's own quantized tensors carry their
scales with them, and are no concern of this module.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._base.dtypes import DTYPES
from ._catalogue import Catalogue

#: For each dtype's code, whether it is a float8 that can hold a weight.
_IS_FLOAT8 = np.array([n.startswith("float8") and n != "float8_e8m0fnu" for n in DTYPES])
_IS_INTEGER = np.array([d.kind in ("integer", "bits") and d.width <= 4 for d in DTYPES.values()])

_MENTIONS_SCALE = re.compile(r"scale|scaling|SCB|absmax")
_OF_ACTIVATIONS = re.compile(r"input|output|(?<![a-z])act|^[qkv]+_")
# `weight_scale` belongs to `weight` or `weight_packed`, and `proj_scales` to `proj_blocks`.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales", "_scaler")
#: No model has a parameter of its own by these names.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
_CODES_SUFFIXES = ("", "_packed", "_blocks")
# These belong to the tensor that they are an attribute of, or to a sibling with a usual name.
_BARE_SCALES = ("scale", "scales", "_scale", "scale_inv", "scale_and_zero", "SCB", "absmax")
_WRAPPED_CODES = ("qdata", "codes", "int_data", "float8_data", "_data")
_USUAL_CODES = ("weight", "qweight", "W_q", *_WRAPPED_CODES)
# What else a layer keeps for its quantization, that of its inputs included.
_COMPANION = re.compile(
    r"(?:(?:weight|input|output|activation|act|global)_)+"
    r"(?:scale[sr]?|zero_point|offset|g_idx)(?:_(?:inv|ub|2))?"
    r"|scale_(?:weight|input)|weight_(?:shape|format)|comfy_quant"
)
# These could be parameters of the layer's own, unless its scale has a bare name too.
_BARE_COMPANION = re.compile(r"_?(?:q?zeros?|zero_point|offset|shift)|g_idx|biases|codebooks")


class ScaledCodes(NamedTuple):
    """The names of the tensors that make up one quantized weight.

    Attributes:
        weight: What the weight is called once it is dequantized.
        codes: Its float8 or integer codes.
        scale: Its scales, or `None` if it should have some that are not there.
        companions: The scales, zero points and the like, which mean nothing without the codes.
        is_float8: Whether the codes are float8, and so could pass for weights.
    """

    weight: str
    codes: str
    scale: str | None
    companions: tuple[str, ...]
    is_float8: bool

    @property
    def is_wrapped(self) -> bool:
        """Whether the codes are an attribute of a tensor subclass, which has their scales too."""
        return self.codes.rpartition(".")[2] in _WRAPPED_CODES


def quantization_config(catalogue: Catalogue) -> Mapping[str, Any]:
    """Return the `quantization_config` of the folder's config. It is empty if there is none."""
    config = catalogue.config()
    # A model of several parts may keep it with its language model's settings.
    for section in (config, config.get("text_config")):
        if isinstance(section, Mapping):
            found = section.get("quantization_config") or section.get("compression_config")
            if isinstance(found, Mapping):
                return found
    return {}


def scaled_codes(catalogue: Catalogue) -> dict[str, ScaledCodes]:
    """Return the catalogue's quantized weights, each by its `weight` name."""
    if scaled_codes not in catalogue.cache:
        catalogue.cache[scaled_codes] = {found.weight: found for found in _find(catalogue)}
    weights: dict[str, ScaledCodes] = catalogue.cache[scaled_codes]
    return weights


class _Kinds(NamedTuple):
    """For each row of a table, what its dtype and axes allow it to be."""

    is_float8: list[bool]
    may_be_codes: list[bool]
    is_matrix: list[bool]


def _find(catalogue: Catalogue) -> Iterator[ScaledCodes]:
    tensors, slots, _ = catalogue.table.columns()
    stored = tensors.dtype[slots]
    ndim = tensors.ndim[slots]
    is_float8 = _IS_FLOAT8[stored] & (ndim > 0)
    may_be_codes = is_float8 | (_IS_INTEGER[stored] & (ndim > 1))
    if not may_be_codes.any():
        return
    kinds = _Kinds(is_float8.tolist(), may_be_codes.tolist(), is_matrix=(ndim > 1).tolist())
    rows = catalogue.rows

    scale_of = _pair_with_scales(rows, kinds)
    unpaired = _unpaired_codes(rows, kinds, scale_of)
    if unpaired:
        evident = _evident_codes(unpaired, rows, kinds, scale_of)
        # Under a config that declares quantization, codes without a scale have lost it.
        if quantization_config(catalogue) or _has_number_as_scale(catalogue):
            scale_of.update(dict.fromkeys(unpaired))
        scale_of.update(evident)

    children = _children_by_parent(rows) if scale_of else {}
    for codes, scale in scale_of.items():
        weight = codes.removesuffix("_packed").removesuffix("_blocks")
        if weight in rows:
            weight = codes
        possible = dict.fromkeys([scale, *_companions(codes, weight, scale, children)])
        companions = tuple(name for name in possible if name is not None and name in rows)
        yield ScaledCodes(weight, codes, scale, companions, kinds.is_float8[rows[codes]])


def _pair_with_scales(rows: Mapping[str, int], kinds: _Kinds) -> dict[str, str | None]:
    """Return the name of the scale of each tensor of codes that has one."""
    scale_of: dict[str, str | None] = {}
    for scale in filter(_MENTIONS_SCALE.search, rows):
        for codes in _possible_codes(scale):
            if codes not in rows or not kinds.may_be_codes[rows[codes]]:
                continue
            # In a model that was only cast to float8, a parameter called `scale` is float8 too.
            are_both_float8 = kinds.is_float8[rows[codes]] and kinds.is_float8[rows[scale]]
            if are_both_float8 and not scale.endswith(WEIGHT_SCALES):
                continue
            # A name such as `weight_scale` is surer than a bare `scale`.
            if codes not in scale_of or not _is_bare(scale):
                scale_of[codes] = scale
            break
    return scale_of


def _unpaired_codes(
    rows: Mapping[str, int], kinds: _Kinds, scale_of: Mapping[str, str | None]
) -> list[str]:
    """Return the float8 matrices and packed integers that neither have a scale nor are one."""
    paired = {*scale_of, *scale_of.values()}
    return [
        name
        for name, row in rows.items()
        if kinds.may_be_codes[row] and kinds.is_matrix[row] and name not in paired
        if kinds.is_float8[row] or name.endswith(("weight_packed", "_blocks"))
    ]


def _evident_codes(
    unpaired: list[str], rows: Mapping[str, int], kinds: _Kinds, scale_of: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Return the float8 weights that the other names show to be codes, with any likely scale.

    Such a layer keeps a scale under a name of its own, or is like other layers that have one.
    """
    scaled_steps = {codes.rpartition(".")[2] for codes in scale_of if kinds.is_float8[rows[codes]]}
    scales = _children_by_parent(
        name for name in filter(_MENTIONS_SCALE.search, rows) if not kinds.is_float8[rows[name]]
    )
    found: dict[str, str | None] = {}
    for codes in unpaired:
        if not kinds.is_float8[rows[codes]]:
            continue
        parent, _, last = codes.rpartition(".")
        siblings = scales.get(parent, []) if last in _USUAL_CODES else []
        steps = {name: name.rpartition(".")[2] for name in siblings}
        beside = [name for name, step in steps.items() if _MENTIONS_SCALE.search(step)]
        if beside or last in scaled_steps:
            likely = (name for name in beside if not _OF_ACTIVATIONS.search(steps[name]))
            found[codes] = next(likely, None)
    return found


def _has_number_as_scale(catalogue: Catalogue) -> bool:
    """Return whether a pickle keeps a weight's scale as a plain number, which has no name."""
    from ._graph.nodes import Dict, meaning, pairs
    from ._graph.walk import walk

    if catalogue.table.lossless is None:
        return False
    nodes = map(meaning, walk([catalogue.table.graph().root]))
    return any(
        type(key) is str and key.endswith(WEIGHT_SCALES) and type(value) in (int, float)
        for node in nodes
        if type(node) is Dict
        for key, value in pairs(node.entries)
    )


def _is_bare(scale: str) -> bool:
    return scale.rpartition(".")[2] in _BARE_SCALES


def _possible_codes(scale: str) -> list[str]:
    """Return the names that the codes could have, if a tensor of this name is their scale."""
    parent, dot, last = scale.rpartition(".")
    if last == "scale_weight":
        return [f"{parent}{dot}weight"]
    if last in _BARE_SCALES:
        return [parent, *(f"{parent}{dot}{sibling}" for sibling in _USUAL_CODES)]
    for suffix in _SCALE_SUFFIXES:
        if last.endswith(suffix):
            return [scale.removesuffix(suffix) + ending for ending in _CODES_SUFFIXES]
    return []


def _children_by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names by their parent's path."""
    children: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        children[name.rpartition(".")[0]].append(name)
    return children


def _companions(
    codes: str, weight: str, scale: str | None, children: Mapping[str, list[str]]
) -> list[str]:
    """Return the attributes of some codes, and the names of siblings that would go with them."""
    parent, _, last = codes.rpartition(".")
    companions = list(children.get(codes, ()))
    if last not in (*_USUAL_CODES, "weight_packed"):
        # One parent may hold several such weights, as the experts of a layer do.
        endings = "_scale_inv", "_scale", "_scales", "_input_scale", "_activation_scale"
        return companions + [weight + ending for ending in endings]
    has_bare_names = scale is not None and _is_bare(scale)
    for sibling in children[parent]:
        step = sibling.rpartition(".")[2]
        if _COMPANION.fullmatch(step) or (has_bare_names and _BARE_COMPANION.fullmatch(step)):
            companions.append(sibling)
    return companions
