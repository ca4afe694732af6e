"""Policies, which decide the pieces of tensors that go in each shard."""  # FORWARD

from .plan import Piece
from .policies import MaxShardSize, ShardByDevice

__all__ = ["MaxShardSize", "Piece", "ShardByDevice"]
