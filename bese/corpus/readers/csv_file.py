"""Read CSV and TSV. Each cell of the text column is a document, and Python's `csv` parses the rows.

The header is the first row that names the text column. It also shows the separator.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bese.corpus.chunks import MAX_DOCUMENT_BYTES, Notes, check_document_size
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.decoding import DecodedFile
from bese.corpus.readers.fields import column_error, find_column, matching_columns
from bese.display import count_of
from bese.errors import InputError

SEPARATORS = ",;\t|"
# A file with one column needs no quotes around a comma. No decoded text holds a lone surrogate.
NO_SEPARATOR = "\ud800"
MAX_TITLE_LINES = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel takes the separator from such a first line.
UNQUOTED_REMEDY = "If the file's quotes are plain text, pass --format tsv-unquoted."


class Header(NamedTuple):
    start: int  # the number of lines above it
    stop: int  # A cell may hold line breaks.
    names: list[str]
    separator: str
    has_spaces: bool  # after its separators


def csv_documents(content: DecodedFile, options: ReadOptions, notes: Notes, kind: str) -> Iterator[bytes]:
    """Yield the text column's cells. `kind` is csv, tsv, tsv-quoted or tsv-unquoted."""
    if content.head.strip():
        yield from _RowReader(content, options, notes, kind).documents()
    elif any(block.strip() for block in content.blocks()):
        raise InputError(
            f"{content.file.name}: it has no header near its start. Remove what comes before it."
        )


class _RowReader:
    def __init__(self, content: DecodedFile, options: ReadOptions, notes: Notes, kind: str) -> None:
        self._name, self._options, self._notes = content.file.name, options, notes
        self._codec = "latin-1" if options.encoding == BINARY else "utf-8"  # Latin-1 carries any bytes.
        self._quoted = kind != "tsv-unquoted"
        self._row_lines: list[str] = []  # the current row, as it stands in the file
        self._lines = self._read_lines(content)
        next(self._lines)  # A wrong encoding fails here, before it can be blamed on the header.
        self._header = header = find_header(self._name, content.head, options)
        self._column = find_column(self._name, header.names, options.text_field)
        self._has_one_column = header.separator == NO_SEPARATOR
        self._is_tsv = kind != "csv" if self._has_one_column else header.separator == "\t"
        named_columns = [index for index, name in enumerate(header.names) if name.strip()]
        self._fewest_cells = max([self._column, *named_columns]) + 1
        self._row_line = header.stop + 1  # the number of the line on which the current row begins
        top = [*self._row_lines, *itertools.islice(self._lines, header.stop - 1)]
        for line in top[: header.start]:
            if line.strip(SEPARATORS + " \r\n") and not EXCEL_HINT.fullmatch(line):
                notes.messages["title"] = (
                    f"{self._name}: left out the title {line.strip()[:40]!r}, above the header on line "
                    f"{header.start + 1}"
                )
        # In many TSV files a quote is plain text, but not in one that quotes its header.
        is_settled = kind in ("tsv-quoted", "tsv-unquoted") or options.legacy or '"' in top[-1]
        self._may_be_unquoted = self._is_tsv and not is_settled

    def documents(self) -> Iterator[bytes]:
        names = self._header.names
        for row in self._rows():
            if self._may_be_unquoted:
                self._settle_quoting(row)
            if not self._fits(row):
                remedy = "Put quotes around a text that holds a separator or a line break."
                self._notes.report_bad_record(
                    f"{self._place()}: the row has {count_of(len(row), 'cell')}, and the header has "
                    f"{len(names)}. {remedy}{f' {UNQUOTED_REMEDY}' if self._may_be_unquoted else ''}",
                    self._options,
                )
            elif row != names and not self._is_next_header(row):
                if not row[self._column]:  # It may be a row of totals.
                    notice = f"{self._place()}: an empty cell is read as an empty document"
                    self._notes.messages.setdefault("empty", notice)
                yield row[self._column].encode(self._codec)

    def _rows(self) -> Iterator[list[str]]:
        """Yield the rows that are not blank."""
        # This limit applies to the whole process, so we never lower it.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
        header = self._header
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        rows = csv.reader(
            self._lines,
            delimiter=header.separator,
            skipinitialspace=header.has_spaces,
            quoting=quoting,
            strict=True,
        )
        self._row_lines.clear()
        try:
            for row in rows:
                text = row[self._column] if self._column < len(row) else ""
                # Quotes show that white space is a document.
                if count_filled(row) or ('"' in self._row_lines[-1] and (text or self._has_one_column)):
                    yield row
                self._row_line += len(self._row_lines)
                self._row_lines.clear()
        except csv.Error as error:
            cause = str(error).replace(f"'{NO_SEPARATOR}'", "a line break")
            remedy = UNQUOTED_REMEDY if self._is_tsv else "Mend the file, or copy it again."
            raise InputError(
                f"{self._place()}: the quotes in this row do not pair up ({cause}). {remedy}"
            ) from None

    def _fits(self, row: list[str]) -> bool:
        return len(row) >= self._fewest_cells and not count_filled(row[len(self._header.names) :])

    def _settle_quoting(self, row: list[str]) -> None:
        """Read the row again with its quotes as text. Refuse if that works too, and gives other documents."""
        stored = "".join(self._row_lines)
        if '"' not in stored:
            return
        lines = [line.rstrip("\r\n") for line in self._row_lines if line.strip()]
        plain = [line.split(self._header.separator) for line in lines]
        has_doubled_quotes = any(
            '"' in cell and '"' + cell.replace('"', '""') + '"' in stored for cell in row
        )
        if not all(map(self._fits, plain)) or has_doubled_quotes:
            self._may_be_unquoted = not self._fits(row)
        elif len(plain) > 1 or re.match(r' *"(?!"$)', plain[0][self._column]):
            raise InputError(
                f"{self._place()}: the quotes in this row may be text, or may only enclose it. Pass --format "
                "tsv-unquoted to keep them, or --format tsv-quoted to take them off."
            )

    def _is_next_header(self, row: list[str]) -> bool:
        """Return whether the row is the header of a file that was joined on, perhaps after its BOM."""
        if self._options.legacy or not matching_columns(self._header.names, row[0].strip('\ufeff"')):
            return False
        cells, names = (
            [cell.strip('\ufeff" ').casefold() for cell in line] for line in (row, self._header.names)
        )
        if cells != names and sorted(cells) == sorted(names):
            raise InputError(
                f"{self._place()}: a second header has the columns in another order. Keep each table in a "
                "file of its own."
            )
        return cells == names and (len(row) > 1 or row[0].startswith("\ufeff"))

    def _place(self) -> str:
        return f"{self._name}, line {self._row_line}"

    def _read_lines(self, content: DecodedFile) -> Iterator[str]:
        """Yield each line with its ending, which is LF, CRLF or CR."""
        pending = bytearray()
        for block in content.blocks() if self._options.encoding == BINARY else content.text_blocks():
            whole = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1  # An LF may follow a last CR.
            if whole:
                yield from self._decode_lines(pending + block[:whole])
                pending.clear()
            pending += block[whole:]
            check_document_size(len(pending), self._name)
        yield from self._decode_lines(pending)

    def _decode_lines(self, text: bytearray) -> Iterator[str]:
        text = text.replace(b"\r\n", b"\n") if self._options.newlines == "lf" else text
        for line in text.splitlines(keepends=True):
            self._row_lines.append(line.decode(self._codec))
            yield self._row_lines[-1]


def find_header(name: str, head: bytes, options: ReadOptions) -> Header:
    """Return the first row that names the text column, provided that all rows above it look like titles."""
    lines, field = [line.decode() for line in head.splitlines(keepends=True)], options.text_field
    hint = EXCEL_HINT.fullmatch(lines[0])
    separators, at = (hint[1], 1) if hint else (SEPARATORS, 0)
    rows = []
    while at < min(len(lines), MAX_TITLE_LINES):
        row = _split_header(
            lines, at, field, separators, options.format != "tsv-unquoted" and not options.legacy
        )
        at = row.stop
        if count_filled(row.names):
            rows.append(row)
    for index, row in enumerate(rows):
        if not (columns := matching_columns(row.names, field)):
            continue
        if not all(_may_be_title(other.names, row.names) for other in rows[:index]):
            break  # This is a data row, and one of its cells happens to be the column's name.
        below = rows[min(index + 1, len(rows) - 1)]
        if count_filled(row.names) == 1 < count_filled(below.names) and matching_columns(below.names, field):
            raise InputError(
                f"{name}: line {row.start + 1} and line {below.start + 1} could each be the header. Remove a "
                "title above the header, or put quotes around each text."
            )
        if not row.has_spaces:
            return row
        if options.legacy:
            return row._replace(has_spaces=lines[below.start].partition(row.separator)[2].startswith(" "))
        return row._replace(
            has_spaces=_is_padded(name, "".join(lines[row.stop :]), row.separator, columns[0])
        )
    widest = max(rows[:5], key=lambda row: len(row.names)).names if rows else []
    raise column_error(name, widest, field, "is not in its header")


def _is_padded(name: str, rows: str, separator: str, column: int) -> bool:
    """Return whether the rows, like their header, have a space after each separator."""
    quoted_cell = rf'(?<![^{re.escape(separator)}\r\n])( *)"(?:[^"]|"")*+(?:"|\Z)'
    lines = re.split("[\r\n]", re.sub(quoted_cell, r'\1"', rows))
    cells = [cell for line in lines for cell in line.split(separator)[max(column, 1) :][:1]]
    starts = [cell[0] == " " for cell in cells if cell not in ("", '"')]
    share = sum(starts) / len(starts) if starts else 1
    if column and 0.25 < share < 0.75:
        raise InputError(
            f"{name}: a space follows the separator in the header and in only some rows, so it may be "
            "padding or text. Remove the header's spaces to keep them all, or pad every row."
        )
    return share > 0.5


def looks_like_table(head: bytes, field: str) -> bool:
    """Return whether the first line is a header that has the text column beside others."""
    line = head[:1024].partition(b"\n")[0].decode(errors="ignore")
    if field.casefold() not in line.casefold() or "\r" in line[:-1]:
        return False
    names = _split_header([line], 0, field, SEPARATORS, False).names
    are_names = all(re.fullmatch(r"[\w:.-]*", name.strip()) for name in names)
    return len(names) > 1 and are_names and bool(matching_columns(names, field))


def _may_be_title(above: list[str], header: list[str]) -> bool:
    """A title has one cell or is narrower than the header. A row that labels groups of columns has gaps."""
    has_numbers = any(cell.strip().isdigit() for cell in header)
    has_gaps = count_filled(above) < count_filled(header) and not has_numbers
    return count_filled(above) == 1 or len(above) < len(header) or has_gaps


def _split_header(lines: list[str], start: int, field: str, separators: str, may_span: bool) -> Header:
    """Split a row by the separator that shows the text column, or else by the one that cuts it most."""
    splits = []
    for separator in separators:
        padded = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        stop = start + 1
        with contextlib.suppress(csv.Error):  # A title may have a quote that nothing closes.
            if may_span and matching_columns(next(padded), field):
                stop = start + padded.line_num
        row = "".join(lines[start:stop]).rstrip("\r\n")
        cells = re.sub(r'"[^"]*"', '""', row).split(separator)
        has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        names = next(csv.reader([row], delimiter=separator, skipinitialspace=has_spaces), [])
        splits.append(Header(start, stop, names, separator if len(names) > 1 else NO_SEPARATOR, has_spaces))
    return max(splits, key=lambda split: (bool(matching_columns(split.names, field)), len(split.names)))


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
