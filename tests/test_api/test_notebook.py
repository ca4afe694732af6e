"""A checkpoint in a notebook: its table, and the completion of its keys."""

from xml.etree import ElementTree

import numpy as np
import pytest

import pthrs
from support import fixtures, forge

pytestmark = pytest.mark.usefixtures("backend")


def rows(page):
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def test_the_table_reads_no_tensor_and_outlives_the_source():
    values = fixtures.expected("model.pth")
    damaged = forge.flipped(fixtures.data("model.pth"), values["embed.weight"].tobytes())
    with pthrs.open(damaged) as checkpoint:
        assert checkpoint._ipython_key_completions_() == list(values)
    header, *body = rows(ElementTree.fromstring(checkpoint._repr_html_()))
    assert header == ["name", "shape", "dtype", "device", "note"]
    assert [row[:2] for row in body] == [[name, str(list(a.shape))] for name, a in values.items()]
    assert body[-1][2:] == ["float32", "cpu", "tied to embed.weight"]


def test_a_files_text_stays_text(tmp_path):
    markup, tensor = "</code><img src=x onerror=f()>&amp;$x$", forge.tensor([1], device="<b>")
    (path := tmp_path / "a&b.pt").write_bytes(
        forge.checkpoint({markup: tensor, "\x1b\u202e\n": tensor})
    )
    with pthrs.open(path) as checkpoint:
        page = ElementTree.fromstring(checkpoint._repr_html_())
        assert checkpoint._ipython_key_completions_() == [markup]
    assert rows(page)[1:] == [
        [markup, "[1]", "int64", "<b>", ""],
        [r"\x1b\u202e\n", "[1]", "int64", "<b>", f"tied to {markup}"],
    ]
    assert markup in [code.text for code in page.iter("code")]


def test_the_table_is_bounded():
    tensor = forge.tensor(np.ones(1))
    data = forge.checkpoint({"x" * 2000 + str(at): tensor for at in range(300)})
    html = pthrs.open(data)._repr_html_()
    assert len(html) < 50_000
    assert rows(ElementTree.fromstring(html))[-1] == ["and 250 more, which .tensors lists"]
