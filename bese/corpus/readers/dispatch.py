"""Choose each file's format, and call the reader that cuts it into chunks."""

import re
from collections.abc import Generator, Iterable, Iterator

from bese.corpus.chunks import REMOTE_CHUNK_BYTES, Chunk, LoadedChunk, Notes, group_documents
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.csv_file import csv_documents
from bese.corpus.readers.decoding import DecodedFile
from bese.corpus.readers.json_array import json_documents
from bese.corpus.readers.jsonl import jsonl_chunks
from bese.corpus.readers.text import TextFiles, text_documents
from bese.corpus.suffixes import format_by_suffix
from bese.errors import InputError
from bese.storage.stored_file import StoredFile

COST_OF_OPENING = 1 << 12  # Opening a file takes about as long as reading this many bytes.
RECORD = re.compile(rb'\s*\{\s*"')
ARRAY = re.compile(rb'\s*\[\s*(\{\s*"|"|\]\s*\Z)')
ARRAY_OF_RECORDS = re.compile(rb'\s*\[\s*\{\s*"')
OVER_SEVERAL_LINES = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")


def file_chunks(
    files: Iterable[StoredFile], options: ReadOptions, chunk_bytes: int
) -> Generator[Chunk, None, None]:
    """Yield the files' chunks in order. Small text files share a chunk, so that workers open them."""
    small: list[StoredFile] = []
    held = 0
    for file in files:
        is_small = file.size is not None and file.size < chunk_bytes and file.name.lower().endswith(".txt")
        is_small &= options.format in ("auto", "txt") and file.seekable
        if small and (held >= chunk_bytes or not is_small):
            yield TextFiles(tuple(small), options)
            small, held = [], 0
        if is_small:
            small.append(file)
            held += (file.size or 0) + COST_OF_OPENING
            continue
        size = REMOTE_CHUNK_BYTES if file.remote else chunk_bytes
        with file.open() as stream:
            yield from _chunks_of(DecodedFile(file, stream, options), options, size)
    if small:
        yield TextFiles(tuple(small), options)


def _chunks_of(content: DecodedFile, options: ReadOptions, chunk_bytes: int) -> Generator[Chunk, None, None]:
    kind = choose_format(content, options)
    if kind == "jsonl":
        yield from jsonl_chunks(content, options, chunk_bytes)
    elif kind == "parquet":
        from bese.corpus.readers.parquet import parquet_chunks  # pyarrow takes a while to import.

        yield from parquet_chunks(content, options, chunk_bytes)
    elif kind == "arrow":
        from bese.corpus.readers.arrow import arrow_chunks

        yield from arrow_chunks(content, options, chunk_bytes)
    else:
        notes = Notes()
        for batch in group_documents(_documents_of(content, kind, options, notes), chunk_bytes):
            yield LoadedChunk(batch, content.take_progress(), notes.take())


def _documents_of(content: DecodedFile, kind: str, options: ReadOptions, notes: Notes) -> Iterator[bytes]:
    if kind == "txt":
        return text_documents(content, options)
    if kind == "json":
        return json_documents(content, options, notes)
    return csv_documents(content, options, notes, kind)


def choose_format(content: DecodedFile, options: ReadOptions) -> str:
    """Choose by a Parquet or Arrow signature, or else the flag, the suffix, or the first characters."""
    head = content.head
    kind = format_by_suffix(content.file.name) if options.format == "auto" else options.format
    if content.table_format:
        return content.table_format
    if kind in ("parquet", "arrow") and options.encoding != BINARY:
        raise InputError(
            f"{content.file.name}: it does not begin as {kind.title()} files do. Name its real format with "
            "--format, or copy it again."
        )
    if kind == "jsonl" and options.format == "auto" and not options.legacy and ARRAY_OF_RECORDS.match(head):
        return "json"
    if kind == "json":  # JSONL often has that name.
        return "json" if OVER_SEVERAL_LINES.match(head) else "jsonl"
    if kind or options.encoding == BINARY:
        return kind or "txt"
    if RECORD.match(head):
        return "json" if OVER_SEVERAL_LINES.match(head) else "jsonl"
    return "json" if ARRAY.match(head) else "txt"
