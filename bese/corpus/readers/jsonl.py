"""Read JSONL, which has one record on each line. Only LF ends a line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import orjson

from bese.corpus.chunks import CHUNK_BYTES, Chunk, Notes, check_document_size, thread_scratch
from bese.corpus.options import ReadOptions
from bese.corpus.readers.decoding import DecodedFile
from bese.corpus.readers.fields import text_of
from bese.corpus.readers.jsonl_scan import NEWLINE, count_lines, scan_lines
from bese.corpus.readers.utf8 import valid_utf8_until
from bese.storage.stored_file import StoredFile
from bpe_fast.batch import PADDING, Batch

SHORTEST_RECORD = len(b'{"":""}\n')
SLACK = 2 * PADDING  # after the last line: for its newline, and for reading whole blocks


def jsonl_chunks(content: DecodedFile, options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    """Yield byte ranges for workers to read by themselves, or else the lines that a stream gives."""
    file = content.file
    if content.is_stored_plain and file.seekable and file.size is not None:
        for start in range(0, file.size, chunk_bytes):
            yield LineRange(file, start, min(chunk_bytes, file.size - start), options)
        return
    pending, lines_before = bytearray(), 0
    for block in content.blocks(chunk_bytes):
        whole = block.rfind(b"\n") + 1
        if whole:
            yield LinesChunk(file.name, pending, block, whole, lines_before, content.take_progress(), options)
            pending, lines_before = bytearray(), lines_before + count_lines(np.frombuffer(block, np.uint8))
        pending += memoryview(block)[whole:]
        check_document_size(len(pending), f"{file.name}, line {lines_before + 1}")
    yield LinesChunk(file.name, pending, b"", 0, lines_before, content.take_progress(), options)


@dataclass(frozen=True)
class LinesChunk:
    """This chunk holds whole lines that were read from a stream: `start`, then `whole` bytes of `block`."""

    name: str
    start: bytearray
    block: bytes
    whole: int
    lines_before: int
    stored_bytes: int
    options: ReadOptions

    def load(self, notes: Notes) -> Batch:
        size = len(self.start) + self.whole
        data = thread_scratch().array("lines", size + SLACK, np.uint8)
        parts = np.frombuffer(self.start, np.uint8), np.frombuffer(self.block, np.uint8, self.whole)
        np.concatenate(parts, out=data[:size])
        return _parse(data, 0, size, self.options, notes, self._locate)

    def _locate(self, offset: int, line: int) -> str:
        return f"{self.name}, line {self.lines_before + line}"


@dataclass(frozen=True)
class LineRange:
    """This chunk loads the lines that begin in a range of a file's bytes, wherever they end."""

    file: StoredFile
    start: int
    stored_bytes: int
    options: ReadOptions

    def load(self, notes: Notes) -> Batch:
        before = min(self.start, 1)  # The byte before tells whether a line begins at `start`.
        size = before + self.stored_bytes
        data = thread_scratch().array("lines", size + SLACK, np.uint8)
        with self.file.open() as stream:
            stream.seek(self.start - before)
            if stream.readinto(data[:size].data) != size:  # type: ignore[attr-defined]
                raise self.file.changed_error()
            first = _line_end(data, 0, size) if before else 0
            if first < size and data[size - 1] != NEWLINE:
                rest = np.frombuffer(self._rest_of_line(stream), np.uint8)
                if size + len(rest) + SLACK > len(data):
                    data = np.concatenate([data[:size], rest, np.empty(SLACK, np.uint8)])
                data[size : size + len(rest)] = rest
                size += len(rest)
        return _parse(data, first, size, self.options, notes, self._locate)

    def _rest_of_line(self, stream: BinaryIO) -> bytearray:
        rest = bytearray()
        step = 1 << 16 if self.file.remote else 1 << 13
        while block := stream.read(step):
            line, newline, _ = block.partition(b"\n")
            rest += line
            if newline:
                break
            check_document_size(len(rest), f"{self.file.name}, after offset {self.start}")
            step = min(2 * step, CHUNK_BYTES)
        return rest

    def _locate(self, offset: int, line: int) -> str:
        """Name a line. Counting lines rereads the file, so a skipped record far into it gets an offset."""
        stop = max(self.start - 1, 0)
        if self.options.on_error == "skip" and stop > 16 * CHUNK_BYTES:
            return f"{self.file.name}, offset {stop + offset}"
        with self.file.open() as stream:
            for at in range(0, stop, CHUNK_BYTES):
                line += stream.read(min(CHUNK_BYTES, stop - at)).count(b"\n")
        return f"{self.file.name}, line {line}"


def _line_end(data: np.ndarray, at: int, stop: int) -> int:
    """Return the place after the first newline from `at` on, or `stop`."""
    step = 1 << 12
    while at < stop:
        if (found := data[at : min(at + step, stop)].tobytes().find(b"\n")) >= 0:
            return at + found + 1
        at, step = at + step, 2 * step
    return stop


def _parse(
    data: np.ndarray,
    at: int,
    stop: int,
    options: ReadOptions,
    notes: Notes,
    locate: Callable[[int, int], str],
) -> Batch:
    """Return the documents in `data[at:stop]`. `locate` names a line, from its offset and its number."""
    data[stop] = NEWLINE
    if at < stop:
        stop += 1  # The last line may have lacked its newline.
    scratch, key = thread_scratch(), np.frombuffer(bytearray(options.text_field.encode()), np.uint8)
    out = Batch(
        scratch.array("texts", stop + SLACK, np.uint8),
        scratch.array("offsets", stop // SHORTEST_RECORD + 2, np.int64),
    )
    out.offsets[0] = count = valid_until = 0
    while at < stop:
        if at >= valid_until:
            valid_until = valid_utf8_until(data, at, stop)
        at, count = scan_lines(data, at, valid_until, key, out, count)
        if at == stop:
            break
        line_start, at = at, _line_end(data, at, stop)
        try:
            text = parse_line(data[line_start:at].tobytes(), options.text_field)
        except ValueError as error:
            place = ""  # Only a chunk's first bad record is ever shown.
            if not notes.skipped:
                place = locate(line_start, int(np.count_nonzero(data[:line_start] == NEWLINE)) + 1)
            notes.report_bad_record(f"{place}: {error}", options)
            continue
        if text is not None:
            out.offsets[count + 1] = end = out.offsets[count] + len(text)
            out.data[end - len(text) : end] = np.frombuffer(text, np.uint8)
            count += 1
    return Batch(out.data, out.offsets[: count + 1])


def parse_line(line: bytes, field: str) -> bytes | None:
    """Return the text as orjson reads it, or None for a blank line. Raise ValueError with the cause."""
    try:
        text = line.decode("utf-8-sig").rstrip(" \t\r\n")  # Joined files have a BOM in the middle.
        return text_of(orjson.loads(text), field) if text else None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start + 1} of the line is not UTF-8. Name the file's --encoding."
        ) from None
    except orjson.JSONDecodeError as error:
        remedy = "Each line must be one record."
        if "}\r{" in text:
            remedy = "Lines must end in LF, not in CR alone."
        elif "\0" in text:
            remedy = "It holds NUL bytes, so the file is damaged or has another --encoding."
        elif text.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
            remedy = "JSON has no NaN or Infinity; --format json allows them."
        elif text == "{" or text.startswith("["):
            remedy = "For an array, or records over several lines, pass --format json."
        raise ValueError(f"it is not valid JSON at column {error.colno}: {error.msg}. {remedy}") from None
