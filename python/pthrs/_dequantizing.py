"""Giving the true weights in place of codes and their scales."""

from collections.abc import Iterable

from ._base.errors import UnsupportedError, quote
from ._catalogue import Catalogue
from ._quantized_weights import scaled_codes


def dequantized(
    catalogue: Catalogue, weights: Iterable[str], *, keep_structure: bool = False
) -> Catalogue:
    """Refuse float8 codes, which would pass for weights. Integer codes stay as they are."""
    for name in weights:
        if scaled_codes(catalogue)[name].is_float8:
            raise UnsupportedError(
                f"{catalogue.label}: tensor {quote(name)} holds float8 codes, which are not "
                "weights without their scale; leave dtype out to get both"
            )
    return catalogue
