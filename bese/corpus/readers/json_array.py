"""Read JSON that is one array of records or strings, or records over several lines, as a stream.

The standard library parses each item, and this module only moves a window over the file. Of the streaming
libraries, json-stream is 2.4 times slower on web pages, and ijson turns a lone surrogate into `?` in silence
and is 4.5 times slower on one long document.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from bese.corpus.chunks import Notes, check_document_size
from bese.corpus.options import ReadOptions
from bese.corpus.readers.decoding import DecodedFile
from bese.corpus.readers.fields import text_of
from bese.errors import InputError

NOT_SPACE = re.compile(r"[^ \t\r\n]")
LONGEST_ATOM = 16  # An error this near the buffer's end may come from a value that the buffer cuts off.


def json_documents(content: DecodedFile, options: ReadOptions, notes: Notes) -> Iterator[bytes]:
    reader = _ValueReader(content)
    for value in reader.values():
        try:
            record = {options.text_field: value} if isinstance(value, str) else value
            yield text_of(record, options.text_field)
        except ValueError as error:
            # Finding the line takes a search of the buffer, and only the first bad record is ever shown.
            place = "" if "skipped" in notes.messages else reader.place()
            notes.report_bad_record(f"{place}: {error}", options)


class _ValueReader:
    def __init__(self, content: DecodedFile) -> None:
        self._name, self._blocks = content.file.name, content.text_blocks()
        self._decoder = json.JSONDecoder(parse_int=float)  # int() would refuse a very long number.
        self._text, self._at, self._lines_dropped = "", 0, 0

    def values(self) -> Iterator[Any]:
        if self._take("["):
            closed = self._take("]")
            while not closed:
                yield self._value()
                closed = self._take("]")
                if not closed and not self._take(","):
                    raise self._broken("expected , or ]" if self._peek() else "the array is cut short")
            if self._peek():
                raise self._broken("more follows the array")
        while self._peek():
            yield self._value()

    def place(self) -> str:
        lines = self._lines_dropped + self._text.count("\n", 0, self._at)
        return f"{self._name}, line {lines + 1}"

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if end + LONGEST_ATOM < len(self._text) or not self._read_more():
                    self._at = end
                    return value
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos + LONGEST_ATOM > len(self._text)
                if not cut_off or not self._read_more():
                    self._at = error.pos
                    cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
                    raise self._broken(cause) from None

    def _peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end."""
        while not (found := NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        """Move past the next character if it is this one, and return whether it was."""
        if self._peek() != character:
            return False
        self._at += 1
        return True

    def _read_more(self) -> bool:
        """Make the unread text at least twice as long, so that a long value is parsed only a few times."""
        unread, more = len(self._text) - self._at, bytearray()
        check_document_size(unread, self.place())
        while len(more) <= unread and (block := next(self._blocks, None)) is not None:
            more += block
        if more:
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more.decode(), 0
        return bool(more)

    def _broken(self, cause: str) -> InputError:
        return InputError(f"{self.place()}: it is not valid JSON: {cause}. Mend the file, or copy it again.")
