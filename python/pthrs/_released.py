"""Private paths that pickles made with earlier releases name, and where those things are now."""

import importlib
import sys
from types import ModuleType

_MOVED = {"_info": "_table.info", "_limits": "_base.limits", "_objects": "_graph.nodes"}
_MOVED |= {
    "_writing": "_write",
    "_writing.converting": "_write.api",
    "_writing.saving": "_write.api",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        moved = _MOVED[self.__name__.removeprefix("pthrs.")]
        return getattr(importlib.import_module(f"pthrs.{moved}"), name)


def install() -> None:
    sys.modules.update({f"pthrs.{old}": _Moved(f"pthrs.{old}") for old in _MOVED})
