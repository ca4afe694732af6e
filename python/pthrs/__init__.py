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
from ._model.info import TensorInfo
from ._model.nodes import Global
from ._structure.objects import Object
from ._structure.sparse import SparseTensor


def _public(value: object) -> object:
    """Have pickles name it by its public path."""
    value.__module__ = __name__
    return value


if _TYPE_CHECKING:
    from ._write.converting import convert
    from ._write.plan import Piece
    from ._write.policies import MaxShardSize, ShardByDevice
    from ._write.rewriting import rewrite
    from ._write.saving import save
    from ._write.saving_objects import save_object
else:
    # Imported when first used, so that a program that only reads starts sooner.
    _WRITING = {
        "MaxShardSize": "policies",
        "Piece": "plan",
        "ShardByDevice": "policies",
        "convert": "converting",
        "rewrite": "rewriting",
        "save": "saving",
        "save_object": "saving_objects",
    }

    def __getattr__(name: str) -> object:
        if name not in _WRITING:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"._write.{_WRITING[name]}", __name__)
        return globals().setdefault(name, _public(getattr(module, name)))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_WRITING})


_released.install()

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "Global",
    "LimitError",
    "Limits",
    "MaxShardSize",
    "NotACheckpointError",
    "Object",
    "Piece",
    "ShardByDevice",
    "SparseTensor",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "build_info",
    "convert",
    "load",
    "load_object",
    "members",
    "open",
    "rewrite",
    "save",
    "save_object",
]
for _name in globals().keys() & set(__all__) - {"__version__"}:
    _public(globals()[_name])
