"""The policy that keeps each tensor in the shard that it came from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..._checkpoint import BaseCheckpoint
from ..._table.info import TensorInfo
from ..plan import Piece, Plan, whole


class AsSaved:
    description = "the source's shards"

    def __init__(self, checkpoint: BaseCheckpoint[Any]) -> None:
        catalogue = checkpoint._catalogue
        tensors, slots, _ = catalogue.columns(names := catalogue.names())
        self._files = dict(zip(names, tensors.file[slots].tolist(), strict=True))

    def __call__(self, tensors: Sequence[TensorInfo], cost: Callable[[Piece], int], /) -> Plan:
        shards = defaultdict(list)
        for tensor in tensors:
            shards[self._files.get(tensor.name, 0)].append(whole(tensor))
        return [shards[file] for file in sorted(shards)]
