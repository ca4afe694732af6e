"""The form in which a value was saved, where `load_object` gives a plainer one.

A bfloat16 parameter loads as a float32 array, and a `deque` as a list. Each remembers its `Form`,
so that `save_object` can write it as it was. A value that the caller puts in its place has none.
"""

import weakref
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Self, SupportsIndex


class Form(NamedTuple):
    """What an array or a container was when it was saved.

    Pickles of an `Object` hold these fields, so new ones go last and have defaults.

    Attributes:
        kind: For an array or a sparse tensor: `"tensor"`, `"parameter"`, `"storage"` or
            `"ndarray"`. For a container: its class, or `"nested"` for a nested tensor's components.
        args: For a tensor: `requires_grad`, and for a sparse one whether it was coalesced.
            For a container: the arguments that make an empty one, or an array's shape.
        state: Its attributes.
        dtype: The stored dtype of an array that has another.
        subclass: The class of a tensor that had a subclass or attributes.
    """

    kind: str
    args: tuple[Any, ...] = ()
    state: Any = None
    dtype: str | None = None
    subclass: Any = None

    @property
    def requires_grad(self) -> bool:
        return bool(self.args and self.args[0])


#: The kind of a tensor whose attributes lead back to it. To remember those would keep it alive.
CYCLIC = "cyclic"


class SavedDict(dict[Any, Any]):
    """A dict that was saved as an `OrderedDict`, a `defaultdict` or a `Counter`."""

    __slots__ = ("form",)
    form: Form

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle as a plain one, so that unpickling needs nothing of this package."""
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self)()
        copy.update(deepcopy(dict(self), memo))
        _copy_form(self, copy, memo)
        return copy


class SavedList(list[Any]):
    """A list that was saved as a `deque`, a NumPy array of objects or a nested tensor."""

    __slots__ = ("form",)
    form: Form

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self)()
        copy.extend(deepcopy(list(self), memo))
        _copy_form(self, copy, memo)
        return copy


class SavedSize(tuple[int, ...]):
    """A tuple that was saved as a `torch.Size`."""

    __slots__ = ()
    form = Form("torch.Size")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


SAVED_CONTAINERS = (SavedDict, SavedList, SavedSize)


def _copy_form(original: Any, copy: Any, memo: dict[int, Any]) -> None:
    if (form := form_of(original)) is not None:
        copy.form = deepcopy(form, memo)


# Arrays take no attributes, and a subclass would spread to all that is computed from them. So
# their forms are kept here by id, each with the weak reference that removes it.
_forms: dict[int, tuple[Form, weakref.ref[Any]]] = {}


def remember(value: Any, form: Form) -> None:
    """Give an array, a sparse tensor or a `TensorInfo` a form, for as long as it lives."""
    remember_all([value], form)


def remember_all(values: Sequence[Any], form: Form) -> None:
    """Give each of these the same form, with no Python call for each."""
    keys = list(map(id, values))
    removers = map(partial, repeat(_forms.pop), keys)
    references = map(weakref.ref, values, removers)
    _forms.update(zip(keys, zip(repeat(form), references), strict=True))


def form_of(value: Any) -> Form | None:
    """Return the form that a value was saved in, unless it loaded as just that."""
    if type(value) in SAVED_CONTAINERS:
        return getattr(value, "form", None)
    entry = _forms.get(id(value))
    return entry[0] if entry else None
