"""CSV and TSV: each row of one column is a document. Python's `csv` parses the rows."""

import csv
from collections.abc import Iterator
from typing import Any

from bese.corpus.chunks import MAX_DOCUMENT_BYTES, Notes, check_document_size
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.csv_header import EXCEL_HINT, SEPARATORS, count_filled, find_header
from bese.corpus.readers.decoded_file import Content
from bese.corpus.readers.text_column import find_column
from bese.display import count_of
from bese.errors import InputError

UNQUOTED_REMEDY = "If the file's quotes are plain text, pass --format tsv-unquoted."


def delimited_documents(
    content: Content, options: ReadOptions, notes: Notes, quoted: bool
) -> Iterator[bytes]:
    if content.head.strip():
        yield from _RowReader(content, options, notes, quoted).documents()
    elif any(block.strip() for block in content.blocks()):
        raise InputError(
            f"{content.file.name}: it has no header near its start. Remove what comes before it."
        )


class _RowReader:
    def __init__(self, content: Content, options: ReadOptions, notes: Notes, quoted: bool) -> None:
        self._name, self._options, self._notes, self._quoted = content.file.name, options, notes, quoted
        self._header = find_header(self._name, content.head, options.text_field)
        self._column = find_column(self._name, self._header.names, options.text_field)
        self._codec = "latin-1" if options.encoding == BINARY else "utf-8"  # Latin-1 carries any bytes.
        self._lines = self._read_lines(content)
        self._last_line = ""
        self._row_line = self._header.line + 2  # the number of the line on which the next row begins

    def documents(self) -> Iterator[bytes]:
        names = self._header.names
        self._skip_to_first_row()
        # Many TSV files know no quoting. One that quotes its header does.
        may_be_unquoted = self._quoted and self._header.separator == "\t" and '"' not in self._last_line
        fewest_cells = max(self._column, *(index for index, name in enumerate(names) if name.strip()), 0) + 1
        for row in self._rows():
            if len(row) < fewest_cells or count_filled(row[len(names) :]):
                self._notes.refuse(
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
                elif may_be_unquoted and "\n" in text and "\t" not in text:
                    may_be_unquoted = False  # Only quoting can put a line break inside one cell.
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
        """Yield the rows that are not empty. In a table of one column, `""` is an empty document."""
        # This limit is the whole process's, so it is only ever raised.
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
                if count_filled(row) or (row == [""] and len(header.names) == 1):
                    yield row
                self._row_line = header.line + 2 + rows.line_num
        except csv.Error as error:
            remedy = UNQUOTED_REMEDY if header.separator == "\t" else "Mend the file, or copy it again."
            raise InputError(
                f"{self._place()}: the quotes in this row do not pair up ({error}). {remedy}"
            ) from None

    def _has_doubtful_quotes(self, text: str) -> bool:
        """Return whether a text was in quotes that it did not need, or in quotes that span whole rows."""
        if "\n" in text:
            return "\t" in text and text.rpartition("\n")[2].count("\t") == self._column
        is_plain = not any(character in text for character in '"\t\r')
        return is_plain and '"' in self._last_line and f'"{text}"' in self._last_line

    def _note(self, kind: str, message: str) -> None:
        self._notes.messages.setdefault(kind, f"{self._place()}: {message}")

    def _place(self) -> str:
        return f"{self._name}, line {self._row_line}"

    def _read_lines(self, content: Content) -> Iterator[str]:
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
