"""The header row of every CSV file that acritic writes: the only row that holds users' text."""

import re
from collections.abc import Iterable

_PLAIN_NAME = re.compile(r"[\w./-]+")
# What a spreadsheet would evaluate. Leading apostrophes are included, so escaping is reversible.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def format_csv_header(names: Iterable[str]) -> str:
    """Return the header line, in which every name is a single cell of text.

    A name with punctuation or whitespace is quoted, because `csv.writer` leaves most line
    separators unquoted. A name that starts like a formula gets a leading apostrophe.
    """
    return ",".join(map(_format_cell, names)) + "\n"


def unescape_column_name(cell: str) -> str:
    """Return the name that `format_csv_header` wrote as the parsed `cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _format_cell(name: str) -> str:
    name = name.encode(errors="backslashreplace").decode()  # UTF-8 can't hold lone surrogates
    if _FORMULA.match(name):
        name = "'" + name
    return name if _PLAIN_NAME.fullmatch(name) else '"' + name.replace('"', '""') + '"'
