"""What the calls that made a tensor say of it, beyond its values."""

from typing import Literal, NamedTuple, TypeAlias

from .._graph import makers
from .._graph.makers import MakerCall
from .._graph.nodes import Call, Node, meaning

Kind: TypeAlias = Literal["tensor", "parameter", "storage", "ndarray"]


class Traits(NamedTuple):
    """The defaults are those of an ordinary tensor.

    Attributes:
        state: Its attributes, as a dict or as a dict and slots.
        subclass: The class that it was given, if any was named.
        is_coalesced: What a sparse tensor said of its indices, if it said.
    """

    kind: Kind = "tensor"
    requires_grad: bool = False
    state: Node = None
    subclass: Node = None
    is_coalesced: bool | None = None


ORDINARY = Traits()


def traits(node: Node) -> Traits:
    """Return the traits of a node that stands for a tensor, dense or not, or `ORDINARY`."""
    calls = list(makers.layers(node))
    if not calls:
        return ORDINARY
    made = [makers.maker_call(call) for call in calls]
    subclasses = (call.args[1] for call in calls if makers.is_subclass_call(call))
    found = Traits(
        kind=_kind(calls[-1], made),
        requires_grad=_requires_grad(calls[0], made[0]),
        state=makers.saved_attributes(node),
        subclass=next(subclasses, None),
        is_coalesced=_is_coalesced(made[-1]),
    )
    return ORDINARY if found == ORDINARY else found


def _kind(innermost: Call, made: list[MakerCall]) -> Kind:
    if any(each.kind == "parameter" or each.name.endswith(".Parameter") for each in made):
        return "parameter"
    if innermost.function is None:
        # The TAR format has persistent ids for tensors too, but those are no tuples.
        return "storage" if innermost.args and type(innermost.args[0]) is tuple else "tensor"
    if made[-1].kind in makers.ARRAY_KINDS:
        return "ndarray"
    if made[-1].kind == "storage" or made[-1].name.endswith("Storage"):
        return "storage"
    return "tensor"


def _requires_grad(call: Call, made: MakerCall) -> bool:
    if made.kind == "nested" and type(made.argument(0)) is Call:
        call = made.argument(0)
        made = makers.maker_call(call)
    flag = made.argument(made.maker.requires_grad) if made.maker else None
    if made.kind == "variable":
        # torch 0.x kept the flag in the state, in one of two layouts.
        if type(call.state) is tuple and len(call.state) in (3, 5):
            flag = call.state[3] if len(call.state) == 5 else call.state[0]
        elif len(made.args) < 2:
            flag = made.name.endswith(".Parameter")
    return type(flag) in (bool, int) and bool(flag)


def _is_coalesced(made: MakerCall) -> bool | None:
    data = meaning(made.argument(1)) if made.kind == "sparse" else None
    flag = data[3] if type(data) is tuple and len(data) == 4 else None
    return flag if type(flag) is bool else None
