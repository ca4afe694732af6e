"""Read PyTorch checkpoints into NumPy arrays, without torch and without running anything."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _released
from ._api import build_info, load, load_object, members, open
from ._base.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    LimitError,
    NotACheckpointError,
    UnsupportedError,
)
from ._base.limits import Limits
from ._base.version import VERSION as __version__
from ._checkpoint import Checkpoint
from ._graph.nodes import Global
from ._table.info import TensorInfo
from ._values.objects import Object
from ._values.sparse import SparseTensor


def _public(value: object) -> object:
    """Make pickles name a class or function by its public path, and return it."""
    value.__module__ = __name__
    return value


if _TYPE_CHECKING:
    from ._inspect.check.inputs import check
    from ._inspect.diff import diff
    from ._inspect.results import CheckResult, DiffResult, StatsResult
    from ._inspect.stats import stats
    from ._write.api import convert, rewrite, save, save_object
    from ._write.sharding import MaxShardSize, Piece, ShardByDevice
else:
    # Imported when first used, so that a program that only reads starts sooner.
    _LAZY = {
        "CheckResult": "_inspect.results",
        "DiffResult": "_inspect.results",
        "StatsResult": "_inspect.results",
        "check": "_inspect.check.inputs",
        "diff": "_inspect.diff",
        "stats": "_inspect.stats",
        "MaxShardSize": "_write.sharding",
        "Piece": "_write.sharding",
        "ShardByDevice": "_write.sharding",
        "convert": "_write.api",
        "rewrite": "_write.api",
        "save": "_write.api",
        "save_object": "_write.api",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f".{_LAZY[name]}", __name__)
        value = globals()[name] = _public(getattr(module, name))
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


_released.install()

__all__ = [
    "CheckResult",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "DiffResult",
    "Global",
    "LimitError",
    "Limits",
    "MaxShardSize",
    "NotACheckpointError",
    "Object",
    "Piece",
    "ShardByDevice",
    "SparseTensor",
    "StatsResult",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "build_info",
    "check",
    "convert",
    "diff",
    "load",
    "load_object",
    "members",
    "open",
    "rewrite",
    "save",
    "save_object",
    "stats",
]
for _name in __all__:
    if callable(globals().get(_name)):
        _public(globals()[_name])
