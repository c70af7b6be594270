"""Plain text gives a document for each file, section, paragraph, line, or stretch between separators."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bese.corpus.chunks import Notes, check_document_size
from bese.corpus.duplicate_warning import hash_file_starts
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.csv_header import looks_like_table
from bese.corpus.readers.decoded_file import DecodedFile
from bese.corpus.readers.text_field import looks_like_records
from bese.corpus.storage.stored_file import StoredFile
from bese.errors import InputError
from bpe_fast import Batch

PARAGRAPH_BREAK = re.compile(rb"\n(?:[ \t]*\r?\n)+")
LINE_BREAK = re.compile(rb"\n")
OUTER_BREAKS = re.compile(rb"\A(?:[ \t]*\r?\n)+")
BETWEEN_CHARACTERS = re.compile(rb"(?![\x80-\xbf])")
LESSER_BREAKS = [LINE_BREAK, re.compile(rb" "), BETWEEN_CHARACTERS]
SHORTEST_CUT, MIN_SECTIONS, LONGEST_SECTION = 1024, 20, 1 << 16
BREAK_WINDOW = 1 << 18  # how far a section runs on in search of a paragraph break


@dataclass(frozen=True)
class TextFiles:
    """This chunk names some small files, and the worker that loads it opens them."""

    files: tuple[StoredFile, ...]
    options: ReadOptions

    @property
    def stored_bytes(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def load(self, notes: Notes) -> Batch:
        documents: list[bytes] = []
        spans = []
        for file in self.files:
            first = len(documents)
            with file.open() as stream:
                documents += text_documents(
                    DecodedFile(file, stream, self.options.encoding), self.options, notes
                )
            spans.append((file.name, first, len(documents)))
        batch = Batch.of(documents)
        hash_file_starts(batch, spans, notes)
        return batch


def text_documents(content: DecodedFile, options: ReadOptions, notes: Notes) -> Iterator[bytes]:
    name = content.file.name
    if content.table_format:
        raise InputError(f"{name}: it is a table, not text. Rename it to end in .{content.table_format}.")
    blocks = content.blocks() if options.encoding == BINARY else content.text_blocks()
    if options.newlines == "lf":
        blocks = _with_lf(blocks)
    if looks_like_records(content.head, options.text_field):
        notes.messages["jsonl"] = (
            f"{name} is read as plain text, but looks like JSONL. If so, pass --format jsonl."
        )
    elif options.format == "auto" and looks_like_table(content.head, options.text_field):
        notes.messages["csv"] = f"{name} is read as plain text, but looks like CSV. If so, pass --format csv."
    if options.encoding != BINARY and b"\r" in content.head[:-1] and b"\n" not in content.head:
        notes.messages["cr"] = f"{name} has lines that end in CR alone, which is kept and ends no line."
    if options.encoding == "utf-8" and b"\0" in content.head:
        notes.messages["nul"] = (
            f"{name} holds NUL bytes, which are kept. If it is UTF-16 with no BOM, pass --encoding utf-16-le."
        )
    for document in _cut(blocks, options, name):
        if options.encoding != BINARY and "crlf" not in notes.messages and b"\r\n" in document:
            notes.messages["crlf"] = (
                f"{name} has CRLF line ends, which are kept. --newlines lf converts them."
            )
        yield document


def _cut(blocks: Iterator[bytes], options: ReadOptions, name: str) -> Iterable[bytes]:
    if options.txt_documents == "file":
        return _between(blocks, None, name)
    if options.txt_documents == "section":
        return _sections(blocks)
    if options.txt_documents == "separator":
        return filter(None, _between(blocks, re.compile(re.escape(options.separator.encode())), name))
    pieces = _between(blocks, LINE_BREAK if options.txt_documents == "line" else PARAGRAPH_BREAK, name)
    return filter(
        None, (OUTER_BREAKS.sub(b"", piece).removesuffix(b"\n").removesuffix(b"\r") for piece in pieces)
    )


def _between(blocks: Iterator[bytes], separator: re.Pattern[bytes] | None, name: str) -> Iterator[bytes]:
    """Yield the text between the separator's matches, or with no separator the whole text."""
    pending, search_from = bytearray(), 0
    for block in blocks:
        pending += block
        if separator and len(pending) >= search_from:
            *whole, rest = separator.split(pending)
            yield from whole
            pending = bytearray(rest)
            # Doubling means that a long document is searched only a few times.
            search_from = 2 * len(rest)
        check_document_size(len(pending), name)
    yield from separator.split(pending) if separator else [bytes(pending)]


def _sections(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Cut after paragraph breaks, or lesser ones where there are none. Every byte is kept."""
    text, at, has_paragraphs = b"", 0, False
    while len(text) < MIN_SECTIONS * LONGEST_SECTION and (block := next(blocks, None)) is not None:
        text += block
    size = len(text) if len(text) <= SHORTEST_CUT else min(len(text) // MIN_SECTIONS, LONGEST_SECTION)
    while True:
        while len(text) - at <= size + BREAK_WINDOW and (block := next(blocks, None)) is not None:
            text, at = text[at:] + block, 0
        if at == len(text):
            return
        earliest, latest = at + size, at + size + BREAK_WINDOW
        if found := PARAGRAPH_BREAK.search(text, earliest, latest):
            has_paragraphs = True
        elif not has_paragraphs or latest < len(text):
            found = next(filter(None, (kind.search(text, earliest, latest) for kind in LESSER_BREAKS)), None)
        end = found.end() if found else len(text)
        yield text[at:end]
        at = end


def _with_lf(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Replace CRLF with LF."""
    held = b""  # a CR whose LF may open the next block
    for block in blocks:
        block = held + block
        held = b"\r" if block.endswith(b"\r") else b""
        yield block.removesuffix(held).replace(b"\r\n", b"\n")
    yield held
