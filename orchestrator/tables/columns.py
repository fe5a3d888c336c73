"""Gives a column of cells its one type."""

import re
from collections.abc import Container
from typing import Any

_INTEGER = re.compile(r"[+-]?\d+")
# Fortran writes exponents with a d or a q, and leaves the letter out before three digits.
_MAGNITUDE = r"[+-]?(\d+(\.\d*)?|\.\d+)([edq][+-]?\d+)?"
_BARE_EXPONENT = re.compile(r"([+-]?\d?\.\d+)([+-]\d{3})")
_REAL = re.compile(rf"{_MAGNITUDE}|{_BARE_EXPONENT.pattern}|[+-]?(inf|infinity|nan)", re.I)
_CODE = re.compile(r"0\d+([edq]\d+)?", re.I)
"""A code such as 007, whose zeros would be lost in a number."""
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DIGITS_AND_MARKS = re.compile(r"[+-]?\d[\d.,]*")
_NEARLY_A_NUMBER = re.compile(
    rf"""{_MAGNITUDE} ( \s*(\#|!|%|//).*          # a comment, or a percentage
                      | \s*[;,$€£°*].?            # a stray separator, a currency, or a footnote
                      | \s*(\(.*\)|\[.*\])        # a remark, or an uncertainty
                      | \s*(±|\+/?-|[x×*]\s*10\^|/)\s*{_MAGNITUDE}
                      | \s+e[+-]?\d+              # an exponent that has come apart
                      | \s+([^\W\d]{{1,3}}|\S*[/^]\S*)  # a unit
                      | (\s+{_MAGNITUDE})+        # several numbers, or digits in groups
                      )
    | [$€£'=~<>+-]\s*{_MAGNITUDE} | \[{_MAGNITUDE}\] | (np\.\w+|tensor)?\({_MAGNITUDE}\)
    | \(?{_MAGNITUDE}[+-]{_MAGNITUDE}j\)? | \({_MAGNITUDE},\s*{_MAGNITUDE}\)  # complex
    | [+-]?\d*\.\d+[ed][+-]\d+(-{_MAGNITUDE})+    # Fortran's columns, run together
    | [+-]?\d{{1,3}}([_'’]\d{{3}})+(\.\d*)?
    | [+-]?\d*\.\d*([ed][+-]?\d+)?(f|_\w+)        # a literal of C or Fortran
    | \*{{3,}}                                    # too wide for its Fortran format
    """,  # noqa: RUF001
    re.I | re.X,
)
_TRUTHS = {"true": True, "false": False, ".true.": True, ".false.": False}
_TRUTHS |= {".t.": True, ".f.": False}


def truth(cell: str) -> bool | None:
    return cell == "T" if cell in ("T", "F") else _TRUTHS.get(cell.lower())


def is_number(cell: str) -> bool:
    return bool(_REAL.fullmatch(_with_hyphens(cell).replace(",", ".")))


def is_code(cell: str) -> bool:
    return bool(_CODE.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    return is_number(cell) or bool(_NEARLY_A_NUMBER.fullmatch(_with_hyphens(cell)))


def read_columns(
    columns: dict[str, list[tuple[int, str]]], labels: Container[str], spaced: bool
) -> dict[str, list[Any]]:
    """Convert columns of line numbers and cells. `labels` are known to be meant as text."""
    values = {name: _read_column(name, cells, labels) for name, cells in columns.items()}
    if not spaced:
        _refuse_lone_letters({n: c for n, c in columns.items() if type(values[n][0]) is bool})
    reals = {name: cells for name, cells in columns.items() if type(values[name][0]) is float}
    if any("," in cell for cells in reals.values() for _, cell in cells):
        for name, cells in reals.items():
            dotted = [(line, cell) for line, cell in cells if "." in cell]
            if dotted and all(_GROUPED.fullmatch(cell.replace(".", ",")) for _, cell in dotted):
                raise ValueError(
                    f"line {dotted[0][0]} has {dotted[0][1]} in {name!r}, whose point may separate "
                    "thousands, since other columns have decimal commas. Write numbers with a "
                    "decimal point and no separator."
                )
    return values


def _refuse_lone_letters(logicals: dict[str, list[tuple[int, str]]]) -> None:
    """A column of F may be fluorine or false. As text it would be true, so neither is safe."""
    if len({cell for cells in logicals.values() for _, cell in cells} & {"T", "F"}) == 1:
        for name, cells in logicals.items():
            line, letter = cells[0]
            if letter in ("T", "F") and all(cell == letter for _, cell in cells):
                raise ValueError(
                    f"{name!r} has only {letter} from line {line} on, which may be a logical or a "
                    f'label. Write {str(truth(letter)).lower()}, or "{letter}" with the quotes.'
                )


def _read_column(name: str, cells: list[tuple[int, str]], labels: Container[str]) -> list[Any]:
    for line, cell in cells:
        if not cell:
            raise ValueError(f"line {line} has no value for {name!r}. Fill it in, or drop the row.")
    texts = [cell for _, cell in cells]
    truths = list(map(truth, texts))
    if None not in truths:
        return texts if all(text in ("T", "F") and text in labels for text in texts) else truths
    if any(text.startswith(".") and truth(text) is not None for text in texts):
        line, cell = cells[truths.index(None)]
        raise ValueError(f"line {line} has {cell!r} among the logicals of {name!r}. Correct it.")
    if any(map(is_code, texts)) and all(
        text.isdigit() or is_code(text) or (text.isalnum() and not is_number(text))
        for text in texts
    ):
        return texts
    numbers = _with_decimal_points(name, cells)
    if all(map(_INTEGER.fullmatch, numbers)):
        return list(map(int, numbers))
    others = [cell for cell, text in zip(cells, numbers, strict=True) if not _REAL.fullmatch(text)]
    if not others:
        return list(map(_real, numbers))
    line, cell = others[0]
    if len(others) < len(cells):
        raise ValueError(f"line {line} has {cell!r} among the numbers of {name!r}. Correct it.")
    if all(map(looks_numeric, texts)) and not all(text in labels for text in texts):
        raise ValueError(
            f"line {line} has {cell!r}, so {name!r} would be text that only looks like numbers. "
            "Write the bare number, and give a unit or a remark a column of its own. If they are "
            "meant as text, put them in double quotes, and no numbers."
        )
    return texts


def _with_hyphens(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def _with_decimal_points(name: str, cells: list[tuple[int, str]]) -> list[str]:
    numbers = [_with_hyphens(cell) for _, cell in cells]
    with_commas = [text for text in numbers if "," in text]
    if with_commas and all(map(_GROUPED.fullmatch, with_commas)):
        raise ValueError(
            f"{with_commas[0]} in {name!r} could have a decimal comma or a thousands separator. "
            "Write numbers with a decimal point and no separator."
        )
    if not any("." in text for text in numbers):
        return [text.replace(",", ".") for text in numbers]
    if with_commas and all(map(_DIGITS_AND_MARKS.fullmatch, numbers)):
        line, cell = next((line, cell) for line, cell in cells if "," in cell)
        raise ValueError(
            f"line {line} has {cell!r}, and the numbers of {name!r} have both points and commas. "
            "Write numbers with a decimal point and no separator."
        )
    return numbers


def _real(text: str) -> float:
    if match := _BARE_EXPONENT.fullmatch(text):
        return float("e".join(match.groups()))
    return float(text.lower().replace("d", "e").replace("q", "e"))
