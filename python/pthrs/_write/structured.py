"""A graph and its tensors, on their way to one torch file."""

from concurrent.futures import Executor
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from .._base.dtypes import CODES, DTYPES
from .._base.errors import CheckpointError, UnsupportedError, listing, warn
from .._base.progress import Progress
from .._catalogue import Catalogue
from .._checkpoint import BaseCheckpoint
from .._graph.nodes import Call, Dict, Global, Node, meaning, reachable
from .._graph.pickler import dumps
from .._read.options import ReadOptions
from .._read.overflow import warn_of_overflow
from .._read.request import Omissions, Request
from .._table.columns import joined
from .._table.lossless import Lossless
from .._table.slices import Boxes
from .._table.vectors import vector
from .arrays import converted, saved_array
from .editing import changed, without
from .feed import Staged
from .output import Draft, Output
from .places import keyed
from .retyping import names_by_slot, retyped
from .sites import Site, Survey, maker
from .storages import Placement, Storages, Use
from .torch_zip import one_archive, saved_meta, saved_view
from .transfer import Cargo, allow, carry


class Structured:
    """`catalogue` names the tensors, if any has a name. A `plain` graph needs no POP."""

    def __init__(
        self,
        checkpoint: BaseCheckpoint[Any],
        catalogue: Catalogue | None,
        options: ReadOptions,
        graph: Lossless,
        plain: bool,
    ) -> None:
        self._checkpoint, self._catalogue, self._options = checkpoint, catalogue, options
        self._plain, self._omissions = plain, Omissions(options.skip)
        self._names = names_by_slot(catalogue, graph)
        self._overflowed: set[int] = set()
        self._look(graph)
        #: Those of the tensors that it holds, or would if all were sound.
        self.slots = set(self._survey.tensors)

    def _look(self, graph: Lossless) -> None:
        self._graph, self._survey = graph, Survey(graph)
        self._new, self._refused = retyped(self._catalogue, self._options, graph, self._survey)

    def _named(self, slot: int) -> list[str]:
        whole = self._graph.slot(self._survey.wholes.get(slot))
        return self._names.get(slot if whole is None else whole, ["<unnamed>"])

    def dtypes(self) -> dict[str, str]:
        """The dtype that each named tensor will have."""
        kept = self._survey.tensors.items()
        return {n: self._new.get(at, t.dtype) for at, t in kept for n in self._names.get(at, ())}

    def _objections(self) -> dict[int, CheckpointError]:
        """What is only unsupported or has no values can be written as it was saved."""
        tensors = self._survey.tensors.items()
        found = {
            at: t.problem.error() for at, t in tensors if t.problem and t.problem[0] == "corrupt"
        }
        for kind, _, slot, tensor, _ in self._survey.sites:
            if tensor.problem and kind in ("storage", "bare"):
                if kind == "storage" or tensor.device != "meta":
                    found[slot] = tensor.problem.error()
            elif kind == "bare" and tensor.ragged:
                found[slot] = UnsupportedError("it is nested; pthrs.convert writes its components")
            elif kind == "bare" and DTYPES[self._new.get(slot, tensor.dtype)].kind == "quantized":
                advice = "pass a dtype such as 'float32' to write its values"
                found[slot] = UnsupportedError(
                    f"it is quantized, with no call to say how; {advice}"
                )
        return found

    def _leave_out(self, faults: dict[int, CheckpointError]) -> None:
        """Raise, or take tensors out of their mappings and put `None` in any other place."""
        graph, wholes, lost = self._graph, self._survey.wholes, set[int]()
        leaves = dict(zip(graph.slots.tolist(), graph.leaves, strict=True))
        for slot in sorted(faults, key=lambda slot: (slot not in self._names, slot)):
            if slot in self._names or not lost:
                for name in self._named(slot):
                    self._omissions.fail(name, faults[slot])
            part: int | None = slot
            while part is not None and id(leaves[part]) not in lost:
                lost.add(id(leaves[part]))
                lost.add(id(whole := wholes.get(part, leaves[part])))
                part = graph.slot(whole)

        def is_lost(node: Node) -> bool:
            return id(meaning(node)) in lost or graph.slot(node) in faults

        every = partial(reachable, [graph.root, *graph.effects])
        mappings = (node for node in every() if type(meaning(node)) is Dict)
        graph = without(graph, (s for node in mappings for s in keyed(node) if is_lost(s.value)))
        self._look(changed(graph, {id(node): None for node in every() if is_lost(node)}))

    def draft(self, output: Output) -> Draft:
        while objections := self._objections():
            self._leave_out(objections)
        graph, survey, self._output = self._graph, self._survey, output
        sites = (s for s in survey.sites if s.kind in ("view", "bare", "storage"))
        uses = [
            Use(s, self._new.get(s.slot, s.tensor.dtype)) for s in sites if not s.tensor.problem
        ]
        ties = graph.tensors.ties(vector(use.site.slot for use in uses))
        self._storages = Storages(uses, range(len(uses)) if ties is None else ties.tolist())
        allow(self._checkpoint._context, sum(self._storages.sizes))
        replaced = {**survey.replaced, **self._arrays()}
        for site in survey.sites:
            if (node := self._node(site)) is not None:
                replaced[id(site.node)] = node
        pickled = dumps(graph.root, replaced, graph.effects, restricted=self._plain)
        draft = output.one_file(one_archive(pickled, self._storages.sizes))
        allow(self._checkpoint._context, output.size(draft))
        return draft

    def _node(self, site: Site) -> Node:
        """What to write in a site's place, or `None` if it stays as it is."""
        kind, node, slot, tensor, at = site
        dtype = self._new.get(slot, tensor.dtype)
        place: Placement | None = self._storages.placements.get(id(node))
        if kind == "typed" and slot in self._new:
            return _with_arguments(node, {at: Global("torch", dtype)})
        if kind == "bare" and place is None:
            return saved_meta(dtype, tensor.shape, tensor.strides)
        if place is None or kind == "storage":
            return place and place.storage
        if kind == "bare":
            return saved_view(place.storage, dtype, place.offset, tensor.shape, place.strides)
        # Before torch had scalars, an empty tensor was saved with no sizes.
        view = place.storage, place.offset, tensor.shape, place.strides
        new: dict[int, Node] = dict(enumerate(view, at))
        if maker(node)[0].endswith("_v3"):
            new[at + 6] = Global("torch", dtype)
        return _with_arguments(node, new)

    def _arrays(self) -> dict[int, Node]:
        """The NumPy arrays whose dtypes change. They were in the pickle, so fit in memory."""
        sites = [s for s in self._survey.sites if s.kind == "array" and s.slot in self._new]
        if not sites:
            return {}
        context, slots, made = self._checkpoint._context, vector(s.slot for s in sites), {}
        options = self._options.with_dtype("stored")._replace(progress=None, skip=False)
        wanted = self._graph.tensors, slots, lambda at: self._named(sites[at].slot)[0]
        for site, array in zip(sites, Request(context, options, *wanted).load(), strict=True):
            dtypes = site.tensor.dtype, self._new[site.slot]
            values, overflowed = converted(context.backend, array.reshape(-1), *dtypes)
            made[id(site.node)] = saved_array(values, array.shape, site.node)
            self._overflowed.update([site.slot] * overflowed)
        return made

    def _cargo(self) -> Cargo:
        runs, tensors = self._storages.runs, self._graph.tensors
        slots, spans = vector(r.uses[0].site.slot for r in runs), [r.view for r in runs if r.view]
        viewed = vector(run.view is not None for run in runs) > 0
        made = tensors.viewing(slots[viewed], spans)
        slots[viewed] = np.arange(len(spans))
        slots[~viewed] += len(spans)
        made = made if viewed.all() else joined([made, tensors])
        boxes = Boxes.at(0 * made.shape[:, slots], made.shape[:, slots], made.ndim[slots])
        # A quantized storage is copied as the integers that it holds.
        kinds = (DTYPES[run.dtype] for run in runs)
        dtype = vector(CODES[d.carrier if d.kind == "quantized" else d.name] for d in kinds)
        return Cargo(made, slots, boxes, dtype, [len(runs)])

    def write(
        self, draft: Draft, staging: ExitStack, executor: Executor | None
    ) -> tuple[Draft, Staged]:
        """Stage the file. Damage shows only on reading, so to skip it is to start over."""
        with Progress(self._options.progress, sum(self._storages.sizes), "Rewriting") as progress:
            while True:
                stage, runs = partial(self._output.stage, draft, staging), self._storages.runs
                job = self._checkpoint, self._options, self._cargo()
                staged, faults, overflowed = carry(*job, stage, executor, progress)
                if not faults:
                    self._overflowed.update(u.site.slot for at in overflowed for u in runs[at].uses)
                    return draft, staged
                staging.close()
                self._leave_out({u.site.slot: faults[at] for at in faults for u in runs[at].uses})
                draft = self.draft(self._output)

    def warn(self) -> None:
        label = self._checkpoint.source
        self._omissions.warn(label)
        found = {name: at for at in sorted(self._overflowed) for name in self._named(at)}
        codes = vector(CODES[self._new[slot]] for slot in found.values())
        warn_of_overflow(label, list(found), codes, np.ones(len(found), bool))
        if kept := dict.fromkeys(name for slot in self._refused for name in self._named(slot)):
            warn(
                f"{label}: dtype leaves {listing(kept)} as stored, since the code that loads a "
                "quantized layer, a tensor subclass or a storage relies on its dtypes, and NumPy "
                "has no bfloat16; pthrs.convert converts them all"
            )


def _with_arguments(call: Call, new: dict[int, Node]) -> Call:
    """A tensor's call, with other arguments for its maker."""
    made, old = copy(call), maker(call)[1]
    args = tuple(new.get(at, arg) for at, arg in enumerate(old))
    made.args = args if old is call.args else (*call.args[:2], args, *call.args[3:])
    return made
