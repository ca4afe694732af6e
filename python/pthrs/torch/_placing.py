"""`map_location`: which device each storage goes to."""

from collections.abc import Callable, Iterable, Mapping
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
        self._map_location = map_location
        self.all_meta = map_location == "meta"

    def device(self, saved: str) -> str:
        """Return where what was saved from a location goes, unless a callable moves it."""
        if isinstance(self._map_location, str):
            return self._map_location
        if isinstance(self._map_location, Mapping):
            return str(self._map_location.get(saved, saved))
        return saved

    def may_leave_host(self, locations: Iterable[str]) -> bool:
        """Return whether a storage saved from any of these locations may go to a device."""
        if callable(self._map_location):
            return True
        return any(self.device(saved) != "cpu" for saved in locations)

    def place(self, storage: torch.UntypedStorage, saved: str) -> torch.UntypedStorage:
        """Return a storage in memory, moved to where those saved from this location belong."""
        placed = self._map_location(storage, saved) if callable(self._map_location) else None
        if placed is None:
            placed = default_restore_location(storage, self.device(saved))
        if not isinstance(placed, torch.UntypedStorage) or placed.nbytes() < storage.nbytes():
            kind = type(placed).__name__
            raise TypeError(f"map_location must return None or the storage moved, not this {kind}")
        return placed
