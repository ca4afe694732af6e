"""`map_location`: which device each storage goes to."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.serialization import default_restore_location

MapLocation: TypeAlias = (
    str | torch.device | Mapping[str, str | torch.device] | Callable[[Any, str], Any] | None
)


class Placer:
    """Moves storages as `torch.load` does, through the devices that torch has registered.

    Attributes:
        all_meta: Everything goes to the meta device, so nothing need be read.
    """

    def __init__(self, map_location: MapLocation) -> None:
        if isinstance(map_location, str | torch.device):
            map_location = str(map_location)
        elif not (isinstance(map_location, Mapping | None) or callable(map_location)):
            raise TypeError(
                f"map_location must be a device, a dict or a callable, not {map_location!r}"
            )
        self._given, self.all_meta = map_location, map_location == "meta"

    def place(self, storage: torch.UntypedStorage, saved: str) -> torch.UntypedStorage:
        """A storage in memory, moved to where those saved from this location belong."""
        given, placed = self._given, None
        if isinstance(given, str):
            saved = given
        elif isinstance(given, Mapping):
            saved = str(given.get(saved, saved))
        elif callable(given):
            placed = given(storage, saved)
        if placed is None:
            placed = default_restore_location(storage, saved)
        if not isinstance(placed, torch.UntypedStorage) or placed.nbytes() < storage.nbytes():
            kind = type(placed).__name__
            raise TypeError(f"map_location must return None or the storage moved, not this {kind}")
        return placed
