"""Finds the names of a table's columns: in its first row, in a comment, or from the caller."""

import re
from collections.abc import Sequence

from .columns import is_code, is_number, looks_numeric, truth
from .layout import SPACES, Row, Table, split_line

_NO_NAMES = re.compile(r"[\W_]*|(\s*(\[[^\]]*\]|\([^)]*\))[\s,;]*)+")
"""A ruled line, or units in brackets."""
_REMARK = re.compile(r".*=.*|.*:|[(\[].*|\d+([-/:.]\d+)+")
"""A word that shows a comment to be no header: a setting, a lead-in, a unit, or a date."""


def name_columns(table: Table, given: Sequence[str] | None) -> tuple[dict[int, str], list[Row]]:
    """The names by position, and the rows of values."""
    if not table.rows:
        raise ValueError("it has no header, or no rows. Name the parameters on its first line.")
    if given is None:
        (line, header), rows = _find_header(table)
        origin = f'The header is taken to be line {line}; put "# " before a title.'
    else:
        header = list(given)
        rows = table.rows[1:] if table.rows[0][1] == header else table.rows
        origin = f"names= gives {len(header)} names."
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}. Rename one.")
    if not rows:
        raise ValueError("it has a header and no rows. Give each member a row.")
    if rows[-1][1][0].lower().rstrip(":") in ("total", "totals", "sum"):
        raise ValueError(f"line {rows[-1][0]} looks like a row of totals. Delete or rename it.")
    names = {n: name for n, name in enumerate(header) if name}
    for position, (line, cells) in enumerate(rows):
        if table.separator == SPACES and len(cells) != len(header):
            # With no separators, nothing tells which cell is the missing or the extra one.
            raise ValueError(
                f"line {line} has {len(cells)} values for {len(header)} names. Give each column "
                f"one name and one value, and quote those that hold a space. {origin}"
            )
        for n, cell in enumerate(cells):
            row_number = n == 0 and cell in (str(position), str(position + 1))  # from pandas or R
            if cell and n not in names and not row_number:
                raise ValueError(
                    f"line {line} has {cell!r} in column {n + 1}, which has no name. Name it, or "
                    f"quote cells that hold the separator. {origin}"
                )
    return names, rows


def _find_header(table: Table) -> tuple[Row, list[Row]]:
    first, *rest = table.rows
    comment = _header_in_comments(table)
    if value := _value_in(first[1], rest):
        if comment:
            return comment, table.rows
        raise ValueError(
            f"the header has the {'number' if truth(value) is None else 'logical'} {value}, so "
            f"line {first[0]} is a row of values. Name all {len(first[1])} columns on the line "
            "above it, with quotes around a name that holds a space, or pass names=[...]."
        )
    only_text = not any(is_number(c) or truth(c) is not None for _, cells in rest for c in cells)
    if comment and only_text:
        if not dict(table.comments)[comment[0]].lstrip("#%").startswith(" "):
            return comment, table.rows
        if table.separator == SPACES:
            raise ValueError(
                f"all of it is text, so line {comment[0]} or line {first[0]} could be the header. "
                "Delete the comment, or pass names=[...]."
            )
    return first, rest


def _value_in(cells: list[str], below: list[Row]) -> str | None:
    """A cell that cannot be a name. T can be one, and so can 01 beside other names."""
    filled = list(filter(None, cells))
    if all(map(looks_numeric, filled)):
        return next(iter(filled), None)
    for n, cell in enumerate(cells):
        if is_number(cell) and not is_code(cell):
            return cell
        column = [cell, *(row[n] for _, row in below if n < len(row))]
        if all(map(is_code, column)) or all(truth(text) is not None for text in column):
            return cell
    return None


def _header_in_comments(table: Table) -> Row | None:
    """The last comment above the rows that has words, if it has one for each column."""
    width = max(n for n, cell in enumerate(table.rows[0][1], 1) if cell or n == 1)
    for line, comment in reversed(table.comments):
        text = comment.lstrip("#%").strip().rstrip(",;")
        if _NO_NAMES.fullmatch(text):
            continue
        separator = next((mark for mark in (table.separator, ",") if mark in text.strip()), SPACES)
        if table.separator == SPACES and ", " in text:
            separator = ","
        cells = split_line(text, separator)
        if len(cells) != width or not any(map(is_number, cells)):  # or it is a disabled row
            named = all(cell and not _REMARK.fullmatch(cell) for cell in cells)
            return (line, cells) if len(cells) == width and named else None
    return None
