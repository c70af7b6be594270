"""Read CSV and TSV. Each cell of the text column is a document, and Python's `csv` parses the rows."""

import csv
from collections.abc import Iterator
from typing import Any

from bese.corpus.chunks import MAX_DOCUMENT_BYTES, Notes, check_document_size
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.csv_header import EXCEL_HINT, NO_SEPARATOR, SEPARATORS, count_filled, find_header
from bese.corpus.readers.decoded_file import DecodedFile
from bese.corpus.readers.text_column import find_column
from bese.display import count_of
from bese.errors import InputError

UNQUOTED_REMEDY = "If the file's quotes are plain text, pass --format tsv-unquoted."


def csv_documents(content: DecodedFile, options: ReadOptions, notes: Notes, kind: str) -> Iterator[bytes]:
    """Yield the text column's cells. `kind` is csv, tsv or tsv-unquoted."""
    if content.head.strip():
        yield from _RowReader(content, options, notes, kind).documents()
    elif any(block.strip() for block in content.blocks()):
        raise InputError(
            f"{content.file.name}: it has no header near its start. Remove what comes before it."
        )


class _RowReader:
    def __init__(self, content: DecodedFile, options: ReadOptions, notes: Notes, kind: str) -> None:
        self._name, self._options, self._notes = content.file.name, options, notes
        self._header = find_header(self._name, content.head, options.text_field)
        self._has_one_column = self._header.separator == NO_SEPARATOR
        self._is_tsv = kind != "csv" if self._has_one_column else self._header.separator == "\t"
        self._quoted = kind != "tsv-unquoted"
        self._column = find_column(self._name, self._header.names, options.text_field)
        self._codec = "latin-1" if options.encoding == BINARY else "utf-8"  # Latin-1 carries any bytes.
        self._lines = self._read_lines(content)
        self._last_line = ""
        self._row_line = self._header.line + 2  # the number of the line on which the next row begins

    def documents(self) -> Iterator[bytes]:
        names = self._header.names
        self._skip_to_first_row()
        # In many TSV files a quote is plain text, but not in one that quotes its header.
        may_be_unquoted = self._quoted and self._is_tsv and '"' not in self._last_line
        named_columns = [index for index, name in enumerate(names) if name.strip()]
        fewest_cells = max([self._column, *named_columns]) + 1
        for row in self._rows():
            if len(row) < fewest_cells or count_filled(row[len(names) :]):
                self._notes.report_bad_record(
                    f"{self._place()}: the row has {count_of(len(row), 'cell')}, and the header has "
                    f"{len(names)}. Put quotes around a text that holds a separator or a line break.",
                    self._options,
                )
            elif row == names:
                self._note("header", "a repeated header is left out.")
            else:
                text = row[self._column]
                if not text:  # It may be a row of totals.
                    self._note("empty", "an empty cell is read as an empty document.")
                elif may_be_unquoted and self._proves_quoting(text):
                    may_be_unquoted = False
                elif may_be_unquoted and self._has_doubtful_quotes(text):
                    self._note("quotes", f"the quotes around a text are taken off. {UNQUOTED_REMEDY}")
                yield text.encode(self._codec)

    def _skip_to_first_row(self) -> None:
        above = [next(self._lines) for _ in range(self._header.line + 1)][:-1]
        titles = [
            line for line in above if line.strip(SEPARATORS + " \r\n") and not EXCEL_HINT.fullmatch(line)
        ]
        if titles:
            self._notes.messages["title"] = (
                f"{self._name}: the header is on line {len(above) + 1}, so {titles[0].strip()[:40]!r} and "
                "any other line above it is left out."
            )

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
        try:
            for row in rows:
                if count_filled(row) or self._keep_blank_row(row):
                    yield row
                self._row_line = header.line + 2 + rows.line_num
        except csv.Error as error:
            cause = str(error).replace(f"'{NO_SEPARATOR}'", "a line break")
            remedy = UNQUOTED_REMEDY if self._is_tsv else "Mend the file, or copy it again."
            raise InputError(
                f"{self._place()}: the quotes in this row do not pair up ({cause}). {remedy}"
            ) from None

    def _keep_blank_row(self, row: list[str]) -> bool:
        """Return whether a row of nothing but white space is a document, which quotes show it to be."""
        text = row[self._column] if self._column < len(row) else ""
        if '"' in self._last_line and (text or self._has_one_column):
            return True
        if text:
            self._note("blank", "a row that holds only white space is left out. Quote its text to keep it.")
        return False

    def _proves_quoting(self, text: str) -> bool:
        """Return whether the cell has doubled quotes, or a line break that cannot be the end of a row."""
        if "\n" in text:
            return "\t" not in text and not self._has_one_column
        return '"' in text and '"' + text.replace('"', '""') + '"' in self._last_line

    def _has_doubtful_quotes(self, text: str) -> bool:
        """Return whether a text was in quotes that it did not need, or in quotes that span whole rows."""
        if "\n" in text:
            spans_rows = "\t" in text and text.rpartition("\n")[2].count("\t") == self._column
            return spans_rows or self._has_one_column
        is_plain = not any(character in text for character in '"\t\r')
        return is_plain and '"' in self._last_line and f'"{text}"' in self._last_line

    def _note(self, kind: str, message: str) -> None:
        self._notes.messages.setdefault(kind, f"{self._place()}: {message}")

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
            self._last_line = line.decode(self._codec)
            yield self._last_line
