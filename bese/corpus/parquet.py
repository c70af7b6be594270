"""Parquet: one column of strings. Arrow already holds it as bytes and offsets."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow
import pyarrow.parquet

from bese.corpus.chunks import CHUNK_BYTES, Chunk, Notes, ReadyChunk
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.records import list_names
from bese.corpus.storage import Content, StoredFile
from bese.corpus.utf8 import valid_utf8_until
from bese.errors import InputError
from bpe_fast.batch import PADDING, Batch

LARGEST_WHOLE_GROUP = 8 * CHUNK_BYTES  # a larger row group is read in pieces, in order


def parquet_chunks(
    content: Content, stream: BinaryIO, options: ReadOptions, chunk_bytes: int
) -> Iterator[Chunk]:
    if content.as_stored and content.file.seekable:
        yield from _chunks(content.file, stream, options, chunk_bytes, shared=True)
        return
    with tempfile.TemporaryFile() as copy:  # the index is at the end, and a stream cannot seek
        copy.writelines(content.blocks())
        yield from _chunks(content.file, copy, options, chunk_bytes, shared=False)


def _chunks(
    file: StoredFile, stream: Any, options: ReadOptions, chunk_bytes: int, shared: bool
) -> Iterator[Chunk]:
    reader, field = _open(stream), options.text_field
    _check_column(file.name, reader.schema_arrow, field)
    rows_before, stored_per_row = 0, (file.size or 0) / max(reader.metadata.num_rows, 1)
    for group in range(reader.num_row_groups):
        rows = reader.metadata.row_group(group).num_rows
        size = reader.metadata.row_group(group).total_byte_size
        if shared and size <= LARGEST_WHOLE_GROUP and rows <= LARGEST_WHOLE_GROUP // 1024:
            yield RowGroup(file, group, rows_before, int(rows * stored_per_row), options)
            rows_before += rows
            continue
        # A dictionary can make rows far larger than their stored size, so their number is capped too.
        step = int(np.clip(rows * chunk_bytes // max(size, 1), 1, chunk_bytes // 256))
        for piece in reader.iter_batches(step, [group], [field], use_threads=False):
            notes = Notes()
            batch = _to_batch(piece.column(field), file.name, rows_before, options, notes)
            yield ReadyChunk(batch, int(len(piece) * stored_per_row), notes)
            rows_before += len(piece)


@dataclass(frozen=True)
class RowGroup:
    file: StoredFile
    group: int
    rows_before: int
    stored_bytes: int
    options: ReadOptions

    def load(self, notes: Notes) -> Batch:
        with self.file.open() as stream:
            table = _open(stream).read_row_group(self.group, [self.options.text_field], use_threads=False)
        return _to_batch(
            table.column(self.options.text_field).combine_chunks(),
            self.file.name,
            self.rows_before,
            self.options,
            notes,
        )


def _open(stream: Any) -> Any:
    return pyarrow.parquet.ParquetFile(
        stream, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _check_column(name: str, schema: Any, field: str) -> None:
    if field not in schema.names:
        found = "is missing"
    else:
        kind = schema.field(field).type
        kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
        if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null"):
            return
        found = f"holds {kind}, not strings"
    raise InputError(
        f'{name}: the column "{field}" {found}; the columns are {list_names(schema.names)}. --text-field '
        "picks another."
    )


def _to_batch(column: Any, name: str, rows_before: int, options: ReadOptions, notes: Notes) -> Batch:
    if len(column) == 0:
        return Batch.of([])
    column = column.cast(pyarrow.large_binary())
    _, offset_buffer, data_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[column.offset :][: len(column) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    batch = Batch(np.concatenate([data, np.zeros(PADDING, np.uint8)]), offsets - offsets[0])
    cuts_a_character = (batch.data[batch.offsets] >> 6 == 0b10).any()
    is_text = not cuts_a_character and valid_utf8_until(batch.data, 0, batch.size) == batch.size
    if not column.null_count and (is_text or options.encoding == BINARY):
        return batch
    texts = []
    for row, text in enumerate(column.to_pylist(), rows_before + 1):
        if text is None:
            notes.refuse(f'{name}, row {row}: "{options.text_field}" is null, not a string.', options)
        elif options.encoding != BINARY and text.decode(errors="ignore").encode() != text:
            notes.refuse(f"{name}, row {row}: it is not UTF-8. --encoding binary takes any bytes.", options)
        else:
            texts.append(text)
    return Batch.of(texts)
