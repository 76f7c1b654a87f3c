"""Text and HTML for the representations of results."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

MAX_TABLE_LENGTH = 40  # rows, and columns


def format_html_table(caption: str, columns: Mapping[str, Sequence[object] | np.ndarray]) -> str:
    """Return the first rows and columns. Neither the browser nor MathJax interprets a cell."""

    def format_row(tag: str, cells: Iterable[object]) -> str:
        texts = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    visible = {name: x[:MAX_TABLE_LENGTH] for name, x in list(columns.items())[:MAX_TABLE_LENGTH]}
    rows = [format_row("td", cells) for cells in zip(*visible.values(), strict=True)]
    row_count = len(next(iter(columns.values())))
    if max(row_count, len(columns)) > MAX_TABLE_LENGTH:
        caption += f"\n(the start of {row_count:,} rows and {len(columns):,} columns)"
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="text-align: left; white-space: pre-wrap">{escape(caption)}</caption>'
        f"<thead>{format_row('th', visible)}</thead><tbody>{''.join(rows)}</tbody></table>"
    )


def format_range(values: np.ndarray) -> str:
    return f"median {np.median(values):.6g}, from {values.min():.6g} to {values.max():.6g}"


def format_labeled_array(label: str, array: np.ndarray) -> str:
    """Return `label` followed by an abbreviated `array`, whose lines are aligned."""
    text = np.array2string(
        array, prefix=label, threshold=60, edgeitems=2, formatter={"float_kind": "{:.6g}".format}
    )
    return label + text.replace("\n\n", "\n")
