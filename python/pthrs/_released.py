"""Private paths that the pickles of earlier releases name, and where those things are now.

Later releases name only public paths, so this table does not grow.
"""

import sys
from operator import attrgetter
from types import ModuleType

#: For each module that is gone, the names that it had, each with its path in `pthrs` now.
_PUBLIC_PATHS = {
    "pthrs._info": {
        "TensorInfo": "TensorInfo",
        "PieceInfo": "TensorInfo.PieceInfo",
        "Quantization": "TensorInfo.Quantization",
    },
    "pthrs._limits": {"Limits": "Limits"},
    "pthrs._objects": {"Global": "Global"},
    "pthrs._writing": {},
    "pthrs._writing.converting": {"convert": "convert"},
    "pthrs._writing.saving": {"save": "save"},
}


class _FormerModule(ModuleType):
    """Stands in `sys.modules` for a module that is gone. It imports nothing until it is asked."""

    def __getattr__(self, name: str) -> object:
        path = _PUBLIC_PATHS[self.__name__].get(name)
        if path is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return attrgetter(path)(sys.modules["pthrs"])


def install() -> None:
    """Let `pickle` find the former modules."""
    for name in _PUBLIC_PATHS:
        sys.modules[name] = _FormerModule(name)
