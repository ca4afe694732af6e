"""FORWARD: these are in `names`, and `require_whole` is the package's."""

from . import require_whole
from .names import latest_tag, matching, probed, series

__all__ = ["latest_tag", "matching", "probed", "require_whole", "series"]
