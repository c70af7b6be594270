"""Read Arrow and Feather files, and any Arrow column of strings. Like a Batch, it holds bytes and offsets."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow

from bese.corpus.chunks import CHUNK_BYTES, Chunk, LoadedChunk, Notes, check_document_size
from bese.corpus.options import BINARY, ReadOptions
from bese.corpus.readers.decoding import DecodedFile
from bese.corpus.readers.fields import column_error, find_column
from bese.corpus.readers.utf8 import valid_utf8_until
from bese.errors import InputError
from bpe_fast.batch import PADDING, Batch

MAX_INDEX_BYTES = 1 << 27  # Four bytes of text, read as a size, give more. A text may hold the marks too.
END_OF_STREAM = bytes(4)  # the last message's length
JOINED_TABLES = "more follows the end of its table. Keep each table in a file of its own."
LARGE_BYTES = pyarrow.large_binary()
OFFSET_TYPES = {
    pyarrow.string(): np.int32,
    pyarrow.binary(): np.int32,
    pyarrow.large_string(): np.int64,
    LARGE_BYTES: np.int64,
}
AS_BYTES = {
    pyarrow.string(): pyarrow.binary(),
    pyarrow.large_string(): pyarrow.large_binary(),
    pyarrow.string_view(): pyarrow.binary_view(),
}


def arrow_chunks(content: DecodedFile, options: ReadOptions, chunk_bytes: int) -> Iterator[Chunk]:
    name = content.file.name
    is_stream = not content.plain_stream.head.startswith((b"ARROW1", b"FEA1"))
    read_columns = _stream_columns if is_stream else _file_columns
    columns = map(_validated, read_columns(content, options))
    progress_left = content.file.size or 0
    for chunk in column_chunks(columns, name, options, chunk_bytes):
        progress = min(chunk.stored_bytes, progress_left)  # The text is about as large as the file.
        progress_left -= progress
        yield LoadedChunk(chunk.batch, progress, chunk.notes)


def column_chunks(
    columns: Iterable[Any], name: str, options: ReadOptions, chunk_bytes: int, rows_before: int = 0
) -> Iterator[LoadedChunk]:
    """Cut a column into chunks. `columns` yields its consecutive parts."""
    for column in columns:
        if column.type in (pyarrow.string_view(), pyarrow.binary_view()):  # Older pyarrows cannot size one.
            column = column.cast(LARGE_BYTES)
        step = rows_per_chunk(len(column), column.nbytes, chunk_bytes)
        for first in range(0, len(column), step):
            notes = Notes()
            batch = column_to_batch(column.slice(first, step), name, rows_before + first, options, notes)
            yield LoadedChunk(batch, batch.size, notes)
        rows_before += len(column)


def rows_per_chunk(rows: int, stored_bytes: int, chunk_bytes: int) -> int:
    # A dictionary can make rows far larger than their stored size, so their number is capped too.
    return max(min(rows * chunk_bytes // max(stored_bytes, 1), chunk_bytes // 256), 1)


def find_text_column(name: str, schema: Any, field: str) -> int:
    index = find_column(name, schema.names, field)
    if not holds_text(schema.types[index]):
        raise column_error(name, schema.names, field, f"holds {schema.types[index]}, not strings")
    return index


def holds_text(kind: Any) -> bool:
    kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary", "null")


def column_to_batch(column: Any, name: str, rows_before: int, options: ReadOptions, notes: Notes) -> Batch:
    """Copy a column's buffers into a batch. Only a column with a bad row is read row by row."""
    if len(column) == 0:
        return Batch.of([])
    if isinstance(column, pyarrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.cast(LARGE_BYTES).combine_chunks()
    if column.type not in OFFSET_TYPES:  # A cast imports pyarrow.compute, which takes 0.15 s.
        column = column.cast(LARGE_BYTES)
    _, offset_buffer, data_buffer = column.buffers()
    kind = OFFSET_TYPES[column.type]
    offsets = np.frombuffer(offset_buffer, kind, column.offset + len(column) + 1)[column.offset :].astype(
        np.int64
    )
    check_document_size(int(np.diff(offsets).max()), name)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    batch = Batch(np.concatenate([data, np.zeros(PADDING, np.uint8)]), offsets - offsets[0])
    cuts_a_character = (batch.data[batch.offsets] >> 6 == 0b10).any()  # A row begins with a continuation.
    is_text = not cuts_a_character and valid_utf8_until(batch.data, 0, batch.size) == batch.size
    if not column.null_count and (is_text or options.encoding == BINARY):
        return batch
    texts = []
    for row, text in enumerate(column.cast(LARGE_BYTES).to_pylist(), rows_before + 1):
        if text is None:
            notes.report_bad_record(
                f'{name}, row {row}: "{options.text_field}" is null, not a string.', options
            )
        elif options.encoding != BINARY and text.decode(errors="ignore").encode() != text:
            notes.report_bad_record(
                f"{name}, row {row}: it is not UTF-8. --encoding binary takes any bytes.", options
            )
        else:
            texts.append(text)
    return Batch.of(texts)


def refuse_joined_tables(name: str, stream: Any, magic: bytes, reached: int, options: ReadOptions) -> None:
    """Refuse what `cat` makes of two files that each end with an index, its size and `magic`.

    The last index counts from its own file's start, and accounts for `reached` bytes. So that file begins no
    later than at the number of bytes left over, which is small unless another file comes before it. An older
    pyarrow reads the first file's table by that index, and then the seam lies among the bytes after it.
    """
    if options.legacy:
        return
    size = stream.seek(-4 - len(magic), os.SEEK_END)
    left_over = size - int.from_bytes(stream.read(4), "little") - reached
    for stop in (*range(left_over, 0, -CHUNK_BYTES), *range(reached + left_over, reached, -CHUNK_BYTES)):
        start = stream.seek(max(stop - min(left_over, CHUNK_BYTES) - 4 - len(magic), 0))
        block = stream.read(stop - start + len(magic) + 1)
        for seam in re.finditer(2 * magic + b"[\0\x15]", block):  # Padding or a page header follows.
            index_size = int.from_bytes(block[seam.start() - 4 : seam.start()], "little")
            if 2 * len(magic) < index_size < min(start + seam.start(), MAX_INDEX_BYTES):
                raise InputError(f"{name}: {JOINED_TABLES}")


def _file_columns(content: DecodedFile, options: ReadOptions) -> Iterator[Any]:
    """Read Arrow's file format, which Feather uses. Its index is at the end."""
    name, field = content.file.name, options.text_field
    with content.open_seekable() as stream:
        if content.plain_stream.head.startswith(b"FEA1"):
            from pyarrow import feather

            refuse_joined_tables(name, stream, b"FEA1", 0, options)
            table = feather.read_table(stream, use_threads=False)
            yield from table.column(find_text_column(name, table.schema, field)).chunks
            return
        index = find_text_column(name, pyarrow.ipc.open_file(stream).schema, field)
        only_text = pyarrow.ipc.IpcReadOptions(included_fields=[index], use_threads=False)
        reader = pyarrow.ipc.open_file(stream, options=only_text)
        reached = 0
        with contextlib.suppress(pyarrow.ArrowException, OSError, ValueError):  # The loop below reports it.
            reader.get_batch(reader.num_record_batches - 1)
            reached = stream.tell()
        refuse_joined_tables(name, stream, b"ARROW1", reached, options)
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number).column(0)


def _stream_columns(content: DecodedFile, options: ReadOptions) -> Iterator[Any]:
    """Read Arrow's stream format, which Hugging Face datasets are saved in."""
    name, stream = content.file.name, content.plain_stream
    reader = pyarrow.ipc.open_stream(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
    index = find_text_column(name, reader.schema, options.text_field)
    for batch in reader:
        yield batch.column(index)
    # pyarrow takes the end of the file for the end of the stream, and ignores what follows the real end.
    if stream.last_read != END_OF_STREAM:
        raise InputError(f"{name}: it has no end mark, so it is cut short. Copy it again.")
    if stream.read(1):
        raise InputError(f"{name}: {JOINED_TABLES}")


def _validated(column: Any) -> Any:
    """Check the offsets, which pyarrow trusts. Bad UTF-8 passes here, since it is reported by row."""
    column.validate()
    column = column.view(AS_BYTES[column.type]) if column.type in AS_BYTES else column
    column.validate(full=True)
    return column
