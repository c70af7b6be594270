"""Reduce each document of the shards to a row of counts and hashes. This module never reads the source."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from bese.corpus.hashing import Keys, hash_documents
from bese.formats.byte_table import ByteTable
from bese.shards.token_stream import TokenBlock
from bese.tokenizers.loss import Loss
from bese.verifier.inputs import SplitInputs, marker_bytes
from bese.verifier.leaks import ValidationText
from bese.verifier.source_digests import letters_of
from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import get
from bpe_fast.jit import kernel

PROBE_TOKENS = 1 << 16
SHARD_ROW = np.dtype(
    [
        ("start", "i8"),  # in the split's tokens
        ("tokens", "i8"),  # with the marks
        ("counted", "i8"),  # the bytes that the evaluator would count: one of the next two
        ("by_table", "i8"),
        ("by_sidecar", "i8"),
        ("unknowns", "i8"),  # <unk> tokens
        ("hash", "u8"),  # of the decoded text
        ("letters", "u8"),  # a hash of `letters_of` that text
        ("token_hash", "u8"),
    ]
)
WrongLengths = Counter[tuple[int, int, int]]  # occurrences by id, claimed length and true length


class BlockDigest(NamedTuple):
    shard: int
    tokens: int
    crc32: int
    ids_out_of_range: int
    highest_id: int
    rows: np.ndarray  # SHARD_ROW. Where the shards have no documents, one row covers the block.
    blame: WrongLengths
    leaked: np.ndarray  # the validation documents that its text leaks


def digest_block(
    split: SplitInputs, keys: Keys, decode: bool, validation: ValidationText | None, block: TokenBlock
) -> BlockDigest:
    tokens = block.read()
    if split.has_documents:
        ids, offsets, start = block.documents(tokens)
    else:
        ids, offsets, start = tokens, np.array([0, len(tokens)]), block.start
    highest = int(tokens.max(initial=0))
    ids_out_of_range = int(np.count_nonzero(tokens >= split.id_limit)) if highest >= split.id_limit else 0
    can_decode = split.tokenizer and split.has_documents and len(ids)
    decoded = decode_documents(split, ids, offsets) if can_decode and (decode or validation) else None
    rows = digest_documents(split, keys, decoded if decode else None, ids, offsets, start)
    leaked = validation.find_leaks(decoded)[:, 1] if validation and decoded else np.zeros(0, np.int64)
    blame = _blame(split, ids, start) if split.may_miscount and len(ids) else Counter()
    return BlockDigest(
        block.shard, len(tokens), zlib_ng.crc32(tokens.data), ids_out_of_range, highest, rows, blame, leaked
    )


def decode_block(split: SplitInputs, block: TokenBlock) -> Batch:
    ids, offsets, _ = block.documents(block.read())
    return decode_documents(split, ids, offsets).copy() if len(ids) else Batch.of([])


def digest_documents(
    split: SplitInputs, keys: Keys, decoded: Batch | None, ids: np.ndarray, offsets: np.ndarray, start: int
) -> np.ndarray:
    """Return a SHARD_ROW for each document. The first begins at `start` in the split's tokens."""
    rows, tokenizer = np.zeros(len(offsets) - 1, SHARD_ROW), split.tokenizer
    if len(rows) == 0:
        return rows
    rows["start"], rows["tokens"] = start + offsets[:-1], np.diff(offsets)
    id_bytes = Batch(np.pad(ids.view(np.uint8), (0, PADDING)), ids.itemsize * offsets)
    rows["token_hash"] = hash_documents(id_bytes, keys)
    if split.table:
        previous = _token_before(split, start)
        rows["by_table"] = _count_by_table(
            split.table, replace_bad_ids(ids, split.id_limit), offsets, previous
        )
    if split.sidecar:
        totals = np.cumsum(split.sidecar.read(start, start + len(ids)), dtype=np.int64)
        rows["by_sidecar"] = np.diff(np.append(0, totals)[offsets])
    rows["counted"] = rows["by_sidecar" if split.counts_by_sidecar else "by_table"]
    if tokenizer and Loss.DROPS_UNKNOWNS in tokenizer.loss:
        rows["unknowns"] = _occurrences(tokenizer.specials.unk, ids, offsets)
    if decoded:
        rows["hash"] = hash_documents(decoded, keys)
        if split.may_miscount:
            rows["letters"] = hash_documents(letters_of(decoded), keys)
    return rows


def replace_bad_ids(ids: np.ndarray, limit: int) -> np.ndarray:
    """Replace each id that is out of range with 0, since kernels check no bounds. `check_ids` reports it."""
    return ids if ids.max(initial=0) < limit else np.where(ids < limit, ids, 0).astype(ids.dtype)


def decode_documents(split: SplitInputs, ids: np.ndarray, offsets: np.ndarray) -> Batch:
    assert split.tokenizer
    marks = split.stream.marks
    if not set(marks.ids) <= set(split.tokenizer.specials.controls.values()):  # Controls decode to nothing.
        ids, offsets = marks.strip(ids, offsets)
    return split.tokenizer.decode_documents(replace_bad_ids(ids, split.id_limit), offsets)


def first_documents(split: SplitInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the documents, without their marks, within the split's first PROBE_TOKENS."""
    stream = split.stream
    ids, starts = stream.read(0, PROBE_TOKENS), np.zeros(1, np.int64)
    if stream.index and len(ids):
        ends = next(stream.index.document_ends(next(file for file in stream.files if file.tokens)))
        starts = np.append(starts, ends[ends < len(ids)])
    elif split.has_documents and len(ids):
        starts = stream.document_starts(0, ids)
    return stream.marks.strip(ids, np.append(starts, len(ids)))


def _occurrences(token: int | None, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.diff(np.searchsorted(np.flatnonzero(ids == token), offsets))


def _token_before(split: SplitInputs, start: int) -> int:
    """Return the token before `start`. At 0, return the mark that stands before each later document."""
    if start:
        token = int(split.stream.read(start - 1, start)[0])
    elif split.stream.cutting_mark is not None:
        token = split.stream.cutting_mark
    elif split.tokenizer:
        token = split.tokenizer.bos_id
    else:
        token = int(split.stream.read(0, 1)[0]) if split.stream.tokens else 0
    return token if token < split.id_limit else 0


def _blame(split: SplitInputs, ids: np.ndarray, start: int) -> WrongLengths:
    """Count the tokens whose claimed length is not their true one."""
    assert split.tokenizer
    ids = replace_bad_ids(np.append(_token_before(split, start), ids), split.id_limit)
    if split.sidecar and split.counts_by_sidecar:
        claimed = split.sidecar.read(start, start + len(ids) - 1)
    else:
        assert split.table
        claimed = split.table.target_bytes(ids[:-1], ids[1:])
    is_mark = np.isin(ids, split.stream.marks.ids)
    as_tokenized = np.where(is_mark, split.tokenizer.bos_id, ids)
    true = np.where(is_mark[1:], 0, split.tokenizer.true_lengths(as_tokenized))
    if not split.tokenizer.table_counts_source:
        true -= marker_bytes(split.tokenizer)[as_tokenized[1:]]
    wrong = np.flatnonzero(claimed != true)
    return Counter(zip(ids[1:][wrong].tolist(), claimed[wrong].tolist(), true[wrong].tolist(), strict=True))


def _count_by_table(table: ByteTable, ids: np.ndarray, offsets: np.ndarray, previous: int) -> np.ndarray:
    counted = np.empty(len(offsets) - 1, np.int64)
    _count_bytes(
        ids, offsets, previous, table.base_bytes, table.has_leading_space, table.is_boundary_token, counted
    )
    return counted


@kernel
def _count_bytes(
    ids: np.ndarray,
    offsets: np.ndarray,
    previous: int,
    base_bytes: np.ndarray,
    has_leading_space: np.ndarray,
    is_boundary_token: np.ndarray,
    counted: np.ndarray,
) -> None:
    """Sum the evaluator's formula over each document. `previous` is the token before the first."""
    for document in range(len(counted)):
        total = 0
        for at in range(offsets[document], offsets[document + 1]):
            token = get(ids, at)
            total += get(base_bytes, token) + (has_leading_space[token] and not is_boundary_token[previous])
            previous = token
        counted[document] = total
