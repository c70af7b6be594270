"""Telling each file's format, and cutting files into chunks."""

import re
from collections.abc import Iterable, Iterator

from bese.corpus.chunks import REMOTE_CHUNK_BYTES, Chunk, Notes, ReadyChunk, group_documents
from bese.corpus.json_array import json_documents
from bese.corpus.jsonl import jsonl_chunks
from bese.corpus.listing import SUFFIX_FORMATS, plain_suffix
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.storage import Content, StoredFile
from bese.corpus.text import TextFiles, text_documents
from bese.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
COST_OF_OPENING = 1 << 12  # in bytes read
RECORD = re.compile(rb'\s*\{\s*"')
ARRAY = re.compile(rb'\s*\[\s*(\{\s*"|"|\]\s*\Z)')
OVER_SEVERAL_LINES = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")


def file_chunks(files: Iterable[StoredFile], options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    small: list[StoredFile] = []
    held = 0
    for file in files:
        is_small = file.size is not None and file.size < chunk_bytes and file.name.lower().endswith(".txt")
        is_small &= options.format in ("auto", "txt")
        if small and (held >= chunk_bytes or not is_small):
            yield TextFiles(tuple(small), options)
            small, held = [], 0
        if is_small:
            small.append(file)
            held += (file.size or 0) + COST_OF_OPENING
        else:
            yield from _chunks_of(file, options, REMOTE_CHUNK_BYTES if file.remote else chunk_bytes)
    if small:
        yield TextFiles(tuple(small), options)


def _chunks_of(file: StoredFile, options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    with file.open() as stream:
        content = Content(file, stream, options.encoding)
        kind = choose_format(content, options)
        if kind == "jsonl":
            yield from jsonl_chunks(content, options, chunk_bytes)
        elif kind == "parquet":
            from bese.corpus.parquet import parquet_chunks  # pyarrow takes a while to import

            yield from parquet_chunks(content, stream, options, chunk_bytes)
        else:
            notes = Notes()
            documents = (text_documents if kind == "txt" else json_documents)(content, options, notes)
            for batch in group_documents(documents, chunk_bytes):
                yield ReadyChunk(batch, content.take_progress(), Notes(notes.skipped, dict(notes.messages)))
                notes.skipped = 0


def choose_format(content: Content, options: ReadOptions) -> str:
    """The flag decides, then the suffix, then the content."""
    name, head = content.file.name, content.head
    kind = SUFFIX_FORMATS.get(plain_suffix(name)) if options.format == "auto" else options.format
    if content.is_parquet:
        return "parquet"
    if kind == "json":  # often JSONL under that name
        return "json" if OVER_SEVERAL_LINES.match(head) else "jsonl"
    if kind or options.encoding == BINARY:
        return kind or "txt"
    if plain_suffix(name) in TABLE_SUFFIXES:
        raise InputError(
            f"{name}: tables are not read. Save it as JSONL or Parquet; --format txt takes it as text."
        )
    if RECORD.match(head):
        return "json" if OVER_SEVERAL_LINES.match(head) else "jsonl"
    return "json" if ARRAY.match(head) else "txt"
