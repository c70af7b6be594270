"""CSV and TSV: each row of one column is a document.

The header is the first row that names the text column, and it also shows which separator the file uses.
"""

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bese.corpus.chunks import MAX_DOCUMENT_BYTES, Notes, check_document_size
from bese.corpus.columns import column_error, find_column, matching_columns
from bese.corpus.content import Content
from bese.corpus.options import BINARY, ReadOptions
from bese.display import count_of
from bese.errors import InputError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # A file with one column needs no quotes around a comma.
MOST_TITLE_LINES = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel takes the separator from such a first line.


class Header(NamedTuple):
    line: int  # the number of lines above it
    names: list[str]
    separator: str
    has_spaces: bool  # after its separators


def delimited_documents(
    content: Content, options: ReadOptions, notes: Notes, quoted: bool
) -> Iterator[bytes]:
    name, lines = content.file.name, _lines(content, options)
    if not content.head.strip():
        if any(line.strip() for line in lines):
            raise InputError(f"{name}: it has no header near its start. Remove what comes before the header.")
        return
    header = _find_header(name, content.head, options.text_field)
    column = find_column(name, header.names, options.text_field)
    above = [next(lines) for _ in range(header.line + 1)][:-1]
    if titles := [
        line for line in above if line.strip(SEPARATORS + " \r\n") and not EXCEL_HINT.fullmatch(line)
    ]:
        notes.messages["title"] = (
            f"{name}: the header is on line {header.line + 1}, so {titles[0].strip()[:40]!r} and any other "
            "line above it is left out."
        )
    # This limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    rows = _parse(lines, header.separator, header.has_spaces, quoted)
    fewest_cells = max(
        index + 1 for index, cell in enumerate(header.names) if cell.strip() or index == column
    )
    codec, line = "latin-1" if options.encoding == BINARY else "utf-8", header.line + 2
    try:
        for row in rows:
            if _is_empty(row, len(header.names)):
                pass
            elif len(row) < fewest_cells or _filled(row[len(header.names) :]):
                notes.refuse(
                    f"{name}, line {line}: the row has {count_of(len(row), 'cell')}, and the header has "
                    f"{len(header.names)}. Put quotes around a text that holds a separator or a line break.",
                    options,
                )
            elif row == header.names:
                notes.messages.setdefault("header", f"{name}, line {line}: a repeated header is left out.")
            else:
                if not row[column] and "empty" not in notes.messages:  # It may be a row of totals.
                    notes.messages["empty"] = (
                        f"{name}, line {line}: an empty cell is read as an empty document."
                    )
                yield row[column].encode(codec)
            line = header.line + 2 + rows.line_num
    except csv.Error as error:
        remedy = " If its quotes are plain text, pass --format tsv-unquoted." * (header.separator == "\t")
        raise InputError(
            f"{name}, line {line}: the quotes in this row do not pair up ({error}). Mend the file, or copy "
            f"it again.{remedy}"
        ) from None


def looks_like_table(head: bytes, field: str) -> bool:
    """Return whether the first line is a header that has the text column beside others."""
    line = head[:1024].partition(b"\n")[0].decode(errors="ignore")
    if field.casefold() not in line.casefold() or "\r" in line[:-1]:
        return False
    names = _split_header(line, field, SEPARATORS, 0).names
    are_names = all(re.fullmatch(r"[\w:.-]*", name.strip()) for name in names)
    return len(names) > 1 and are_names and bool(matching_columns(names, field))


def _find_header(name: str, head: bytes, field: str) -> Header:
    lines = [line.decode() for line in head.splitlines()[:MOST_TITLE_LINES]]
    hint = EXCEL_HINT.fullmatch(lines[0])
    rows = [_split_header(line, field, hint[1] if hint else SEPARATORS, at) for at, line in enumerate(lines)]
    rows = [row for row in rows[bool(hint) :] if _filled(row.names)]
    for index, row in enumerate(rows):
        if not matching_columns(row.names, field):
            continue
        if not all(_may_be_title(other.names, row.names) for other in rows[:index]):
            break  # This is a data row, and one of its cells happens to be the column's name.
        below = rows[min(index + 1, len(rows) - 1)]
        if _filled(row.names) == 1 < _filled(below.names) and matching_columns(below.names, field):
            raise InputError(
                f"{name}: line {row.line + 1} and line {below.line + 1} could each be the header. Remove a "
                "title above the header, or put quotes around each text."
            )
        # Spaces after the header's separators are the file's habit only if the first row has them too.
        first_row = lines[below.line].partition(row.separator)[2]
        return row._replace(has_spaces=row.has_spaces and first_row.startswith(" "))
    widest = max(rows[:5], key=lambda row: len(row.names)).names if rows else []
    raise column_error(name, widest, field, "is not in its header")


def _may_be_title(above: list[str], header: list[str]) -> bool:
    """A title has one cell or is narrower than the header. A row that labels groups of columns has gaps."""
    has_numbers = any(cell.strip().isdigit() for cell in header)
    has_gaps = _filled(above) < _filled(header) and not has_numbers
    return _filled(above) == 1 or len(above) < len(header) or has_gaps


def _split_header(line: str, field: str, separators: str, number: int) -> Header:
    """Split a line by the separator that shows the text column, or else by the one that cuts it most."""
    splits = []
    for separator in separators:
        cells = line.split(separator)
        has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=has_spaces), [])
        splits.append(Header(number, names, separator if len(names) > 1 else NO_SEPARATOR, has_spaces))
    return max(splits, key=lambda split: (bool(matching_columns(split.names, field)), len(split.names)))


def _parse(lines: Iterator[str], separator: str, has_spaces: bool, quoted: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, skipinitialspace=has_spaces, quoting=quoting, strict=True)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_empty(row: list[str], columns: int) -> bool:
    """In a table of one column, `""` is an empty document, and only a blank line is no row."""
    return row != [""] and not _filled(row) if columns == 1 else not _filled(row)


def _lines(content: Content, options: ReadOptions) -> Iterator[str]:
    """Yield each line with its ending, which is LF, CRLF or CR."""
    codec = "latin-1" if options.encoding == BINARY else "utf-8"  # Latin-1 carries any bytes through `csv`.
    pending = bytearray()
    for block in content.blocks() if options.encoding == BINARY else content.text_blocks():
        whole = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1  # An LF may follow a last CR.
        if whole:
            yield from _decode_lines(pending + block[:whole], codec, options)
            pending.clear()
        pending += block[whole:]
        check_document_size(len(pending), content.file.name)
    yield from _decode_lines(pending, codec, options)


def _decode_lines(text: bytearray, codec: str, options: ReadOptions) -> Iterator[str]:
    text = text.replace(b"\r\n", b"\n") if options.newlines == "lf" else text
    return (line.decode(codec) for line in text.splitlines(keepends=True))
