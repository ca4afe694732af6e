"""DTensors and ShardedTensors: what each rank's pickle says of one, and where its parts belong.

A DTensor's part follows from its placements and the rank's coordinate in the mesh. A ShardedTensor
lists all its shards on every rank, and each rank holds those that are placed on it.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._base.dtypes import Array
from ..._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote
from ..._graph.nodes import Call, Node, called_name, meaning
from ..._graph.steps import DTENSORS, SHARDED_TENSORS
from ..._table.columns import Tensors
from ..._table.records import MAX_AXES, Problem, Shape
from ..._table.tiling import find_flaw
from ..._table.vectors import firsts, padded, vector
from ..fields import FieldReader, count, malformed
from ..pieces import MergedTensors, Pieces, of_another_run
from .files import Ranks

_UNEVEN = (
    "it is cut unevenly by a _StridedShard, and not as FSDP2 cuts, so the ranks' parts are not "
    "rectangles"
)


class Cut(NamedTuple):
    """An axis of a mesh, and the axis of the tensor that it cuts."""

    mesh_axis: int
    dim: int


class MeshLayout(NamedTuple):
    """How a DTensor is cut."""

    mesh: Shape
    #: In the order in which they are made.
    cuts: tuple[Cut, ...]
    is_strided: bool


class Shard(NamedTuple):
    """A box of a ShardedTensor, and the rank that it is placed on."""

    offsets: Shape
    sizes: Shape
    rank: int | None


class ShardLayout(NamedTuple):
    """How a ShardedTensor is cut."""

    shards: tuple[Shard, ...]

    def most_on_a_rank(self) -> int:
        return max(Counter(shard.rank for shard in self.shards).values(), default=1)


class Distributed(NamedTuple):
    """What one rank says of one distributed tensor.

    Attributes:
        shape, layout: Those of the whole, on which every rank must agree.
        position: This rank's coordinate in the mesh, or `None` if it is outside the mesh. For a
            ShardedTensor, the numbers of its local shards.
        group_key: Tensors with the same key have the same position as each other on every rank.
        rank: The rank that saved it, if it says.
    """

    shape: Shape
    layout: MeshLayout | ShardLayout
    position: Shape | None
    group_key: Hashable
    rank: int | None


class Group(NamedTuple):
    """Tensors of one shape and one `group_key`, on all the ranks.

    Attributes:
        wholes: Their positions among the merged tensors.
        layouts: How the first rank says that each is cut.
        positions: For each rank, its `Distributed.position`.
        slots: Those of the local tensors, or -1: by rank, by tensor, and by order on the rank.
    """

    wholes: Array
    shape: Shape
    layouts: Sequence[Any]
    positions: Sequence[Shape | None]
    slots: Array


def is_distributed(node: Node) -> bool:
    return type(node) is Call and called_name(node) in DTENSORS + SHARDED_TENSORS


def read(reader: FieldReader, node: Call, tensors: Tensors) -> Distributed:
    """Return what a DTensor or a ShardedTensor says. `tensors` are those of its file."""
    if called_name(node) in DTENSORS:
        return _read_dtensor(reader, node, tensors)
    return _read_sharded_tensor(reader, node)


def local_names(
    reader: FieldReader,
    node: Call,
    layout: MeshLayout | ShardLayout,
    name_of_slot: Mapping[int, str],
    prefix: str | None,
) -> list[str]:
    """Return what every rank's file calls its local tensors, or nothing if they have no names.

    Args:
        prefix: How the names under this node start in a file, if it has a name there.
    """
    if isinstance(layout, ShardLayout):
        # This rank may have fewer shards than another, or none.
        most = 0 if prefix is None else layout.most_on_a_rank()
        return [f"{prefix}0.{number}.tensor" for number in range(most)]
    slot = reader.slot(reader.attributes(node, "state").get("_local_tensor"))
    return [name_of_slot[slot]] if slot is not None and slot in name_of_slot else []


def place(ranks: Ranks, merged: MergedTensors, group: Group) -> None:
    """Add the pieces of a group of tensors."""
    if isinstance(group.layouts[0], MeshLayout):
        _place_dtensors(ranks, merged, group)
    else:
        _place_sharded_tensors(ranks, merged, group)


# DTensors


class _Mesh(NamedTuple):
    """A `DeviceMesh`, as one rank saved it."""

    sizes: Shape
    #: Equal for meshes that have the same ranks in the same places.
    key: Hashable
    coordinate: Shape | None
    rank: int | None


def _read_dtensor(reader: FieldReader, node: Call, tensors: Tensors) -> Distributed:
    spec = reader.attributes(reader.attributes(node, "state").get("_spec"), "_spec")
    meta = reader.attributes(spec.get("tensor_meta"), "tensor_meta", positional=["shape"])
    shape = reader.shape(meta.get("shape"), "shape")
    mesh = reader.once(spec.get("mesh"), partial(_read_mesh, reader, spec.get("mesh"), tensors))
    layout = _read_placements(reader, spec, mesh.sizes, len(shape))
    group_key = (layout, mesh.coordinate, mesh.key)
    return Distributed(shape, layout, mesh.coordinate, group_key, mesh.rank)


def _read_mesh(reader: FieldReader, node: Node, tensors: Tensors) -> _Mesh:
    mesh = reader.attributes(node, "mesh")
    arrangement: Hashable = None
    if "_layout" in mesh:
        # Later releases describe the mesh by sizes and strides, of which an axis may have several.
        layout = reader.attributes(mesh["_layout"], "mesh")
        if "axes" in layout:
            axes = [reader.attributes(a, "mesh") for a in reader.items(layout["axes"], "mesh")]
            layout = {field: [axis.get(field) for axis in axes] for field in ("shape", "stride")}
        factors = _numbers_by_axis(reader, layout.get("shape"))
        arrangement = (factors, _numbers_by_axis(reader, layout.get("stride")))
        sizes = tuple(map(math.prod, factors))
        members = mesh.get("_flatten_rank_map")
    else:
        sizes = tensors.tensor(count(reader.slot(mesh.get("mesh")), "mesh")).shape
        members = mesh.get("_flatten_mesh_list")
    if not 0 < len(sizes) <= MAX_AXES or 0 in sizes:
        raise malformed("mesh")

    coordinate = mesh.get("_coordinate_on_dim")
    if coordinate is not None:
        coordinate = reader.counts(coordinate, "coordinate")
        if len(coordinate) != len(sizes) or any(map(int.__ge__, coordinate, sizes)):
            raise malformed("coordinate")
    return _Mesh(
        sizes=sizes,
        key=id(node) if members is None else (arrangement, reader.counts(members, "mesh")),
        coordinate=coordinate,
        rank=count(mesh["_rank"], "rank") if "_rank" in mesh else None,
    )


def _numbers_by_axis(reader: FieldReader, node: Node) -> tuple[Shape, ...]:
    axes = reader.items(node, "mesh")
    return tuple(reader.shape([axis] if type(axis) is int else axis, "mesh") for axis in axes)


def _read_placements(
    reader: FieldReader, spec: dict[str, Any], mesh: Shape, ndim: int
) -> MeshLayout:
    placements = reader.items(spec.get("placements"), "placements")
    if len(placements) != len(mesh):
        raise malformed("placements")
    # For each of the tensor's axes, the mesh's axes that cut it, in the order that they do.
    orders: dict[int, list[int]] = {}
    is_strided = False
    for mesh_axis in reversed(range(len(mesh))):
        kind = _placement_kind(placements[mesh_axis])
        if kind == "Replicate":
            continue
        fields = reader.attributes(placements[mesh_axis], "placements")
        dim = fields.get("dim")
        if type(dim) is not int or not -ndim <= dim < ndim:
            raise malformed("placements")
        # The factor is the number of parts that later axes had made when this one cut.
        factor = 1 if kind == "Shard" else count(fields.get("split_factor"), "placements")
        is_strided |= factor != 1
        order = orders.setdefault(dim % ndim, [])
        parts_made = [math.prod(mesh[axis] for axis in order[:n]) for n in range(len(order) + 1)]
        if factor not in parts_made:
            raise UnsupportedError(
                "its _StridedShard does not follow from the mesh, so each rank's part is "
                "several separate runs"
            )
        order.insert(parts_made.index(factor), mesh_axis)

    for entry in reader.items(spec.get("shard_order") or (), "shard_order"):
        fields = reader.attributes(entry, "shard_order", positional=["tensor_dim", "mesh_dims"])
        dim = count(fields.get("tensor_dim"), "shard_order")
        order = list(reader.counts(fields.get("mesh_dims"), "shard_order"))
        if sorted(order) != sorted(orders.get(dim, ())) or (is_strided and order != sorted(order)):
            raise UnsupportedError("its shard_order contradicts its placements")
        if not is_strided:
            orders[dim] = order
    cuts = tuple(Cut(mesh_axis, dim) for dim in sorted(orders) for mesh_axis in orders[dim])
    return MeshLayout(mesh, cuts, is_strided)


def _placement_kind(placement: Node) -> str:
    """Return the name of a placement's class, if it is one whose parts can be joined."""
    kind = called_name(placement).rpartition(".")[2]
    if "Partial" in kind:
        raise UnsupportedError(
            f"its placement is {quote(kind)}: the ranks hold terms that were not yet reduced"
        )
    if kind not in ("Replicate", "Shard", "_StridedShard"):
        raise UnsupportedError(f"its placement {quote(kind)} is unknown")
    return kind


def _require_every_coordinate(ranks: Ranks, mesh: Shape, positions: Sequence[Shape | None]) -> None:
    """Raise unless each place in the mesh has the same number of files, and has some.

    A mesh may be a part of the job's, and is then repeated in it a whole number of times.
    """
    files_at = Counter(position for position in positions if position is not None)
    faults = []
    for number in range(min(math.prod(mesh), len(files_at) + 1)):
        position = tuple(number // math.prod(mesh[a + 1 :]) % size for a, size in enumerate(mesh))
        if position not in files_at:
            faults.append(
                f"a rank is missing: none of the {len(positions)} file(s) from "
                f"{quote(ranks.files[0])} on is at {list(position)} in the mesh {list(mesh)}"
            )
            break
    fullest = max(files_at, key=files_at.__getitem__, default=())
    if files_at[fullest] > (1 if faults else min(files_at.values())):
        files = [file for file, at in zip(ranks.files, positions, strict=True) if at == fullest]
        faults.append(
            f"a rank is repeated, or another's copy is missing: {listing(files)} are at "
            f"{list(fullest)} in the mesh {list(mesh)}, where other places have fewer files"
        )
    if faults:
        raise CorruptCheckpointError("; ".join(faults))


def _place_dtensors(ranks: Ranks, merged: MergedTensors, group: Group) -> None:
    layout: MeshLayout = group.layouts[0]
    _require_every_coordinate(ranks, layout.mesh, group.positions)
    names = [merged.names[whole] for whole in group.wholes.tolist()]
    ranks.require_all(group.slots[..., 0], names)
    in_mesh = [rank for rank, position in enumerate(group.positions) if position is not None]
    coordinates = padded([group.positions[rank] or () for rank in in_mesh], 0)[0]
    slots = group.slots[in_mesh, :, 0]
    merged.reserve(slots.size)

    # These are by axis, rank and tensor. Each cut is `torch.chunk`'s, padded with empty parts.
    shape = merged.shapes[:, None, group.wholes].repeat(len(in_mesh), axis=1)
    corner = np.zeros_like(shape)
    is_uneven = False
    for mesh_axis, dim in layout.cuts:
        parts = layout.mesh[mesh_axis]
        is_uneven |= bool((shape[dim] % parts).any())
        chunk = -(-shape[dim] // parts)
        start = np.minimum(coordinates[mesh_axis, :, None] * chunk, shape[dim])
        corner[dim] += start
        shape[dim] = np.minimum(chunk, shape[dim] - start)

    misfits = _misfits(ranks, slots, shape, len(group.shape))
    is_sound = ~misfits.any(axis=0)
    for column in np.flatnonzero(~is_sound).tolist():
        row = int(misfits[:, column].argmax())
        slot = slots[row, column]
        if not (layout.is_strided and is_uneven):
            raise _misfit(ranks, names[column], slot, shape[: len(group.shape), row, column])
        text = f"file {quote(ranks.file(slot))}: {_UNEVEN}"
        merged.problems[group.wholes[column]] = Problem("unsupported", text)

    # Ranks that differ only along axes that do not cut are replicas.
    cutting = coordinates[[cut.mesh_axis for cut in layout.cuts]]
    first_replica = firsts(np.zeros(len(in_mesh), np.int64), cutting)
    local = _LocalTensors(slots[:, is_sound], corner[..., is_sound], shape[..., is_sound])
    _add_once(ranks, merged, group.wholes[is_sound], local, first_replica)


# ShardedTensors


def _read_shard(reader: FieldReader, node: Node) -> Shard:
    fields = reader.attributes(node, "shard")
    offsets = reader.counts(fields.get("shard_offsets"), "shard")
    sizes = reader.counts(fields.get("shard_sizes"), "shard")
    rank = reader.attributes(fields.get("placement"), "placement").get("_rank")
    return Shard(offsets, sizes, None if rank is None else count(rank, "placement"))


def _read_sharded_tensor(reader: FieldReader, node: Call) -> Distributed:
    # The state is the local shards, the metadata of the whole, and perhaps the process group.
    state = reader.items(meaning(node.state), "state")
    if len(state) < 2:
        raise malformed("state")
    metadata = reader.attributes(state[1], "metadata")
    shape = reader.shape(metadata.get("size"), "size")
    listed = reader.items(metadata.get("shards_metadata"), "shards")
    layout = ShardLayout(tuple(_read_shard(reader, shard) for shard in listed))

    numbers = {shard: number for number, shard in enumerate(layout.shards)}
    position = []
    for local in reader.items(state[0], "local shards"):
        fields = reader.attributes(local, "local shard")
        if reader.slot(fields.get("tensor")) is None:
            raise UnsupportedError("its shards are themselves distributed tensors")
        shard = _read_shard(reader, fields.get("metadata"))
        position.append(count(numbers.get(shard), "local shard"))
    if len(position) > layout.most_on_a_rank():
        raise malformed("local shards")

    has_group = len(state) > 2 and type(state[2]) is Call
    group = reader.attributes(state[2], "group") if has_group else {}
    sizes = [group.get("local_world_size"), group.get("global_world_size")]
    spans_the_job = all(type(size) is int for size in sizes) and sizes[0] == sizes[1]
    # Several shards on a rank may be in any order, and a smaller group may number its ranks anew.
    follows_placement = spans_the_job and layout.most_on_a_rank() == 1
    rank = group.get("global_rank")
    return Distributed(
        shape=shape,
        layout=layout,
        position=tuple(position),
        group_key=tuple(shard.rank for shard in layout.shards) if follows_placement else id(node),
        rank=None if rank is None else count(rank, "rank"),
    )


def _tiled_columns(ranks: Ranks, merged: MergedTensors, group: Group) -> list[int]:
    """Return which of a group's tensors their shards tile, and give the others a problem."""
    cached_flaw = cache(find_flaw)
    tiled = []
    for column, layout in enumerate(group.layouts):
        boxes = tuple((offsets, sizes) for offsets, sizes, _ in layout.shards if 0 not in sizes)
        if flaw := cached_flaw(group.shape, boxes):
            text = f"file {quote(ranks.files[0])}: {flaw.text}"
            merged.problems[group.wholes[column]] = Problem("corrupt", text)
        else:
            tiled.append(column)
    return tiled


def _place_sharded_tensors(ranks: Ranks, merged: MergedTensors, group: Group) -> None:
    # There is a row for each shard that a file holds.
    rows = [
        (rank, order, number)
        for rank, numbers in enumerate(group.positions)
        for order, number in enumerate(numbers or ())
    ]
    rank, order, number = padded(rows, 0, 3)[0]
    shard_count = len(group.layouts[0].shards)
    merged.reserve(len(group.layouts) * max(len(rows), shard_count))
    columns = _tiled_columns(ranks, merged, group)
    layouts: list[ShardLayout] = [group.layouts[column] for column in columns]
    for absent in sorted(set(range(shard_count)).difference(number.tolist())):
        if any(0 not in layout.shards[absent].sizes for layout in layouts):
            raise CorruptCheckpointError(
                f"rank {layouts[0].shards[absent].rank} is missing: {quote(ranks.files[0])} "
                "places shards on it, which no file holds"
            )
    if not (columns and rows):
        return

    # An empty shard's offsets and sizes mean nothing.
    shards = [layout.shards[at] for at in number.tolist() for layout in layouts]
    shards = [Shard((), (0,), None) if 0 in shard.sizes else shard for shard in shards]
    axes = len(merged.shapes)
    corner = padded([shard.offsets for shard in shards], 0, axes)[0].reshape(axes, len(rows), -1)
    shape = padded([shard.sizes for shard in shards], 1, axes)[0].reshape(axes, len(rows), -1)
    slots = group.slots[rank[:, None], vector(columns), order[:, None]]
    wholes = group.wholes[columns]
    if (slots < 0).any():
        row, column = np.argwhere(slots < 0)[0]
        name = merged.names[wholes[column]]
        raise of_another_run(ranks.files[rank[row]], f"it lacks its shard of {quote(name)}")
    misfits = _misfits(ranks, slots, shape, len(group.shape))
    if misfits.any():
        row, column = np.argwhere(misfits)[0]
        due = shape[: len(group.shape), row, column]
        raise _misfit(ranks, merged.names[wholes[column]], slots[row, column], due)
    _add_once(ranks, merged, wholes, _LocalTensors(slots, corner, shape), firsts(number))


# Both kinds


class _LocalTensors(NamedTuple):
    """Slots with a row for each holder and a column for each whole, and their boxes by axis."""

    slots: Array
    corner: Array
    shape: Array


def _add_once(
    ranks: Ranks, merged: MergedTensors, wholes: Array, local: _LocalTensors, first_replica: Array
) -> None:
    """Add the pieces of the rows that are their own `first_replica`, and compare the others."""
    is_first = first_replica == np.arange(len(first_replica))
    if not is_first.all():
        names = [merged.names[whole] for whole in wholes.tolist()]
        copies = local.slots[~is_first]
        ranks.expect_copies(copies, local.slots[first_replica[~is_first]], names)
    column, row = (local.shape.all(axis=0) & is_first[:, None]).T.nonzero()
    corner = local.corner[:, row, column]
    shape = local.shape[:, row, column]
    merged.add(Pieces.of(wholes[column], local.slots[row, column], corner, shape))


def _misfits(ranks: Ranks, slots: Array, due: Array, ndim: int) -> Array:
    """Return which local tensors lack the shape due. An empty one may have any that is empty."""
    stored = ranks.stored
    shape = stored.shape[:, slots]
    unlike = (shape != due[: len(shape)]).any(axis=0) | (stored.ndim[slots] != ndim)
    misfits = np.where(due.all(axis=0), unlike, shape.all(axis=0))
    return np.asarray(misfits & (stored.special[slots] == 0))


def _misfit(ranks: Ranks, name: str, slot: int, due: Array) -> CorruptCheckpointError:
    return of_another_run(
        ranks.file(slot),
        f"its part of tensor {quote(name)} has shape {ranks.shape(slot)}, where the sizes in "
        f"{quote(ranks.files[0])} give {due.tolist()}",
    )
