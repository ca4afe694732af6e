"""The weights that transformers ties again on loading, which safetensors need not repeat.

Only a model's class knows all of its ties. Leaving out one that it does not tie would load as
random values, so this goes by the usual names, and anything else is written under each of its own.
"""

import re
from collections.abc import Mapping

from .._catalogue import Catalogue
from .._loading import load_tensors
from .._read.options import read_options
from . import copying

_EMBEDDING = re.compile(
    r"(?:^|\.)(shared|embed_tokens|word_embeddings?|wte|embed_in|(tok_)?embeddings)\.weight\Z"
)
_HEAD = re.compile(
    r"(?:^|\.)((generator_)?lm_head|(lm_head|predictions)\.decoder|vocab_projector|proj_out"
    r"|output_projection|embed_out)\.weight\Z"
)
# An encoder's or a decoder's own name for the embedding that they share.
_STACK_EMBEDDING = re.compile(r"(encoder|decoder)\.embed_tokens\.weight\Z")
_DECODER_BIAS = re.compile(r"(?<=lm_head\.)decoder\.bias\Z|(?<=predictions\.)decoder\.bias\Z")
# A model has few. The bound keeps a crafted one from asking for every pair to be compared.
_MOST_CANDIDATES = 16


def repeated_weights(
    catalogue: Catalogue, names: Mapping[str, str], dtypes: Mapping[str, str]
) -> frozenset[str]:
    """Return the tensors that only repeat an embedding, in a model that is known to tie them.

    Args:
        names: For each tensor to write, its name in the catalogue and then in the output.
        dtypes: The dtype that each will have. This and the result go by names in the catalogue.
    """
    old_names = {new: old for old, new in names.items() if old in dtypes}
    embeddings = list(filter(_EMBEDDING.search, old_names))
    heads = list(filter(_HEAD.search, old_names))
    if max(len(embeddings), len(heads)) > _MOST_CANDIDATES:
        return frozenset()

    def is_alias(name: str, other: str) -> bool:
        first, second = catalogue[old_names[name]], catalogue[old_names[other]]
        return (first.alias_of or first.name) == (second.alias_of or second.name)

    def repeats(name: str, other: str) -> bool:
        if other not in old_names or dtypes[old_names[name]] != dtypes[old_names[other]]:
            return False
        return is_alias(name, other) or _have_same_bits(
            catalogue, old_names[name], old_names[other]
        )

    repeated = [
        name
        for name in filter(_STACK_EMBEDDING.search, embeddings)
        if repeats(name, _STACK_EMBEDDING.sub("shared.weight", name))
    ]
    for head in heads:
        shape = catalogue[old_names[head]].shape
        fitting = [
            name
            for name in embeddings
            if name not in repeated and catalogue[old_names[name]].shape == shape
        ]
        # Equal values do not say which of several embeddings the head is tied to.
        tied_to = [name for name in fitting if is_alias(head, name)][:1] or fitting
        if tied_to and all(repeats(head, name) for name in tied_to):
            repeated.append(head)
            bias = head.removesuffix("weight") + "bias"
            is_decoder_bias = bias in old_names and _DECODER_BIAS.search(bias)
            if is_decoder_bias and repeats(bias, _DECODER_BIAS.sub("bias", bias)):
                repeated.append(bias)
    return frozenset(old_names[name] for name in repeated)


def is_head(name: str) -> bool:
    """Return whether transformers may fill a tensor of this name from an embedding."""
    return any(pattern.search(name) for pattern in (_HEAD, _STACK_EMBEDDING, _DECODER_BIAS))


def _have_same_bits(catalogue: Catalogue, name: str, other: str) -> bool:
    """Return whether two tensors are equal, reading a few rows at a time."""
    first, second = catalogue[name], catalogue[other]
    if first.problem or second.problem or not (first.shape and first.nbytes):
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    row_count = max(copying.CHUNK_BYTES * first.shape[0] // first.nbytes, 1)
    # Whichever of them is written has its CRC checked then.
    options = read_options(dtype="stored", verify=False)._replace(raw=True)
    for start in range(0, first.shape[0], row_count):
        index = dict.fromkeys((name, other), slice(start, start + row_count))
        rows = load_tensors(catalogue, options, names=[name, other], index=index)
        if rows[name].tobytes() != rows[other].tobytes():
            return False
    return True
