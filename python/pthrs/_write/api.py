"""The public writers."""  # FORWARD

from .converting import convert
from .rewriting import rewrite
from .saving import save
from .saving_objects import save_object

__all__ = ["convert", "rewrite", "save", "save_object"]
