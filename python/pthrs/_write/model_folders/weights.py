"""Which of a folder's files are a library's weights, and which of those to rewrite."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._formats import weight_names
from ..._formats.choice import choose
from ..._io.folders import is_index
from ..naming import Stem
from .config import Config
from .tree import Tree, parent_of

_PRECISION = re.compile(r"(b?f|fp|b?float|int|nf)\d|half", re.I)


class Weights(NamedTuple):
    """One model's weights in one variant.

    Attributes:
        entry: The file or index that its library starts from.
        family: The files with this stem: its own, and any in the format that is not read.
        named: The entry's name is not one of its library's.
    """

    below: str
    stem: Stem
    entry: str
    family: Sequence[str]
    named: bool = False

    @property
    def path(self) -> str:
        return self.below + self.entry

    @property
    def names_precision(self) -> bool:
        return _PRECISION.search(self.stem.variant or "") is not None


def find(tree: Tree, config_of: Callable[[str], Config]) -> list[Weights]:
    """All under a library's names, or failing that the folder's only checkpoint."""
    broken = defaultdict(list)
    for path in tree.passed:  # so that a broken link to weights is an error
        broken[parent_of(path)].append(path.rpartition("/")[2])
    found = [
        weights
        for below, names in tree.files.items()
        if not any(weight_names.is_never_weights(f"{step}/") for step in below.split("/")[:-1])
        for weights in _in_folder(below, names + broken[below], config_of)
    ]
    if not found and (choice := choose(tree.files[""])) and choice.kind == "loose":
        (entry, *others) = choice.files
        if not (others or weight_names.NUMBERED.search(entry)):
            return [Weights("", Stem(), entry, [entry], named=True)]
    return found


def _in_folder(below: str, names: list[str], config_of: Callable[[str], Config]) -> list[Weights]:
    families, found = defaultdict[Stem, list[str]](list), {}
    for name in names:
        if form := weight_names.own_form(name):
            families[Stem(form.library, form.variant)].append(name)
    for stem, family in families.items():
        if entry := next((e for e in weight_names.entry_points(*stem) if e in family), None):
            found[stem] = Weights(below, stem, entry, family)
    if any(name.endswith(".safetensors") or is_index(name) for name in names):
        own = config_of(below).weights_name
        if own and own in names and not (Stem() in found and found[Stem()].entry == own):
            found = {stem: weights for stem, weights in found.items() if weights.entry != own}
            family = list(dict.fromkeys([own, *families[Stem()]]))
            found[Stem()] = Weights(below, Stem(), own, family, named=True)
    return list(found.values())


def beside_default(found: Sequence[Weights]) -> set[str]:
    """The paths of the variants whose folder also has the weights that load by default."""
    defaults = {(each.below, each.stem.library) for each in found if not each.stem.variant}
    return {w.path for w in found if w.stem.variant and (w.below, w.stem.library) in defaults}


def of_variant(label: str, found: list[Weights], variant: str) -> list[Weights]:
    """Those that a pipeline loads when asked for a variant: that, wherever there is one."""
    having = {(each.below, each.stem.library) for each in found if each.stem.variant == variant}
    if not having:
        raise weight_names.no_variant(label, variant, [each.entry for each in found])
    return [
        each
        for each in found
        if each.stem.variant == (variant if (each.below, each.stem.library) in having else None)
    ]
