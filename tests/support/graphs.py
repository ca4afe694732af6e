"""The lossless graph, as plain values that can be compared."""

import pthrs
from pthrs._graph.nodes import Call, Dict, Set, Sparse
from pthrs._table.lossless import lossless
from pthrs._table.records import INLINE


def graph_of(source, **keywords):
    with pthrs.open(source, **keywords) as checkpoint:
        return lossless(checkpoint._catalogue.table)


def transcript(source, **keywords):
    """Every fact in a source's graph. Nodes and records are numbered as they are met."""
    graph, numbers, records, met = graph_of(source, **keywords), {}, {}, []

    def mention(node):
        holder = type(node) in (Call, Dict, Set, Sparse, list) or (type(node) is tuple and node)
        if not holder and graph.slot(node) is None:
            return type(node).__name__, hex(node) if type(node) is int else repr(node)
        if id(node) not in numbers:
            numbers[id(node)] = len(met)
            met.append(node)
        return numbers[id(node)]

    def each(nodes):
        return list(map(mention, nodes))

    def stored(slot):
        tensor = graph.tensors.tensor(slot)
        facts = [tensor[1:5], bool(graph.storages[slot]), slot < graph.named]
        if tensor.problem:
            return [*facts, tensor.problem.kind]
        record, number = tensor.view.record, int(graph.tensors.record[slot])
        # Bytes from the pickle are kept in another way by each backend.
        place = record.size if record.header == INLINE else record[1:]
        return [*facts, records.setdefault(number, len(records)), place, tensor.view[1:]]

    def line(node):
        if type(node) is Call:
            parts = [node.function, node.args, node.meaning], node.items, node.entries, node.states
            return ["call", node.opcode, node.keywords, *map(each, parts)]
        if type(node) is Dict:
            return ["dict", each(node.entries)]
        if type(node) is Set:
            return ["set", node.frozen, each(node.items)]
        if type(node) is Sparse:
            return [node.layout, node.shape, [(name, mention(part)) for name, part in node.parts]]
        if type(node) in (list, tuple):
            return [type(node).__name__, each(node)]
        return stored(graph.slot(node))

    tops = each([graph.root, graph.constants, *graph.effects])
    return [graph.protocol, tops, *map(line, met), len(graph.tensors), graph.named]
