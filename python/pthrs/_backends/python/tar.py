from ..._io.tar import BLOCK, Member, damaged, decimal, members, number  # FORWARD

__all__ = ["BLOCK", "Member", "damaged", "decimal", "members", "number"]
