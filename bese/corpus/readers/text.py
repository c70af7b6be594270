"""Plain text gives a document for each file, section, paragraph, line, or stretch between separators."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from bese.corpus.chunks import Notes, check_document_size
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.csv_file import looks_like_table
from bese.corpus.readers.decoding import DecodedFile
from bese.errors import InputError
from bese.storage.stored_file import StoredFile
from bpe_fast import Batch

PARAGRAPH_BREAK = re.compile(rb"\n(?:[ \t]*\r?\n)+")
LINE_BREAK = re.compile(rb"\n")
OUTER_BREAKS = re.compile(rb"\A(?:[ \t]*\r?\n)+")
BETWEEN_CHARACTERS = re.compile(rb"(?![\x80-\xbf])")
LESSER_BREAKS = [LINE_BREAK, re.compile(rb" "), BETWEEN_CHARACTERS]
JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"([^"\\\n]|\\.)*+"\s*,\s*"')
SWAP_CR_AND_LF = bytes.maketrans(b"\r\n", b"\n\r")  # for a file whose lines end in CR alone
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
        for file in self.files:
            with file.open() as stream:
                documents += text_documents(DecodedFile(file, stream, self.options), self.options)
        return Batch.of(documents)


def text_documents(content: DecodedFile, options: ReadOptions) -> Iterator[bytes]:
    name = content.file.name
    if content.table_format:
        raise InputError(f"{name}: it is a table, not text. Rename it to end in .{content.table_format}.")
    blocks = content.blocks() if options.encoding == BINARY else content.text_blocks()
    if options.format == "auto" and options.encoding != BINARY and not options.legacy:
        kind = "json" if JSON_START.match(content.head) else ""
        if kind := kind or ("csv" if looks_like_table(content.head, options.text_field) else ""):
            raise InputError(
                f"{name}: it would be read as plain text, but looks like {kind.upper()}. Pass --format "
                f"{kind} to read its records, or --format txt to read it as it is."
            )
    ends_in_cr = b"\r" in content.head[:-1] and b"\n" not in content.head and not options.legacy
    if ends_in_cr and options.newlines == "lf":
        return _cut((block.replace(b"\r", b"\n") for block in _with_lf(blocks)), options, name)
    if ends_in_cr and options.txt_documents in ("line", "paragraph"):
        documents = _cut((block.translate(SWAP_CR_AND_LF) for block in blocks), options, name)
        return (document.translate(SWAP_CR_AND_LF) for document in documents)
    return _cut(_with_lf(blocks) if options.newlines == "lf" else blocks, options, name)


def _cut(blocks: Iterator[bytes], options: ReadOptions, name: str) -> Iterator[bytes]:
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
