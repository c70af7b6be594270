"""Find the header of a CSV or TSV file: the first row that names the text column. It shows the separator."""

import csv
import re
from typing import NamedTuple

from bese.corpus.readers.text_column import column_error, matching_columns
from bese.errors import InputError

SEPARATORS = ",;\t|"
# A file with one column needs no quotes around a comma. No decoded text holds a lone surrogate.
NO_SEPARATOR = "\ud800"
MAX_TITLE_LINES = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel takes the separator from such a first line.


class CsvHeader(NamedTuple):
    line: int  # the number of lines above it
    names: list[str]
    separator: str
    has_spaces: bool  # after its separators


def find_header(name: str, head: bytes, field: str) -> CsvHeader:
    """Return the first row that names the text column, provided that all rows above it look like titles."""
    lines = [line.decode() for line in head.splitlines()[:MAX_TITLE_LINES]]
    hint = EXCEL_HINT.fullmatch(lines[0])
    separators, first_line = (hint[1], 1) if hint else (SEPARATORS, 0)
    rows = [_split_header(lines[at], field, separators, at) for at in range(first_line, len(lines))]
    rows = [row for row in rows if count_filled(row.names)]
    for index, row in enumerate(rows):
        if not matching_columns(row.names, field):
            continue
        if not all(_may_be_title(other.names, row.names) for other in rows[:index]):
            break  # This is a data row, and one of its cells happens to be the column's name.
        below = rows[min(index + 1, len(rows) - 1)]
        if count_filled(row.names) == 1 < count_filled(below.names) and matching_columns(below.names, field):
            raise InputError(
                f"{name}: line {row.line + 1} and line {below.line + 1} could each be the header. Remove a "
                "title above the header, or put quotes around each text."
            )
        # A space after a separator is padding only if both the header and the first row have it.
        first_row = lines[below.line].partition(row.separator)[2]
        return row._replace(has_spaces=row.has_spaces and first_row.startswith(" "))
    widest = max(rows[:5], key=lambda row: len(row.names)).names if rows else []
    raise column_error(name, widest, field, "is not in its header")


def looks_like_table(head: bytes, field: str) -> bool:
    """Return whether the first line is a header that has the text column beside others."""
    line = head[:1024].partition(b"\n")[0].decode(errors="ignore")
    if field.casefold() not in line.casefold() or "\r" in line[:-1]:
        return False
    names = _split_header(line, field, SEPARATORS, 0).names
    are_names = all(re.fullmatch(r"[\w:.-]*", name.strip()) for name in names)
    return len(names) > 1 and are_names and bool(matching_columns(names, field))


def _may_be_title(above: list[str], header: list[str]) -> bool:
    """A title has one cell or is narrower than the header. A row that labels groups of columns has gaps."""
    has_numbers = any(cell.strip().isdigit() for cell in header)
    has_gaps = count_filled(above) < count_filled(header) and not has_numbers
    return count_filled(above) == 1 or len(above) < len(header) or has_gaps


def _split_header(line: str, field: str, separators: str, number: int) -> CsvHeader:
    """Split a line by the separator that shows the text column, or else by the one that cuts it most."""
    splits = []
    for separator in separators:
        cells = line.split(separator)
        has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=has_spaces), [])
        splits.append(CsvHeader(number, names, separator if len(names) > 1 else NO_SEPARATOR, has_spaces))
    return max(splits, key=lambda split: (bool(matching_columns(split.names, field)), len(split.names)))


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
