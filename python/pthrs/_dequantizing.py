"""Making a catalogue that has true weights in place of codes and their scales.

Each weight becomes a tensor with a recipe, which the read plan computes like any other, so loads,
slices and writers need know nothing of it. These are the schemes:

| Scheme | Tensors | Values as in |
|---|---|---|
| FP8 by tensor, channel or block | `weight`, `weight_scale_inv` | transformers |
| The same | `weight`, `weight_scale` or `scale_weight` | compressed-tensors |
| Packed INT4 | `weight_packed`, `weight_scale`, `weight_shape` | compressed-tensors |
| MXFP4 | `weight_packed`, `weight_scale` | compressed-tensors |
| MXFP4, transposed | `NAME_blocks`, `NAME_scales` | transformers |

Other integer codes stay as they are. Other float8 codes would pass for weights, so they get a
problem, as does a weight whose scale is missing or does not fit.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ._base.dtypes import DTYPES, Array
from ._base.errors import FAULTS, CorruptCheckpointError, UnsupportedError, prefixed, quote
from ._catalogue import Catalogue
from ._graph.nodes import Dict
from ._quantized_weights import ScaledCodes, quantization_config, scaled_codes
from ._read.options import read_options
from ._read.request import Request
from ._read.scaled import Numbers, ScaledWeight
from ._table.columns import joined, tabulated
from ._table.records import Problem, Shape, Tensor, View, broken, check_shape, row_major
from ._table.table import Columns, Table, flat
from ._table.vectors import vector

#: A block's length along the last two axes. `None` is the whole axis.
Layout: TypeAlias = tuple[int | None, int | None]

_MX_BLOCK = 32
_INT4_PER_WORD = 8
# No weight has more axes, so a longer `weight_shape` is not read.
_MOST_AXES = 8
_CACHE_SCALE = re.compile(r"(?:^|\.)(?:q|k|v|kv)_(?:scale|zero_point)\Z")
# ComfyUI takes a file with this tensor for quantized.
_MARKER = re.compile(r"(?:^|\.)scaled_fp8\Z")
_KEEP_THE_CODES = "leave dtype out to get the codes and their scales as they are stored"


def dequantized(
    catalogue: Catalogue, weights: Iterable[str], *, keep_structure: bool = False
) -> Catalogue:
    """Return a catalogue with these of its `scaled_codes` as weights, and without their scales.

    It is the same catalogue if they are all integers of unknown schemes.

    Args:
        keep_structure: Whether the result must give the saved object, as only a flat one can.
    """
    found = scaled_codes(catalogue)
    wanted = [found[name] for name in weights]
    if not wanted:
        return catalogue
    schemes = _Schemes(catalogue, wanted)
    computed: dict[ScaledCodes, Tensor] = {}
    for weight in wanted:
        try:
            tensor = schemes.tensor(weight)
        except FAULTS as error:
            tensor = broken(None, Problem.of(error))
        if tensor is not None:
            computed[weight] = tensor
    if not computed:
        return catalogue
    if keep_structure and not _is_flat(catalogue.table):
        raise UnsupportedError(
            f"{catalogue.label}: tensor {quote(next(iter(computed)).codes)} holds codes that have "
            "a scale, and cannot be dequantized within a saved structure; pthrs.load and "
            f"pthrs.convert give the weights, or {_KEEP_THE_CODES}"
        )

    removed = {name for weight in computed for name in weight.companions}
    if len(computed) == len(found):
        removed.update(filter(_MARKER.search, catalogue))
        if schemes.config.quantizes_cache:
            removed.update(filter(_CACHE_SCALE.search, catalogue))
    return _with_weights(catalogue, computed, removed)


def _is_flat(table: Table) -> bool:
    """Return whether a checkpoint is a mapping of tensors with no pickle of its own."""
    if table.lossless:
        return False
    graph = table.graph()
    leaves = set(map(id, graph.leaves))
    return type(graph.root) is Dict and leaves.issuperset(map(id, graph.root.entries[1::2]))


def _with_weights(
    catalogue: Catalogue, computed: Mapping[ScaledCodes, Tensor], removed: set[str]
) -> Catalogue:
    """Return a catalogue with each weight in the row of its codes, and without some names."""
    table = catalogue.table
    tensors, slots, partial = table.columns()
    table_names = list(table.names())
    slots = slots.copy()
    new_names = {}
    for position, weight in enumerate(computed):
        row = catalogue.rows[weight.codes]
        slots[row] = len(tensors) + position
        table_names[row] = table_names[row].removesuffix(weight.codes[len(weight.weight) :])
        new_names[weight.codes] = weight.weight

    is_kept = np.ones(table.length, bool)
    is_kept[vector(catalogue.rows[name] for name in removed - new_names.keys())] = False
    new_rows = (is_kept.cumsum() - 1).tolist()
    rows = {
        new_names.get(name, name): new_rows[row]
        for name, row in catalogue.rows.items()
        if is_kept[row]
    }
    tensors = joined([tensors, tabulated(list(computed.values()))])
    columns = Columns(tensors, slots[is_kept], partial[is_kept])
    names = [table_names[row] for row in np.flatnonzero(is_kept).tolist()]
    # What the table says of the file still holds, but its structure does not.
    table = flat(table.format, names, lambda: columns)._replace(
        globals=table.globals,
        notes=table.notes,
        records=table.records,
        root=table.root,
        skip_data=table.skip_data,
        continues=table.continues,
        components=table.components,
        metadata=table.metadata,
    )
    return catalogue.with_weights(table, rows, frozenset(new_names.values()))


# The config


class _Config(NamedTuple):
    """What a `quantization_config` says of the weights. Without one, the tensors must tell."""

    method: str | None
    layouts: list[Layout]
    #: The widths of its integer weights, and whether they all have zero points.
    integer_bits: list[object]
    is_asymmetric: bool
    quantizes_cache: bool
    #: Whether its weights are rotated, to suit activations that are rotated as the model runs.
    transforms_at_run_time: bool


def _parsed(config: Mapping[str, Any]) -> _Config:
    weights = (group.get("weights") for group in _groups(config))
    settings = [each for each in weights if isinstance(each, Mapping)]
    layouts = [_block_layout(config.get("weight_block_size")), *map(_group_layout, settings)]
    integers = [each for each in settings if each.get("type", "int") == "int"]
    method = config.get("quant_method")
    return _Config(
        method=method if isinstance(method, str) else None,
        layouts=[layout for layout in layouts if layout is not None],
        integer_bits=[each.get("num_bits") for each in integers],
        is_asymmetric=bool(integers) and all(each.get("symmetric") is False for each in integers),
        quantizes_cache=bool(config.get("kv_cache_scheme")),
        transforms_at_run_time=any(map(_runs_with_model, _groups(config.get("transform_config")))),
    )


def _groups(section: object) -> list[Mapping[str, Any]]:
    """Return the `config_groups` of a section of compressed-tensors' config."""
    groups = section.get("config_groups") if isinstance(section, Mapping) else None
    if not isinstance(groups, Mapping):
        return []
    return [group for group in groups.values() if isinstance(group, Mapping)]


def _runs_with_model(transform: Mapping[str, Any]) -> bool:
    """Return whether a transform acts on a layer's activations, and not only on its weights."""
    uses = transform.get("apply")
    return isinstance(uses, list) and any(
        isinstance(use, Mapping) and use.get("location") in ("input", "output") for use in uses
    )


def _group_layout(settings: Mapping[str, Any]) -> Layout | None:
    """Return the layout of one of compressed-tensors' groups of layers."""
    strategy = settings.get("strategy")
    if strategy == "tensor":
        return None, None
    if strategy == "channel":
        return 1, None
    if strategy == "block":
        return _block_layout(settings.get("block_structure"))
    return _block_layout([1, settings.get("group_size")])


def _block_layout(lengths: object) -> Layout | None:
    if isinstance(lengths, list) and len(lengths) == 2:
        rows, columns = lengths
        if all(type(length) is int and 0 < length < 1 << 62 for length in lengths):
            return rows, columns
    return None


# The blocks


def _possible_blocks(shape: Shape, grid: Shape, layouts: list[Layout]) -> set[Shape]:
    """Return the shapes of block that would cut a weight into this grid of scales.

    The shapes alone may not tell: 192 rows with two scales have blocks of 96, or of 128 and 64.
    """
    if len(grid) != len(shape):
        return set()
    # With one scale for the axis, or one for each position, there is no doubt.
    evident = [
        max(length, 1) if count == 1 else 1 if count == length else None
        for length, count in zip(shape, grid, strict=True)
    ]
    if None not in evident and (not layouts or len(shape) != 2):
        return {tuple(filter(None, evident))}
    if len(shape) < 2 or None in evident[:-2]:
        return set()

    rows, columns = shape[-2:]
    if not layouts:
        heights = _likely_lengths(rows, grid[-2])
        widths = _likely_lengths(columns, grid[-1])
        layouts = [(height, width) for height in heights for width in widths]
    blocks = set()
    for height, width in layouts:
        height = max(min(height or rows, rows), 1)
        width = max(min(width or columns, columns), 1)
        if (_count(rows, height), _count(columns, width)) == grid[-2:]:
            blocks.add((*filter(None, evident[:-2]), height, width))
    return blocks


def _likely_lengths(length: int, count: int) -> list[int]:
    """Return the lengths of block that give this many: an even share, or a power of two."""
    if not count:
        return []
    share = _count(length, count)
    power_of_two = 1 << (share - 1).bit_length()
    return [power_of_two] if length % count else [share, power_of_two]


def _is_a_guess(block: Shape, shape: Shape) -> bool:
    """Return whether a block is cut short on an axis, and no other axis bears out its length.

    Many lengths give such an axis the same number of scales.
    """
    ragged = {step for step, length in zip(block, shape, strict=True) if length % step}
    even = {step for step, length in zip(block, shape, strict=True) if not length % step}
    return not ragged <= even


def _count(length: int, block: int) -> int:
    """Return how many blocks cover a length. The last may be cut short."""
    return -(-length // block)


def _with_axes(view: View, count: int) -> View:
    """Return a view of scales with as many axes as their weight: `[rows]` becomes `[rows, 1]`."""
    if math.prod(view.shape) == 1:
        return view._replace(shape=(1,) * count, strides=(0,) * count)
    lacking = count - len(view.shape)
    return view._replace(shape=view.shape + (1,) * lacking, strides=view.strides + (0,) * lacking)


def _transposed(view: View) -> View:
    return view._replace(shape=_swapped(view.shape), strides=_swapped(view.strides))


def _swapped(axes: Shape) -> Shape:
    return (*axes[:-2], axes[-1], axes[-2])


# The schemes


class _Schemes:
    """Tells the scheme of each quantized weight, and checks that its parts fit together."""

    def __init__(self, catalogue: Catalogue, weights: list[ScaledCodes]) -> None:
        self.config = _parsed(quantization_config(catalogue))
        self._catalogue = catalogue
        self._shapes = _read_shapes(catalogue, [f"{each.weight}_shape" for each in weights])

    def tensor(self, weight: ScaledCodes) -> Tensor | None:
        """Return the true weight, or `None` if its codes are integers of an unknown scheme."""
        if self.config.transforms_at_run_time:
            raise UnsupportedError(
                "its values are right only with the transforms that the config's transform_config "
                f"applies as the model runs; {_KEEP_THE_CODES}"
            )
        if weight.is_float8:
            return self._float8(weight)
        stored = self._catalogue.tensor(weight.codes).dtype
        suffix = weight.codes[len(weight.weight) :]
        if self._has_other_parts(weight):
            return None
        if stored == "uint8" and suffix == "_blocks" and self.config.method in (None, "mxfp4"):
            return self._transposed_mxfp4(weight)
        if suffix != "_packed" or self.config.method not in (None, "compressed-tensors"):
            return None
        if stored == "int32":
            return self._int4(weight)
        return self._mxfp4(weight) if stored == "uint8" else None

    def _has_other_parts(self, weight: ScaledCodes) -> bool:
        """Return whether it has a second set of scales, offsets, or an order of columns."""
        endings = "_scale", "_scale_inv", "_global_scale", "_scale_2", "_offset", "_g_idx"
        parts = (weight.weight + ending for ending in endings)
        return any(part in self._catalogue and part != weight.scale for part in parts)

    def _float8(self, weight: ScaledCodes) -> Tensor:
        scale = weight.scale or f"{weight.weight}_scale{'_inv' if self._has_blocks() else ''}"
        last_step = scale.rpartition(".")[2]
        is_known = scale.removeprefix(weight.weight) in ("_scale", "_scale_inv")
        is_known = is_known or last_step == "scale_weight"
        # A bare `scale` could mean anything, but not under a config that declares blocks.
        is_known = is_known or (last_step == "scale" and self._has_blocks())
        if weight.is_wrapped or not is_known or self._has_other_parts(weight):
            raise UnsupportedError(
                f"it holds float8 codes, whose scale {quote(scale)} is of a scheme that pthrs "
                f"cannot undo; {_KEEP_THE_CODES}"
            )
        codes = self._view(weight.codes)
        return self._scaled(weight, Numbers(codes), codes.shape, scale, self.config.layouts)

    def _has_blocks(self) -> bool:
        return self.config.method == "fp8" and bool(self.config.layouts)

    def _int4(self, weight: ScaledCodes) -> Tensor | None:
        shape_name = f"{weight.weight}_shape"
        declared_bits = self.config.integer_bits
        if 4 not in declared_bits and (declared_bits or shape_name not in self._catalogue):
            return None
        codes = self._view(weight.codes)
        self._view(shape_name)
        shape = self._shapes.get(shape_name, ())
        if not shape or (*shape[:-1], _count(shape[-1], _INT4_PER_WORD)) != codes.shape:
            if shape and any(bits != 4 for bits in declared_bits or [None]):
                return None  # Its integers have another width.
            raise CorruptCheckpointError(
                f"{quote(shape_name)} does not give the shape of the {list(codes.shape)} words "
                f"in {quote(weight.codes)}"
            )
        if self.config.is_asymmetric:
            self._view(f"{weight.weight}_zero_point")
        scale = f"{weight.weight}_scale"
        return self._scaled(weight, Numbers(codes, "int4"), shape, scale, self.config.layouts)

    def _mxfp4(self, weight: ScaledCodes) -> Tensor | None:
        if weight.scale and self._catalogue.tensor(weight.scale).dtype != "uint8":
            return None
        codes = self._view(weight.codes)
        shape = (*codes.shape[:-1], 2 * codes.shape[-1])
        scale = f"{weight.weight}_scale"
        return self._scaled(weight, Numbers(codes, "fp4"), shape, scale, [(1, _MX_BLOCK)])

    def _transposed_mxfp4(self, weight: ScaledCodes) -> Tensor | None:
        """Return gpt-oss's `[experts, columns, rows]` from `[experts, rows, blocks, 16]` bytes."""
        blocks = self._view(weight.codes)
        if len(blocks.shape) != 4 or blocks.shape[-1] != _MX_BLOCK // 2:
            return None
        if blocks.strides[-2:] != (_MX_BLOCK // 2, 1):
            raise UnsupportedError(f"{quote(weight.codes)} is not contiguous; {_KEEP_THE_CODES}")
        experts, rows, count, length = blocks.shape
        codes = blocks._replace(
            shape=(experts, rows, count * length), strides=(*blocks.strides[:2], 1)
        )
        shape = (experts, rows, count * _MX_BLOCK)
        scale = f"{weight.weight}_scales"
        scales = self._view(scale)
        if scales.shape != blocks.shape[:-1] or scales.dtype != "uint8":
            raise _misfit(scale, scales, shape)
        recipe = ScaledWeight(
            codes=Numbers(codes, "fp4"),
            scales=Numbers(scales, "exponent"),
            zero_points=None,
            block=(1, 1, _MX_BLOCK),
            transposed=True,
        )
        return self._computed(weight, recipe, _swapped(shape), _swapped(row_major(shape)))

    def _scaled(
        self, weight: ScaledCodes, codes: Numbers, shape: Shape, scale: str, layouts: list[Layout]
    ) -> Tensor:
        """Return the weight of this shape that some codes make with a grid of scales."""
        stored = self._view(scale)
        scales = _with_axes(stored, len(shape))
        is_exponent = scales.dtype == "uint8"
        blocks = _possible_blocks(shape, scales.shape, layouts)
        if len(stored.shape) < len(shape):  # Only a whole grid can be one of blocks.
            blocks &= _possible_blocks(shape, scales.shape, [(None, None), (1, None)])
        if not blocks or not (is_exponent or DTYPES[scales.dtype].kind == "float"):
            raise _misfit(scale, stored, shape)
        if len(blocks) > 1:
            choices = " or of ".join(map(str, sorted(blocks)))
            raise UnsupportedError(
                f"its scale {quote(scale)} fits blocks of {choices}; "
                "open it in a folder whose config.json gives one weight_block_size"
            )
        (block,) = blocks
        if not layouts and _is_a_guess(block, shape):
            raise UnsupportedError(
                f"its scale {quote(scale)} does not show how large its blocks are; "
                "open it in a folder whose config.json gives weight_block_size"
            )
        # compressed-tensors multiplies in the scales' own dtype.
        rounds = scale.endswith("_scale") and self.config.method in (None, "compressed-tensors")
        is_narrow = scales.dtype in ("float16", "bfloat16")
        recipe = ScaledWeight(
            codes=codes,
            scales=Numbers(scales, "exponent" if is_exponent else "plain"),
            zero_points=self._zero_points(weight, scales.shape, shape),
            block=block,
            precision=scales.dtype if rounds and is_narrow else "float32",
        )
        return self._computed(weight, recipe, shape, row_major(shape))

    def _zero_points(self, weight: ScaledCodes, grid: Shape, shape: Shape) -> Numbers | None:
        name = f"{weight.weight}_zero_point"
        if name not in self._catalogue:
            return None
        stored = self._view(name)
        points = _with_axes(stored, len(grid))
        if points.dtype == "int32" and len(grid) > 1 and not weight.is_float8:
            # compressed-tensors packs these down the columns.
            if points.shape == (*grid[:-2], _count(grid[-2], _INT4_PER_WORD), grid[-1]):
                return Numbers(_transposed(points), "int4", transposed=True)
        elif points.shape == grid and DTYPES[points.dtype].kind in ("float", "integer"):
            return Numbers(points)
        raise _misfit(name, stored, shape)

    def _computed(
        self, weight: ScaledCodes, recipe: ScaledWeight, shape: Shape, strides: Shape
    ) -> Tensor:
        check_shape(shape, strides)
        device = self._catalogue.tensor(weight.codes).device
        return Tensor(None, "float32", shape, strides, device, recipe.codes.view, recipe=recipe)

    def _view(self, name: str) -> View:
        """Return where one of a weight's parts is stored, or raise an error that names it."""
        if name not in self._catalogue:
            raise CorruptCheckpointError(
                f"it is quantized, and {quote(name)} is missing; {_KEEP_THE_CODES}"
            )
        tensor = self._catalogue.tensor(name)
        if tensor.view is None and len(tensor.pieces) == 1 and not tensor.problem:
            tensor = tensor.pieces[0].resolve()
        if tensor.problem:
            raise prefixed(f"its part {quote(name)}", tensor.problem.error())
        if tensor.view is None or tensor.negative or tensor.view.dtype != tensor.dtype:
            raise UnsupportedError(
                f"its part {quote(name)} is not stored in one plain piece; convert the checkpoint "
                "to safetensors without a dtype first"
            )
        return tensor.view


def _misfit(name: str, view: View, shape: Shape) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{quote(name)} is {view.dtype} of shape {list(view.shape)}, which does not fit the "
        f"blocks of a weight of shape {list(shape)}"
    )


def _read_shapes(catalogue: Catalogue, names: list[str]) -> dict[str, Shape]:
    """Read, in one pass, those of these tensors that exist and hold a shape."""
    names = [name for name in names if name in catalogue and _is_shape(catalogue.tensor(name))]
    if not names:
        return {}
    tensors, slots, _ = catalogue.columns(names)
    options = read_options(errors="skip")
    arrays: list[Array | None] = Request(
        catalogue.context, options, tensors, slots, names.__getitem__, scope="part"
    ).load()
    pairs = zip(names, arrays, strict=True)
    return {name: tuple(array.tolist()) for name, array in pairs if array is not None}


def _is_shape(tensor: Tensor) -> bool:
    is_short_list = len(tensor.shape) == 1 and tensor.shape[0] <= _MOST_AXES
    return is_short_list and tensor.dtype in ("int32", "int64")
