"""A saved object with its tensors, on its way to one torch file or one pickle."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._base.dtypes import CODES, DTYPES, FLOAT_TARGETS, NAMES, NUMBERS, Array
from .._base.errors import CheckpointError, UnsupportedError, listing, warn
from .._base.progress import Progress
from .._catalogue import Catalogue
from .._dtype_policy import Dtypes, weight_dtypes_by_slot
from .._edits.dropping import without_tensors
from .._edits.nesting import other_values
from .._edits.sites import Site, Survey
from .._graph.makers import maker_call, saved_meta, with_arguments
from .._graph.nodes import Call, Global, Node
from .._graph.pickler import SavedTensor, dumps
from .._read.planner import Outputs, plan_outputs
from .._read.reader import Reader
from .._table.columns import Tensors, joined
from .._table.lossless import Lossless, lossless
from .._table.records import Record
from .._table.slices import Boxes
from .._table.table import listed
from .._table.vectors import vector
from .contents import Contents
from .copying import FileToWrite, Problems, copy_to_files, plan_chunks
from .files import Layout, StreamFile
from .layout import OutputFile, OutputPlan, TensorSlices, require_within_limit
from .memory import OpenValue
from .options import WriteOptions
from .storages import Placement, Run, Storages, Use, stored_view
from .torch_file import torch_archive

# The records that torch writes, today and once, by their names within the top folder.
_TORCH_RECORD = re.compile(
    rb"data\.pkl|byteorder|version|\.format_version|\.storage_alignment|"
    rb"\.data/(version|serialization_id)|(data|tensors)/[0-9]+"
)
# Folders, and what macOS adds to any ZIP.
_INCIDENTAL_RECORD = re.compile(rb"(?s)(.*/)?(|\.DS_Store|__MACOSX/.*)")
# NumPy 2 moved this, but still answers to the name that NumPy 1 knows.
_RECONSTRUCT = Global("numpy.core.multiarray", "_reconstruct")


class GraphContents(Contents):
    """A graph, written with the storages that its tensors still view.

    Args:
        names: The slot of each named tensor in the graph.
        file_name: What to call the file.
        as_pickle: Write the pickle alone, for `pickle.load`, and not a torch file.
        is_plain: The graph must load under `weights_only`.
        other_records: What to put in the archive beside torch's own records, by name.
        dtypes: The dtype policy's choice for each of the graph's slots, if it is known already.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        graph: Lossless,
        options: WriteOptions,
        *,
        names: Mapping[str, int],
        file_name: str,
        as_pickle: bool = False,
        is_plain: bool = False,
        other_records: Mapping[bytes, bytes] | None = None,
        dtypes: Dtypes | None = None,
    ) -> None:
        super().__init__(catalogue, options)
        self._file_name = file_name
        self._as_pickle = as_pickle
        self._is_plain = is_plain
        self._other_records = other_records or {}
        self._asked = dtypes or weight_dtypes_by_slot(catalogue, options.read, graph.tensors)
        # A nested tensor goes by the names of its components.
        nests = catalogue.table.components
        nest_of = {part: slot for slot, parts in nests.items() for part in parts}
        self._names: defaultdict[int, list[str]] = defaultdict(list)
        for name, slot in names.items():
            self._names[nest_of.get(slot, slot)].append(name)
        self._graph = graph
        self._survey = Survey(graph)
        self._runs: list[Run] = []
        #: The dtypes that change, by slot.
        self._new_dtypes: dict[int, str] = {}
        #: The names of tensors whose loader relies on their dtype.
        self._fixed_names: list[str] = []
        self._choose_dtypes()

    # dtypes

    def _choose_dtypes(self) -> None:
        """Take the policy's dtypes, except where the code that loads a tensor would break."""
        survey = self._survey
        kinds = {site.slot: site.kind for site in survey.sites}
        codes = self._asked.codes.tolist()
        for slot, tensor in survey.tensors.items():
            asked = NAMES[codes[self._policy_slot(slot)]]
            if asked == tensor.dtype or asked not in FLOAT_TARGETS or tensor.dtype not in DTYPES:
                continue
            # A quantized tensor stays so, unless it has no call to say how.
            is_quantized = DTYPES[tensor.dtype].kind == "quantized" and kinds.get(slot) != "bare"
            numpy_lacks_it = kinds.get(slot) == "array" and asked == "bfloat16"
            if not (slot in survey.fixed or is_quantized or numpy_lacks_it):
                self._new_dtypes[slot] = asked
            elif survey.fixed.get(slot, slot not in survey.wholes):
                self._fixed_names += self._names_of(slot)

    def _policy_slot(self, slot: int) -> int:
        """Return the slot whose dtype this one's follows: a nested tensor's, for its data."""
        whole = self._whole_slot(slot)
        is_data = self._survey.tensors[whole].dtype == self._survey.tensors[slot].dtype
        return whole if is_data else slot

    def _whole_slot(self, slot: int) -> int:
        """Return the slot of the quantized or nested tensor that this is a part of, or itself."""
        if slot not in self._survey.wholes:
            return slot
        whole = self._graph.slot(self._survey.wholes[slot])
        return slot if whole is None else whole

    def _names_of(self, slot: int) -> list[str]:
        return self._names.get(self._whole_slot(slot)) or ["<unnamed>"]

    def _dtype_of(self, site: Site) -> str:
        return self._new_dtypes.get(site.slot, site.tensor.dtype)

    def dtypes(self) -> dict[str, str]:
        return {
            name: self._new_dtypes.get(slot, tensor.dtype)
            for slot, tensor in self._survey.tensors.items()
            for name in self._names.get(slot, ())
        }

    def has_other_values(self) -> bool:
        return bool(other_values(self._graph))

    def _keep_stored(self, slot: int) -> None:
        """Leave a tensor that would overflow in its stored dtype, unless the caller insisted."""
        if slot in self._new_dtypes and not self._asked.explicit[slot]:
            self._too_large[self._new_dtypes.pop(slot)] += self._names_of(slot)

    # Tensors that cannot be written

    def _objections(self) -> dict[int, CheckpointError]:
        """Return them by slot. What is only unsupported, or has no values, is written as saved."""
        errors = {
            slot: tensor.problem.error()
            for slot, tensor in self._survey.tensors.items()
            if tensor.problem and tensor.problem.kind == "corrupt"
        }
        for site in self._survey.sites:
            tensor = site.tensor
            if site.kind == "storage" and tensor.problem:
                errors[site.slot] = tensor.problem.error()
            if site.kind != "bare":
                continue
            if tensor.problem:
                if tensor.device != "meta":
                    errors[site.slot] = tensor.problem.error()
            elif tensor.ragged:
                errors[site.slot] = UnsupportedError(
                    "it is nested; pthrs.convert writes its components"
                )
            elif DTYPES[self._dtype_of(site)].kind == "quantized":
                errors[site.slot] = UnsupportedError(
                    "it is quantized, with no call to say how; pass a dtype such as 'float32' to "
                    "write its values"
                )
        return errors

    def _leave_out(self, errors: Mapping[int, CheckpointError]) -> None:
        """Raise, or take these tensors out of the graph."""
        named = [slot for slot in sorted(errors) if slot in self._names]
        # A storage or a scale with no name fails together with the tensors that use it.
        for slot in named or sorted(errors)[:1]:
            for name in self._names_of(slot):
                self._omissions.fail(name, errors[slot])
        self._graph = without_tensors(self._graph, errors, self._survey.wholes)
        self._survey = Survey(self._graph)

    def revise(self, problems: Problems) -> None:
        for position in sorted(problems.overflowed):
            for use in self._runs[position].uses:
                self._keep_stored(use.site.slot)
        if problems.faults:
            faults = problems.faults.items()
            self._leave_out(
                {use.site.slot: error for at, error in faults for use in self._runs[at].uses}
            )

    def warn(self) -> None:
        super().warn()
        if self._fixed_names:
            warn(
                f"{self.catalogue.label}: dtype leaves {listing(dict.fromkeys(self._fixed_names))} "
                "as stored, since the code that loads a quantized layer, a tensor subclass or a "
                "storage relies on its dtypes, and NumPy has no bfloat16"
            )

    # Laying out

    def lay_out(self) -> OutputPlan:
        while objections := self._objections():
            self._leave_out(objections)
        if not (self._survey.tensors or self.has_other_values()):
            self._refuse_if_all_damaged()
        replacements = {**self._survey.replaced, **self._converted_arrays()}
        storages = Storages(self._uses(), self._records_of_dropped())
        require_within_limit(sum(storages.sizes), self.catalogue.context.max_bytes)
        for site in self._survey.sites:
            node = self._new_node(site, storages.placements.get(id(site.node)))
            if node is not None:
                replacements[id(site.node)] = node
        graph = self._graph
        pickled = dumps(graph.root, replacements, graph.effects, restricted=self._is_plain)

        if not self._as_pickle:
            layout = torch_archive(pickled, storages.sizes, self._other_records)
        elif storages.sizes:
            raise UnsupportedError(
                "a plain pickle cannot hold torch's tensors; write a .pt file, or pass "
                "format='torch' for a file that torch.load reads"
            )
        else:
            layout = Layout()
            layout.add_bytes(pickled)
        self._runs = storages.runs
        return OutputPlan("torch", [OutputFile(self._file_name, layout)], self._slices())

    def _uses(self) -> list[Use]:
        """Return the sites whose elements go in a storage."""
        sites = [
            site
            for site in self._survey.sites
            if site.kind in ("view", "bare", "storage") and not site.tensor.problem
        ]
        ties = self._graph.tensors.ties(vector(site.slot for site in sites))
        tie_list = range(len(sites)) if ties is None else ties.tolist()
        # A tensor that was joined from the files of several ranks belongs on none of their devices.
        keeps_devices = self.catalogue.table.lossless is not None
        return [
            Use(
                site,
                self._dtype_of(site),
                stored_view(site),
                tie,
                device=site.tensor.device if keeps_devices or site.kind != "bare" else "cpu",
            )
            for site, tie in zip(sites, tie_list, strict=True)
        ]

    def _records_of_dropped(self) -> set[Record]:
        """Return the records that hold both a tensor that is written and one that is not."""
        graph = self._graph
        is_written = np.zeros(len(graph.tensors), bool)
        is_written[list(self._survey.tensors)] = True
        # A storage that was only some tensor's argument has a slot too, beyond the named ones.
        is_argument = graph.storages & (np.arange(len(graph.tensors)) >= graph.named)
        records = graph.tensors.record
        shared = np.isin(records, records[~is_written & ~is_argument]) & is_written
        views = (self._survey.tensors[slot].view for slot in np.flatnonzero(shared).tolist())
        return {view.record for view in views if view}

    def _new_node(self, site: Site, placement: Placement | None) -> Node:
        """Return what to write in a site's place, or None if it stays as it is."""
        tensor = site.tensor
        dtype = self._dtype_of(site)
        if site.kind == "typed" and dtype != tensor.dtype:
            return with_arguments(site.node, {site.position: Global("torch", dtype)})
        if placement is None:
            return saved_meta(dtype, tensor.shape, tensor.strides) if site.kind == "bare" else None
        storage, offset, strides = placement
        if site.kind == "storage":
            return storage
        if site.kind == "bare":
            return SavedTensor(storage, dtype, offset, tensor.shape, strides)
        # The shape is given again: before torch had scalars, an empty tensor was saved with none.
        view = (storage, offset, tensor.shape, strides)
        arguments: dict[int, Node] = dict(enumerate(view, site.position))
        maker = maker_call(site.node).maker
        if maker and maker.dtype is not None:
            arguments[maker.dtype] = Global("torch", dtype)
        return with_arguments(site.node, arguments)

    def _converted_arrays(self) -> dict[int, Node]:
        """Return the NumPy arrays whose dtypes change, by the ids of their nodes.

        Their values are in the pickle, so they fit in memory.
        """
        sites = [s for s in self._survey.sites if s.kind == "array" and s.slot in self._new_dtypes]
        if not sites:
            return {}
        context = self.catalogue.context
        codes = vector(CODES[self._dtype_of(site)] for site in sites)
        outputs = Outputs(self._graph.tensors, vector(site.slot for site in sites), dtype=codes)
        work = plan_outputs(context, self._options.read, outputs)
        reader = Reader(context.backend, work, self._options.read.threads)
        arrays = reader.run(0, len(sites), Progress(None, 0, ""), 0)
        for error in reader.faults.values():
            raise error
        for position in sorted(reader.overflowed):
            self._keep_stored(sites[position].slot)
        return {
            id(site.node): _saved_array(array, like=site.node)
            for site, array in zip(sites, arrays, strict=True)
            if site.slot in self._new_dtypes
        }

    def _slices(self) -> TensorSlices:
        """Return the data of the runs: views of records, and whole tensors that have no view."""
        runs = self._runs
        source = self._graph.tensors
        slots = vector(run.uses[0].site.slot for run in runs)
        has_view = vector(run.view is not None for run in runs) > 0
        views = [run.view for run in runs if run.view]
        tensors = source
        if views:
            tensors = joined([source, source.viewing(slots[has_view], views)])
            slots[has_view] = len(source) + np.arange(len(views))
            tensors.renumber()
        explicit = self._asked.explicit
        may_overflow = vector(all(explicit[use.site.slot] for use in run.uses) for run in runs) > 0
        # A quantized storage is copied as the integers that it holds.
        codes = NUMBERS[vector(CODES[run.dtype] for run in runs)]
        return _whole_tensors(tensors, slots, codes, may_overflow)

    def of_value(self, value: Node) -> bytes:
        """Return a torch file of one small value from the graph, with the same dtypes."""
        contents = GraphContents(
            self.catalogue,
            replace(self._graph, root=value),
            self._options,
            names={},
            file_name="",
            is_plain=self._is_plain,
            dtypes=self._asked,
        )
        context = self.catalogue.context
        read = self._options.read
        while True:
            plan = contents.lay_out()
            chunks = plan_chunks(context, read, plan.data, files_apart=False)
            buffer = io.BytesIO()
            problems = copy_to_files(
                Reader(context.backend, chunks.work, read.threads),
                [FileToWrite(StreamFile(buffer), plan.files[0].layout)],
                may_overflow=chunks.may_overflow,
                skip=read.skip,
            )
            if not problems:
                contents.warn()
                return buffer.getvalue()
            contents.revise(chunks.by_slice(problems))


class PickledContents(Contents):
    """A value in memory that is written as it is, so that its pickle need not be parsed."""

    def __init__(self, value: OpenValue, options: WriteOptions, *, file_name: str) -> None:
        self._storages = value.storages()
        super().__init__(Catalogue(value.context, listed("memory", [], self._storages)), options)
        self._value = value
        self._file_name = file_name

    def lay_out(self) -> OutputPlan:
        storages = self._storages
        layout = torch_archive(self._value.pickled, self._value.source.sizes)
        slots = np.arange(len(storages))
        data = _whole_tensors(storages, slots, storages.dtype, np.zeros(len(slots), bool))
        return OutputPlan("torch", [OutputFile(self._file_name, layout)], data)

    def revise(self, problems: Problems) -> None:
        raise next(iter(problems.faults.values()))

    def dtypes(self) -> dict[str, str]:
        return {}


def _whole_tensors(
    tensors: Tensors, slots: Array, codes: Array, may_overflow: Array
) -> TensorSlices:
    """Return the slices that fill one file with all of these tensors."""
    boxes = Boxes.whole(tensors.shape[:, slots], tensors.ndim[slots])
    return TensorSlices(tensors, slots, boxes, codes, may_overflow, counts=[len(slots)])


def _saved_array(values: Array, *, like: Call) -> Call:
    """Return the node of a NumPy array of floats, of the same class as one that was saved."""
    dtype = Call(Global("numpy", "dtype"), (values.dtype.str[1:], False, True))
    dtype.state = (3, "<", None, None, None, -1, -1, 0)
    if like.states:
        array = Call(like.function, like.args)
    else:
        array = Call(_RECONSTRUCT, (Global("numpy", "ndarray"), (0,), b"b"))
    array.state = (1, values.shape, dtype, False, values.tobytes())
    return array


def added_records(catalogue: Catalogue) -> dict[bytes, bytes]:
    """Return what other programs have put in a torch ZIP, by name within its top folder."""
    if catalogue.table.format != "zip":
        return {}
    context = catalogue.context
    records = list(catalogue.table.records().records())
    pickles = (each.name for each in records if each.name.rpartition(b"/")[2] == b"data.pkl")
    top_folder = min(pickles, key=len, default=b"").removesuffix(b"data.pkl")
    others = [
        record
        for record in records
        if not _TORCH_RECORD.fullmatch(record.name.removeprefix(top_folder))
        and not _INCIDENTAL_RECORD.fullmatch(record.name)
    ]
    if not others:
        return {}
    # torch numbers its storages, but any name will do for one.
    tensors = lossless(catalogue.table).tensors
    storage_starts = set(tensors.start.tolist())
    added = {}
    for record in others:
        if record.start not in storage_starts:
            context.charge(record.size)
            added[record.name.removeprefix(top_folder)] = b"".join(context.backend.chunks(record))
    return added
