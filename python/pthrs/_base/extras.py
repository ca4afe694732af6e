"""Optional dependencies, imported when first used."""

import importlib
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import an optional module, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in the pthrs checkout',
            name=package,
        ) from None
