"""Moved to `_table/names.py`."""

from ..._table.names import Attribute, Fork, Leaf, Named, name_leaves  # FORWARD

__all__ = ["Attribute", "Fork", "Leaf", "Named", "name_leaves"]
