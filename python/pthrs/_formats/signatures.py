"""FORWARD: see `_io.magic`."""

from .._io.magic import PICKLE_PROTOCOLS as PROTOCOLS
from .._io.magic import SNIFF_BYTES as HEAD
from .._io.magic import ZIP as ZIP_MAGIC
from .._io.magic import is_safetensors
from .._io.magic import is_torch as is_torchs

__all__ = ["HEAD", "PROTOCOLS", "ZIP_MAGIC", "is_safetensors", "is_torchs"]
