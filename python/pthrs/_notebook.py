"""A checkpoint as an HTML table, of bounded size, in which text from the file is only text."""

from collections.abc import Mapping
from html import escape
from itertools import islice

from ._base.errors import printable
from ._table.info import TensorInfo

_ROWS = 50
_LONGEST_CELL = 200
_LEFT = 'style="text-align: left"'


def _code(text: str) -> str:
    # Notebooks typeset what lies between dollar signs, but not inside this element.
    clipped = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return f"<code>{escape(printable(clipped))}</code>" if text else ""


def _row(tensor: TensorInfo) -> str:
    note = tensor.problem or ("" if tensor.alias_of is None else f"tied to {tensor.alias_of}")
    cells = tensor.name, str(list(tensor.shape)), tensor.dtype, tensor.device, note
    return "<tr>" + "".join(f"<td {_LEFT}>{_code(cell)}</td>" for cell in cells) + "</tr>"


def table(source: str, format: str, tensors: Mapping[str, TensorInfo]) -> str:
    """Return the HTML for a checkpoint's first tensors, under a line that describes it."""
    count = len(tensors)
    header = "".join(f"<th {_LEFT}>{h}</th>" for h in ("name", "shape", "dtype", "device", "note"))
    rows = [_row(tensors[name]) for name in islice(tensors, _ROWS)]
    if count > _ROWS:
        rest = f"and {count - _ROWS:,} more, which <code>.tensors</code> lists"
        rows.append(f'<tr><td colspan="5" {_LEFT}>{rest}</td></tr>')
    noun = "tensor" if count == 1 else "tensors"
    title = f"{_code(source)}: {escape(format)}, {count:,} {noun}"
    return (
        f"<div><p>{title}</p>"
        f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(rows)}</tbody></table></div>"
    )
