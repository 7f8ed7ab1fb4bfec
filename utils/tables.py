"""Formats tables and counts for the terminal and for spreadsheets."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@")


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format rows of equal length as text, with the first column aligned left and the others right."""
    text_rows = [[str(cell) for cell in row] for row in rows]
    column_widths = [max(map(_get_display_width, column)) for column in zip(*text_rows, strict=True)]
    lines = []
    for row in text_rows:
        cells = []
        for column_index, cell in enumerate(row):
            padding = " " * (column_widths[column_index] - _get_display_width(cell))
            cells.append(cell + padding if column_index == 0 else padding + cell)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def format_count(count: int, noun: str) -> str:
    """Return `1 frame` or `2 frames`, for a `noun` with a regular plural."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
