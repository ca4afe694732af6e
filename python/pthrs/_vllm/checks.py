"""The ways in which a server could start with other weights than its user meant."""

import glob
import os
from collections import Counter
from itertools import chain
from typing import Any

import torch

from .._base.errors import UnsupportedError, listing, quote, warn
from .._notices import flat_part, way_to_whole
from .._table.table import SHARDING_INFO
from ..torch import Checkpoint

_ROWS_COMPARED = 64


def _is_part(checkpoint: Checkpoint) -> bool:
    catalogue = checkpoint._catalogue
    notes = catalogue.under_root(catalogue.table.notes())
    partial = catalogue.columns(catalogue.names()).partial.any()
    return bool(partial or flat_part(catalogue) or any(note.kind == "part" for note in notes))


def may_be_part(checkpoint: Checkpoint) -> bool:
    """Whether a file's tensors need the rest of its folder. Saved offsets do not tell."""
    return SHARDING_INFO in checkpoint.metadata or _is_part(checkpoint)


def require_whole(checkpoint: Checkpoint) -> None:
    if _is_part(checkpoint):
        advice = way_to_whole(checkpoint._catalogue)
        raise UnsupportedError(f"{checkpoint.source}: it holds only one rank's part; {advice}")


def warn_of_repeats(checkpoints: list[Checkpoint]) -> None:
    counts = Counter(chain.from_iterable(checkpoints))
    if repeated := [name for name, count in counts.items() if count > 1]:
        files = listing(os.path.basename(c.source) for c in checkpoints if repeated[0] in c)
        warn(f"{files} each hold {listing(repeated)}, and the last wins; choose with member")


def warn_of_other_files(folder: str, chosen: list[str]) -> None:
    """Say which safetensors files an index leaves out."""
    names = set(map(os.path.basename, chosen))
    # Mistral publishes each model twice in one folder.
    found = glob.glob("*.safetensors", root_dir=folder)
    left = sorted(name for name in found if name not in names and not _is_mistrals(name))
    if left and not any(map(_is_mistrals, names)):
        warn(f"{folder}: left out files that the index does not name: {listing(left)}")


def _is_mistrals(name: str) -> bool:
    return name.startswith("consolidated")


def warn_of_untied_head(checkpoints: list[Checkpoint]) -> None:
    """For a model that ties its head to its embedding, and so passes over the head's weights.

    vLLM unties them if the model's own safetensors files have a head, but sees no other file.
    """
    found = {name: (each, each.tensors[name]) for each in checkpoints for name in each}

    def some_rows(name: str) -> torch.Tensor:
        checkpoint, info = found[name]
        return checkpoint.read(name, index=slice(None, None, info.shape[0] // _ROWS_COMPARED + 1))

    for head in [name for name in found if name.endswith("lm_head.weight")]:
        checkpoint, info = found[head]
        alike = [n for n, (_, i) in found.items() if i.shape == info.shape and n != head]
        if len(info.shape) == 2 and not any(some_rows(head).equal(some_rows(n)) for n in alike):
            warn(
                f"{checkpoint.source}: {quote(head)} differs from the embedding, to which the "
                "config ties it; to use it, set tie_word_embeddings to false in hf_overrides"
            )


def never_loaded(model: Any, loaded: set[str]) -> list[str]:
    """The weights and biases that got no values. Scales for the cache have defaults."""
    named = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(named[name]) for name in loaded & named.keys()}
    return [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in filled and parameter.numel() and name.endswith(("weight", "bias"))
    ]
