"""Read Parquet. Each cell of the text column is a document, and each worker reads its own row groups."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet

from bese.corpus.chunks import CHUNK_BYTES, Chunk, LoadedChunk, Notes
from bese.corpus.options import ReadOptions
from bese.corpus.readers.arrow import column_to_batch, find_text_column, refuse_joined_tables, rows_per_chunk
from bese.corpus.readers.decoding import DecodedFile
from bese.storage.stored_file import StoredFile
from bpe_fast.batch import Batch

LARGEST_WHOLE_GROUP = 8 * CHUNK_BYTES  # A larger row group is read in pieces, in order.
ROW_BYTES = 1024  # A row counts as at least this, since a dictionary hides its real size.
FOOTERS_KEPT = 16

_footers: dict[StoredFile, Any] = {}


def parquet_chunks(content: DecodedFile, options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    file = content.file
    with content.open_seekable() as stream:
        workers_can_seek = content.is_stored_plain and file.seekable
        footer = _keep_footer(file, stream)
        refuse_joined_tables(file.name, stream, b"PAR1", _end_of_pages(footer), options)
        reader = _open(stream, footer, chunk_bytes)
        schema = reader.schema_arrow
        column = schema.names[find_text_column(file.name, schema, options.text_field)]
        rows_before, stored_per_row = 0, (file.size or 0) / max(footer.num_rows, 1)
        for groups, rows, size in _join_small_groups(footer, chunk_bytes):
            if workers_can_seek and max(size, rows * ROW_BYTES) <= LARGEST_WHOLE_GROUP:
                yield RowGroups(file, groups, column, rows_before, int(rows * stored_per_row), options)
                rows_before += rows
                continue
            step = rows_per_chunk(rows, size, chunk_bytes)
            for piece in reader.iter_batches(step, groups, [column], use_threads=False):
                notes = Notes()
                batch = column_to_batch(piece.column(column), file.name, rows_before, options, notes)
                yield LoadedChunk(batch, int(len(piece) * stored_per_row), notes)
                rows_before += len(piece)


@dataclass(frozen=True)
class RowGroups:
    file: StoredFile
    groups: tuple[int, ...]
    column: str
    rows_before: int
    stored_bytes: int
    options: ReadOptions

    def load(self, notes: Notes) -> Batch:
        return (self.read() if self.rows_before else _read_first(self)).load(notes)

    def read(self) -> LoadedChunk:
        with self.file.open() as stream:
            footer = _footers.get(self.file) or _keep_footer(self.file, stream)
            # For a remote file, pyarrow joins neighbouring ranges into one request.
            reader = _open(stream, footer, buffer_size=0, pre_buffer=self.file.remote)
            table = reader.read_row_groups(self.groups, [self.column], use_threads=False)
            column, notes = table.column(self.column), Notes()
            batch = column_to_batch(column, self.file.name, self.rows_before, self.options, notes)
            return LoadedChunk(batch, self.stored_bytes, notes)


_read_first = functools.lru_cache(1)(RowGroups.read)  # Choosing the validation set reads it several times.


def _join_small_groups(footer: Any, chunk_bytes: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Yield runs of row groups that fit a chunk together, each with its rows and its uncompressed size."""
    groups: list[int] = []
    rows = size = 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        joined = max(size + group.total_byte_size, (rows + group.num_rows) * ROW_BYTES)
        if groups and joined > chunk_bytes:
            yield tuple(groups), rows, size
            groups, rows, size = [], 0, 0
        groups.append(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
    if groups:
        yield tuple(groups), rows, size


def _end_of_pages(footer: Any) -> int:
    if not footer.num_row_groups or not footer.num_columns:
        return 0
    last = footer.row_group(footer.num_row_groups - 1).column(footer.num_columns - 1)
    return (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size


def _keep_footer(file: StoredFile, stream: Any) -> Any:
    """Parse the footer and cache it. It lists every row group, so parsing it per chunk is quadratic."""
    footer = pyarrow.parquet.read_metadata(stream)
    if len(_footers) >= FOOTERS_KEPT:
        _footers.clear()
    _footers[file] = footer
    return footer


def _open(stream: Any, footer: Any, buffer_size: int, pre_buffer: bool = False) -> Any:
    return pyarrow.parquet.ParquetFile(
        stream,
        metadata=footer,
        buffer_size=buffer_size,
        pre_buffer=pre_buffer,
        page_checksum_verification=True,
    )
