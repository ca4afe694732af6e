"""`plain=True`: from any graph to one that `torch.load(weights_only=True)` accepts."""

from dataclasses import replace

from ..._graph.nodes import reachable
from ..._read.context import Context
from ..._table.lossless import Lossless
from ..._table.vectors import vector
from .job import Job
from .walk import Walk


def plain(graph: Lossless, context: Context, *, for_torch: bool = True) -> Lossless:
    """The graph with only plain values, and one warning of all that differs.

    A bare leaf in the result is an ordinary tensor. Unless it is `for_torch`, dtypes and devices
    are text too, and every tensor is a bare leaf.
    """
    job = Job(graph, context, for_torch)
    root, constants = Walk(job).run((graph.root, graph.constants))
    job.warn()
    used = set(map(id, reachable([root, constants])))
    kept = vector(at for at, leaf in enumerate(graph.leaves) if id(leaf) in used)
    leaves, slots = [graph.leaves[at] for at in kept.tolist()], graph.slots[kept]
    return replace(graph, root=root, constants=constants, leaves=leaves, slots=slots, effects=())
