"""Read PyTorch checkpoints into NumPy arrays, without torch and without running anything."""

from ._api import build_info, load, load_object, members, open
from ._checkpoint import Checkpoint
from ._errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    LimitError,
    NotACheckpointError,
    UnsupportedError,
)
from ._info import TensorInfo
from ._limits import Limits
from ._objects import Global, Object
from ._sparse import SparseTensor
from ._version import VERSION as __version__

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "Global",
    "LimitError",
    "Limits",
    "NotACheckpointError",
    "Object",
    "SparseTensor",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "build_info",
    "load",
    "load_object",
    "members",
    "open",
]
