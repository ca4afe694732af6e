"""A checkpoint that another process was sent, opened there once however many tasks need it."""

import pickle
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

_CHECKPOINTS_KEPT = 4


@lru_cache(_CHECKPOINTS_KEPT)
def reopened(opening: Hashable, pickled: bytes) -> Any:
    """`opening` is a token that a later opening of the same path does not share."""
    return pickle.loads(pickled)
