"""The weights that transformers ties again on loading, which safetensors need not repeat.

Only a model's class knows all of its ties. Leaving out one that it does not tie would load as
random values, so this goes by the usual names, and anything else is written under each of its own.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..._checkpoint import BaseCheckpoint
from .. import layout

_EMBEDDING = re.compile(
    r"(?:^|\.)(shared|embed_tokens|word_embeddings?|wte|embed_in|(tok_)?embeddings)\.weight\Z"
)
_HEAD = re.compile(
    r"(?:^|\.)((generator_)?lm_head|(lm_head|predictions)\.decoder|vocab_projector|proj_out"
    r"|output_projection|embed_out)\.weight\Z"
)
_STACK = re.compile(r"(encoder|decoder)\.embed_tokens\.weight\Z")
_BIAS = re.compile(r"(?<=lm_head\.)decoder\.bias\Z|(?<=predictions\.)decoder\.bias\Z")
# A model has few. The bound keeps a crafted one from asking for every pair to be compared.
_MOST_CANDIDATES = 16


def repeated(
    checkpoint: BaseCheckpoint[Any], dtypes: Mapping[str, str | None], declared: bool
) -> list[str]:
    """The names to leave out, of those to be written, each with the dtype asked for it.

    Two names for one tensor show a tie. Equal values do so only if the config has `declared` it.
    """
    embeddings, heads = (list(filter(kind.search, dtypes)) for kind in (_EMBEDDING, _HEAD))
    if len(embeddings) > _MOST_CANDIDATES or len(heads) > _MOST_CANDIDATES:
        return []
    tensors = checkpoint.tensors

    def shared(name: str, other: str) -> bool:
        first, second = (tensors[each].alias_of or each for each in (name, other))
        return first == second and dtypes[name] == dtypes[other]

    def same(name: str, other: str) -> bool:
        if other not in dtypes or dtypes[name] != dtypes[other]:
            return False
        return shared(name, other) or (declared and _equal(checkpoint, name, other))

    found = [n for n in embeddings if _STACK.search(n) and same(n, _STACK.sub("shared.weight", n))]
    kept = [name for name in embeddings if name not in found]
    for head in heads:
        fitting = [name for name in kept if tensors[name].shape == tensors[head].shape]
        if any(shared(head, name) for name in fitting) or (
            fitting and all(same(head, name) for name in fitting)
        ):
            bias = head.removesuffix("weight") + "bias"
            tied = bias in dtypes and _BIAS.search(bias) and same(bias, _BIAS.sub("bias", bias))
            found += [head, bias] if tied else [head]
    return found


def _equal(checkpoint: BaseCheckpoint[Any], name: str, other: str) -> bool:
    """Whether two tensors have the same bits, read a few rows at a time."""
    first, second = checkpoint.tensors[name], checkpoint.tensors[other]
    if first.problem or second.problem or not (first.shape and first.nbytes):
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if (step := layout.CHUNK_BYTES * first.shape[0] // first.nbytes) == 0:
        return False
    return all(
        checkpoint.read(name, index=rows).tobytes() == checkpoint.read(other, index=rows).tobytes()
        for rows in (slice(start, start + step) for start in range(0, first.shape[0], step))
    )
