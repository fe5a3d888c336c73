"""Finds what separates a table's columns, and cuts its lines into cells."""

import csv
import io
import re
from typing import NamedTuple

from .columns import is_number, truth

SPACES = " "
_MARKS = ("#", "%")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])(?!\S)")
_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?!\S)|(\#(?!\S).*)|(\S+)""")
"""A cell in either kind of quotes, a comment to the end of the line, or a bare cell."""

Row = tuple[int, list[str]]
"""The number of a line, and its cells."""


class Table(NamedTuple):
    separator: str
    comments: list[tuple[int, str]]
    """The comments above the first row, each with its # or %."""
    rows: list[Row]
    """The rows, which include the header unless that is among the comments."""
    labels: set[str]
    """The cells in double quotes, unless the table quotes numbers too."""


def split_table(text: str, named_csv: bool) -> Table:
    if "\0" in text:
        raise ValueError('it is not UTF-8 text. Save it as "CSV UTF-8".')
    lines = text.split("\n")
    # Between tabs a mark below the header is part of its cell, as in #1.
    tabbed = [line.strip(" ") for line in lines if "\t" in line.strip()]
    marked = any(line.startswith(_MARKS) and not _is_filler(line) for line in tabbed[1:])
    first = _first_row(lines, ",;\t" if marked else ",;")
    separator = _separator(lines[first:], named_csv, may_align=not marked)
    if separator == SPACES:
        rows = _split_at_spaces(lines, first)
    else:
        rows = _split_at(separator, lines, first)
    above = enumerate(map(str.strip, lines[:first]), 1)
    comments = [(n, line) for n, line in above if line.startswith(_MARKS)]
    quoted = {cell.strip() for cell in re.findall(r'"([^"\n]*)"', text)}
    return Table(separator, comments, rows, set() if any(map(is_number, quoted)) else quoted)


def split_line(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return [word[word.lastindex or 0] for word in _WORD.finditer(line) if not word[3]]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_filler(start: str) -> bool:
    """Whether a line is blank or a comment. A row may start with #1, or a spreadsheet's #N/A."""
    return start in ("", "#", "%", "sep=") or start.startswith(("# ", "##", "% ", "%%"))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(_MARKS) and not _SPREADSHEET_ERROR.match(line.lstrip())


def _first_row(lines: list[str], separators: str) -> int:
    """The index of the first row. With `separators`, a # or % is part of its cell, as in %RH."""
    filled = [n for n, line in enumerate(lines) if not _is_filler(line.strip(" \t,;"))]
    unmarked = next((n for n in filled if not _is_comment(lines[n])), None)
    for n in filled:
        used = [one for one in separators if one in lines[n]]
        if n == unmarked or any(unmarked is None or one in lines[unmarked] for one in used):
            return n
    raise ValueError("it has no header, or no rows. Name the parameters on its first line.")


def _separator(lines: list[str], named_csv: bool, may_align: bool) -> str:
    first = re.sub(r'"[^"]*"', '""', lines[0].strip())
    uncommented = first.partition(" # ")[0]
    if "," in uncommented and ";" in uncommented:
        if not any(is_number(cell.strip()) for cell in first.split(";")):
            raise ValueError(
                "its header has both commas and semicolons. Quote the names that hold one."
            )
        return ";"
    for mark in ",;":
        if mark in uncommented:
            return mark
    top, *rest = [cells for _, cells in _split_at_spaces(lines, 0)] or [[]]
    even = all(len(cells) == len(top) for cells in rest)
    if "\t" in first:
        # An editor's tabs align, and may be doubled or mixed with spaces. Text may hold a space.
        aligned = even and all(_is_value(cell) for cells in rest for cell in cells)
        return SPACES if aligned and may_align else "\t"
    # What is left may also be a single column, with spaces in its name or in its text.
    wide = [cells for cells in rest or [top] if len(cells) > 1]
    if len(top) < 2 or not wide:
        return SPACES if " # " in first or all(map(_is_value, top)) else ","
    if named_csv:
        # A label may end in a count, as "run 1" does, but hardly in a decimal.
        reals = any("." in cells[-1] and is_number(cells[-1]) for cells in wide)
        columns = even and (len(top) > 2 or reals)
        return SPACES if columns or any(_is_value(cells[0]) for cells in wide) else ","
    return SPACES if even or any(_is_value(cell) for cells in wide for cell in cells) else ","


def _is_value(cell: str) -> bool:
    return is_number(cell) or truth(cell) is not None


def _split_at_spaces(lines: list[str], first: int) -> list[Row]:
    rows: list[Row] = []
    for number, line in enumerate(lines[first:], first + 1):
        if line.strip() and not _is_comment(line):
            cells = split_line(line, SPACES)
            width = len(rows[0][1]) if rows else len(cells)
            if cells[width:] and cells[width].startswith(("#", "!")):
                del cells[width:]
            rows.append((number, cells))
    return rows


def _split_at(separator: str, lines: list[str], first: int) -> list[Row]:
    body = io.StringIO("\n".join(lines[first:]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True)
    rows = [(first + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    for line, cells in rows:
        if any("\n" in cell for cell in cells):
            raise ValueError(f"a quoted cell runs over several lines, to line {line}. Close it.")
    return [(line, cells) for line, cells in rows if not _is_filler(next(filter(None, cells), ""))]
