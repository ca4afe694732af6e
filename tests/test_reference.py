"""The reference shows every public name, and no other."""

import re
from pathlib import Path

import pytest

import pthrs

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"


def documented(page):
    """The names whose docstrings a page pulls in."""
    return sorted(re.findall(r"(?m)^::: (\S+)$", (REFERENCE / page).read_text("utf-8")))


def exported(module):
    return sorted(f"{module.__name__}.{name}" for name in module.__all__ if name[0] != "_")


def test_every_public_name_is_documented():
    assert documented("api.md") == exported(pthrs)


@pytest.mark.usefixtures("torch")
def test_every_public_name_for_torch_is_documented():
    import pthrs.torch

    assert documented("torch.md") == exported(pthrs.torch)
