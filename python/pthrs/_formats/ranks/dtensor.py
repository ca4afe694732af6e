"""DTensors: each rank's part follows from the placements and its coordinate in the mesh."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote
from ..._graph.nodes import Call
from ..._table.columns import Tensors
from ..._table.records import MAX_AXES, Problem, Shape
from ..._table.vectors import firsts, padded
from .files import Ranks
from .pieces import Pieces, Wholes, charge
from .splits import Kind, Split, misfit, misfits
from .values import Values, class_of, count, malformed

_UNEVEN = (
    "it is cut unevenly by a _StridedShard, and not as FSDP2 cuts, so the ranks' parts are not "
    "rectangles"
)


class Layout(NamedTuple):
    mesh: Shape
    #: The mesh's axes that cut, in the order that they do, each with the tensor's axis.
    cuts: tuple[tuple[int, int], ...]
    strided: bool


def part_names(
    values: Values, node: Call, split: Split, saved: Mapping[int | None, str], place: str | None
) -> list[str]:
    """What every file calls its part, given what this one calls each slot."""
    name = saved.get(values.slot(values.fields(node, "state").get("_local_tensor")))
    return [] if name is None else [name]


def read(values: Values, node: Call, tensors: Tensors) -> Split:
    spec = values.fields(values.fields(node, "state").get("_spec"), "_spec")
    meta = values.fields(spec.get("tensor_meta"), "tensor_meta", ["shape"])
    shape, mesh = values.shape(meta.get("shape"), "shape"), values.fields(spec.get("mesh"), "mesh")
    sizes, identity = _mesh(values, mesh, tensors)
    position = mesh.get("_coordinate_on_dim")
    if position is not None:
        position = values.counts(position, "coordinate")
        if len(position) != len(sizes) or any(map(int.__ge__, position, sizes)):
            raise malformed("coordinate")
    layout = _layout(values, spec, sizes, len(shape))
    rank = count(mesh["_rank"], "rank") if "_rank" in mesh else None
    kind = layout, position, identity or id(spec["mesh"])
    return Split(shape, layout, kind, position, rank)


def _mesh(values: Values, mesh: dict[str, Any], tensors: Tensors) -> tuple[Shape, Hashable]:
    """Its sizes, and what tells it from another of those sizes, if anything does."""
    if "_layout" in mesh:
        layout = values.fields(mesh["_layout"], "mesh")
        if "axes" in layout:
            axes = [values.fields(axis, "mesh") for axis in values.items(layout["axes"], "mesh")]
            layout = {field: [axis.get(field) for axis in axes] for field in ("shape", "stride")}
        nested = (values.items(layout.get(field), "mesh") for field in ("shape", "stride"))
        shape, strides = (
            tuple(values.shape([own] if type(own) is int else own, "mesh") for own in each)
            for each in nested
        )
        sizes, order = tuple(map(math.prod, shape)), mesh.get("_flatten_rank_map")
    else:
        slot = count(values.slot(mesh.get("mesh")), "mesh")
        sizes, order = tensors.tensor(slot).shape, mesh.get("_flatten_mesh_list")
        shape = strides = ()
    if not 0 < len(sizes) <= MAX_AXES or 0 in sizes:
        raise malformed("mesh")
    return sizes, None if order is None else (shape, strides, values.counts(order, "mesh"))


def _layout(values: Values, spec: dict[str, Any], mesh: Shape, ndim: int) -> Layout:
    placements = values.items(spec.get("placements"), "placements")
    if len(placements) != len(mesh):
        raise malformed("placements")
    orders: dict[int, list[int]] = {}
    strided = False
    for axis, placement in reversed(list(enumerate(placements))):
        name = class_of(placement).rpartition(".")[2]
        if "Partial" in name:
            raise UnsupportedError(
                f"its placement is {quote(name)}: the ranks hold terms that were not yet reduced"
            )
        if name not in ("Replicate", "Shard", "_StridedShard"):
            raise UnsupportedError(f"its placement {quote(name)} is unknown")
        if name != "Replicate":
            fields = values.fields(placement, "placements")
            if type(dim := fields.get("dim")) is not int or not -ndim <= dim < ndim:
                raise malformed("placements")
            factor = 1 if name == "Shard" else count(fields.get("split_factor"), "placements")
            strided |= factor != 1
            # The factor is the number of parts that later axes had made when this one cut.
            order = orders.setdefault(dim % ndim, [])
            made = [math.prod(mesh[m] for m in order[:at]) for at in range(len(order) + 1)]
            if factor not in made:
                raise UnsupportedError(
                    "its _StridedShard does not follow from the mesh, so each rank's part is "
                    "several separate runs"
                )
            order.insert(made.index(factor), axis)
    for entry in values.items(spec.get("shard_order") or (), "shard_order"):
        fields = values.fields(entry, "shard_order", ["tensor_dim", "mesh_dims"])
        dim = count(fields.get("tensor_dim"), "shard_order")
        order = list(values.counts(fields.get("mesh_dims"), "shard_order"))
        if sorted(order) != sorted(orders.get(dim, ())) or (strided and order != sorted(order)):
            raise UnsupportedError("its shard_order contradicts its placements")
        if not strided:
            orders[dim] = order
    return Layout(
        mesh, tuple((axis, dim) for dim in sorted(orders) for axis in orders[dim]), strided
    )


def _require_every_coordinate(ranks: Ranks, mesh: Shape, positions: list[Shape | None]) -> None:
    """A mesh may be a part of the job's, and is then repeated in it a whole number of times."""
    held = Counter(position for position in positions if position is not None)
    faults = []
    for number in range(min(math.prod(mesh), len(held) + 1)):
        position = tuple(number // math.prod(mesh[a + 1 :]) % n for a, n in enumerate(mesh))
        if position not in held:
            faults.append(
                f"a rank is missing: none of the {len(positions)} file(s) from "
                f"{quote(ranks.files[0])} on is at {list(position)} in the mesh {list(mesh)}"
            )
            break
    most = max(held, key=held.__getitem__, default=())
    if held[most] > (1 if faults else min(held.values())):
        files = [file for file, own in zip(ranks.files, positions, strict=True) if own == most]
        faults.append(
            f"a rank is repeated, or another's copy is missing: {listing(files)} are at "
            f"{list(most)} in the mesh {list(mesh)}, where other places have fewer files"
        )
    if faults:
        raise CorruptCheckpointError("; ".join(faults))


def place(ranks: Ranks, wholes: Wholes, kind: Kind) -> None:
    """Add the pieces of these tensors."""
    layout: Layout = kind.splits[0].layout
    _require_every_coordinate(ranks, layout.mesh, list(kind.positions))
    titles = [wholes.titles[at] for at in kind.wholes.tolist()]
    ranks.require_all(kind.slots[..., 0], titles)
    inside = [rank for rank, position in enumerate(kind.positions) if position is not None]
    coordinates = padded([kind.positions[rank] or () for rank in inside], 0)[0]
    slots, whole = kind.slots[inside, :, 0], wholes.shapes[:, kind.wholes]
    charge(ranks, slots.size, len(whole))

    # By axis, rank and tensor. Each cut is that of `torch.chunk`, padded with empty parts.
    shape = whole[:, None].repeat(len(inside), axis=1)
    corner, uneven = np.zeros_like(shape), np.zeros(len(titles), bool)
    for axis, dim in layout.cuts:
        uneven |= (shape[dim] % layout.mesh[axis]).any(axis=0)
        chunk = -(-shape[dim] // layout.mesh[axis])
        start = np.minimum(coordinates[axis, :, None] * chunk, shape[dim])
        corner[dim] += start
        shape[dim] = np.minimum(chunk, shape[dim] - start)

    odd = misfits(ranks, slots, shape, np.array([len(split.shape) for split in kind.splits]))
    for at in np.flatnonzero(odd.any(axis=0)).tolist():
        file = ranks.files[inside[rank := int(odd[:, at].argmax())]]
        if not (layout.strided and uneven[at]):
            due = shape[: len(kind.splits[at].shape), rank, at]
            raise misfit(ranks, titles[at], slots[rank, at], due)
        wholes.problems[kind.wholes[at]] = Problem("unsupported", f"file {quote(file)}: {_UNEVEN}")
    leaders = firsts(0 * coordinates[0], coordinates[[axis for axis, _ in layout.cuts]])
    leads = leaders == np.arange(len(inside))
    ranks.compare(slots[~leads], slots[leaders[~leads]], titles)
    at, rank = (shape.all(axis=0) & leads[:, None]).T.nonzero()
    wholes.add(Pieces.of(kind.wholes[at], slots[rank, at], corner[:, rank, at], shape[:, rank, at]))
