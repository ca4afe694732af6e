"""Whether the tensors that several ranks should hold alike agree, and which of them may differ.

CRCs settle most comparisons for nothing. Where they cannot, small tensors are read whole and large
ones at their two ends: a rank of another save differs almost everywhere.
"""

import re
from collections.abc import Iterable

import numpy as np

from .._base.dtypes import CODES, DTYPES, NAMES, WIDTHS, Array
from .._base.errors import FAULTS, CorruptCheckpointError, listing, warn
from .._read.context import Context
from .._table.columns import Tensors
from .._table.vectors import distinct
from .shards import read_arrays

# A comparison reads this fraction of the elements, but no fewer and no more than the two bounds.
_SAMPLED_FRACTION = 1024
_FEWEST_SAMPLED = 1 << 16
_MOST_SAMPLED = 1 << 20
# However many tensors there are, each end of each gets this many elements.
_SHORTEST_SAMPLE = 64

# Words are set apart by dots and underscores.
_RANDOM_STATE = re.compile(r"(^|[._])(p?rngs?|random|generator_states?)([._]|$)", re.IGNORECASE)
_SAYS_STATE = re.compile(r"rng|(random|generator)[._]states?([._]|$)", re.IGNORECASE)
# The states of torch's generator on a CPU and of NumPy's, under any name.
_GENERATORS = ((CODES["uint8"], 5056), (CODES["uint32"], 624))
_STEP_COUNT = re.compile(
    "(global|total|overall|train|trainer|training|optim|optimizer|current|cur|last|completed|num|n)*"
    "(step|epoch|iter|iteration|update)s?(count|counter|num|number|idx|index|done|completed)?"
)
# Each rank may be at another point in its data, and only some keep a history.
_KEPT_BY_EACH_RANK = re.compile("loader|sampler|dataset|history|metric|(^|[._])logs?[._]")
_LONGEST_KEY = 40


def is_random_state(name: str) -> bool:
    """Return whether a dotted name is that of a random generator's state, which may differ."""
    return not is_named_as_parameter(name) and _RANDOM_STATE.search(name) is not None


def is_named_as_parameter(name: str) -> bool:
    return name.rpartition(".")[2] in ("weight", "bias")


def is_step_key(key: str) -> bool:
    """Return whether a key is one under which trainers count their steps or epochs."""
    return len(key) <= _LONGEST_KEY and bool(_STEP_COUNT.fullmatch(key.replace("_", "").lower()))


def is_step_count(name: str) -> bool:
    """Return whether a dotted name is that of a count which all the ranks of one save share."""
    return is_step_key(name.rpartition(".")[2]) and not _KEPT_BY_EACH_RANK.search(name.lower())


class Differences:
    """Gathers the tensors on which ranks disagree, and then judges them together."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        #: For each name, a file whose values are not those of the lowest rank.
        self.contradictions: dict[str, str] = {}
        self.buffers: dict[str, str] = {}

    def add(self, name: str, slot: int, *, may_be_buffer: bool) -> None:
        """Record that the tensor in a slot differs from the one that a lower rank saved."""
        stored = self._stored
        elements = int(stored.shape[:, slot].prod())
        # Floats that are only called random, as a projection may be, are no generator's.
        is_float = DTYPES[NAMES[stored.dtype[slot]]].kind == "float"
        is_generator = is_random_state(name) and (not is_float or _SAYS_STATE.search(name))
        if is_generator or (stored.dtype[slot], elements) in _GENERATORS:
            return
        must_agree = is_named_as_parameter(name) or (elements == 1 and is_step_count(name))
        found = self.buffers if may_be_buffer and not must_agree else self.contradictions
        found.setdefault(name, stored.labels[int(stored.file[slot])])

    def raise_contradictions(self) -> None:
        if self.contradictions:
            raise contradiction(self.contradictions, self.contradictions.values())

    def warn_of_buffers(self, label: str) -> None:
        if self.buffers:
            warn(
                f"{label}: ranks hold different values of {listing(self.buffers)}, which are taken "
                f"for buffers (see {listing(dict.fromkeys(self.buffers.values()))}); those of the "
                "lowest rank are given"
            )


def contradiction(names: Iterable[str], files: Iterable[str]) -> CorruptCheckpointError:
    """Return the error for values that every rank of one save would hold alike."""
    return CorruptCheckpointError(
        f"ranks hold different values of {listing(names)}, which should be the same on each: "
        f"see {listing(dict.fromkeys(files))}. Check that all the files are from one save"
    )


def differing(context: Context, stored: Tensors, copies: Array, originals: Array) -> Array:
    """Return whether each copy is known to differ from its original, whose shape it has."""
    copy = stored.take(copies)
    original = stored.take(originals)
    # The stride of an axis of length 1 says nothing.
    same_view = ((copy.strides == original.strides) | (copy.shape == 1)).all(axis=0)
    same_view &= (copy.offset == original.offset) & (copy.big_endian == original.big_endian)
    comparable = same_view & (copy.crc != 0) & (original.crc != 0)
    same_bytes = comparable & (copy.crc == original.crc)
    differs = comparable & ~same_bytes & _fills_record(copy) & _fills_record(original)

    is_plain = (copy.special == 0) & (original.special == 0)
    unsettled = ~(same_bytes | differs) & is_plain & copy.shape.all(axis=0) & (copies != originals)
    if unsettled.any():
        sums = np.zeros(len(stored), np.int64)
        sampled = distinct(np.append(copies[unsettled], originals[unsettled]))
        sums[sampled] = fingerprints(context, stored.take(sampled))
        readable = (sums[copies] != 0) & (sums[originals] != 0)
        differs |= unsettled & readable & (sums[copies] != sums[originals])
    return np.asarray(differs)


def _fills_record(views: Tensors) -> Array:
    """Return whether each view is all of its record, so that the CRC covers nothing else."""
    return np.asarray(views.shape.prod(axis=0) * WIDTHS[views.dtype] == views.size)


def fingerprints(context: Context, views: Tensors) -> Array:
    """Return a CRC of a sample of each plain tensor's values, or 0 if it cannot be read."""
    sums = np.zeros(len(views), np.int64)
    arrays = read_arrays(context, samples(views))
    for at, (start, end) in enumerate(zip(arrays[::2], arrays[1::2], strict=True)):
        if start is not None and end is not None:
            sums[at] = context.backend.crc32(start.tobytes() + end.tobytes()) or 1
    return sums


def samples(views: Tensors) -> Tensors:
    """Return two boxes of each view in turn: its first elements and its last.

    Views of one shape get the same boxes.
    """
    total = int(views.shape.prod(axis=0, dtype=float).sum())
    budget = min(max(total // _SAMPLED_FRACTION, _FEWEST_SAMPLED), _MOST_SAMPLED)
    room = np.full(len(views), max(budget // max(2 * len(views), 1), _SHORTEST_SAMPLE))
    shape = views.shape.copy()
    for axis in reversed(range(len(shape))):
        shape[axis] = np.minimum(shape[axis], room)
        room //= np.maximum(shape[axis], 1)

    boxes = views.take(np.arange(len(views)).repeat(2))
    boxes.shape[:] = shape.repeat(2, axis=1)
    boxes.corner[:] = 0
    skipped = ((views.shape - shape) * views.strides).sum(axis=0)
    boxes.offset[1::2] += skipped * WIDTHS[views.dtype]
    return boxes


def is_damaged(context: Context, stored: Tensors, slot: int) -> bool:
    """Return whether a tensor's record fails its CRC. This reads all of the record."""
    (record,) = stored.between(slot, slot + 1).records()
    try:
        for _ in context.backend.chunks(record) if record.crc else ():
            pass
    except FAULTS:
        return True
    return False
