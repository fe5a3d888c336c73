"""Reads a table of parameters, as a spreadsheet, an editor or a solver saves it."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .columns import read_columns
from .headers import name_columns
from .layout import SPACES, split_table


def read_table(
    path: str | os.PathLike[str], *, names: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """One dict for each row of a UTF-8 table, for `Run.map`.

    Columns are separated by commas, semicolons, tabs or spaces. Each has one type: int, float,
    bool or str. The header may stand after # or %, and `names` serves a file that has none. Blank
    rows and comments are skipped. What is ambiguous raises ValueError.
    """
    if names is not None:
        given = [] if isinstance(names, str) else list(names)
        if not given or not all(isinstance(name, str) and name for name in given):
            raise TypeError(f'names={names!r} must be a list of names, such as ["rate", "wall"].')
        names = given
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        table = split_table(text, Path(path).suffix.lower() == ".csv")
        named, rows = name_columns(table, names)
        cells = {
            name: [(line, (row[n:] or [""])[0]) for line, row in rows] for n, name in named.items()
        }
        columns = read_columns(cells, table.labels, spaced=table.separator == SPACES)
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    return [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]
