"""The two backends, and the choice between them."""

import importlib
import os
from functools import cache
from typing import cast

from .protocol import Backend

_MODULES = {"rust": ".rust", "python": ".python"}


def choose(name: str | None) -> Backend:
    """Return the named backend, else that of `PTHRS_BACKEND`, else the fastest one installed."""
    setting = "backend" if name is not None else "PTHRS_BACKEND"
    if name is None:
        name = os.environ.get("PTHRS_BACKEND") or None
    if name is None:
        return _best()
    if name not in _MODULES:
        raise ValueError(f"{setting} must be 'rust' or 'python', not {name!r}")
    try:
        return _imported(name)
    except ImportError as error:
        raise ImportError(
            f"the {name} backend is not available ({error}); "
            "reinstall pthrs with a Rust toolchain, or use backend='python'"
        ) from error


@cache
def _best() -> Backend:
    try:
        return _imported("rust")
    except ImportError:
        return _imported("python")


@cache
def _imported(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name], __package__))
