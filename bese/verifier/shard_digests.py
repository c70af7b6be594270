"""What workers make of the shards: a few numbers for each document. They never see the source."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from bese.corpus.hashing import Keys, hash_documents
from bese.corpus.shards.token_stream import TokenBlock
from bese.formats.byte_table import ByteTable
from bese.tokenizers.loss import Loss
from bese.verifier.claims import SplitClaim, marker_bytes
from bese.verifier.source_digests import letters_of
from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import get
from bpe_fast.jit import kernel

PROBE_TOKENS = 1 << 16
SHARD_ROW = np.dtype(
    [
        ("start", "i8"),  # in the split's tokens
        ("tokens", "i8"),  # with the marks
        ("counted", "i8"),  # as the evaluator would
        ("by_table", "i8"),  # the same, unless a sidecar overrules the table
        ("by_sidecar", "i8"),
        ("unknowns", "i8"),  # <unk> tokens
        ("hash", "u8"),  # of the decoded text
        ("letters", "u8"),
        ("token_hash", "u8"),
    ]
)
Blames = Counter[tuple[int, int, int]]  # occurrences by id, claimed length and true length


class BlockDigest(NamedTuple):
    shard: int
    tokens: int
    crc32: int
    stray_ids: int  # how many are out of range
    highest_id: int
    rows: np.ndarray  # SHARD_ROW. Where the shards have no documents, one row covers the block.
    blame: Blames


def digest_block(claim: SplitClaim, keys: Keys, decode: bool, block: TokenBlock) -> BlockDigest:
    tokens = block.read()
    if claim.has_documents:
        ids, offsets, start = block.documents(tokens)
    else:
        ids, offsets, start = tokens, np.array([0, len(tokens)]), block.start
    highest = int(tokens.max(initial=0))
    stray_ids = int(np.count_nonzero(tokens >= claim.id_limit)) if highest >= claim.id_limit else 0
    rows = digest_documents(claim, keys, decode and claim.has_documents, ids, offsets, start)
    blame = _blame(claim, ids, start) if claim.may_miscount and len(ids) else Counter()
    return BlockDigest(block.shard, len(tokens), zlib_ng.crc32(tokens.data), stray_ids, highest, rows, blame)


def digest_documents(
    claim: SplitClaim, keys: Keys, decode: bool, ids: np.ndarray, offsets: np.ndarray, start: int
) -> np.ndarray:
    """Return a SHARD_ROW for each document. The first begins at `start` in the split's tokens."""
    rows, tokenizer = np.zeros(len(offsets) - 1, SHARD_ROW), claim.tokenizer
    if len(rows) == 0:
        return rows
    rows["start"], rows["tokens"] = start + offsets[:-1], np.diff(offsets)
    id_bytes = Batch(np.pad(ids.view(np.uint8), (0, PADDING)), ids.itemsize * offsets)
    rows["token_hash"] = hash_documents(id_bytes, keys)
    if claim.table:
        previous = _token_before(claim, start)
        rows["by_table"] = _count_by_table(claim.table, in_range(ids, claim.id_limit), offsets, previous)
    if claim.sidecar:
        totals = np.cumsum(claim.sidecar.read(start, start + len(ids)), dtype=np.int64)
        rows["by_sidecar"] = np.diff(np.append(0, totals)[offsets])
    rows["counted"] = rows["by_sidecar" if claim.counts_by_sidecar else "by_table"]
    if tokenizer and Loss.DROPS_UNKNOWNS in tokenizer.loss:
        rows["unknowns"] = _occurrences(tokenizer.specials.unk, ids, offsets)
    if decode and tokenizer:
        decoded = decode_documents(claim, ids, offsets)
        rows["hash"] = hash_documents(decoded, keys)
        if claim.may_miscount:
            rows["letters"] = hash_documents(letters_of(decoded), keys)
    return rows


def in_range(ids: np.ndarray, limit: int) -> np.ndarray:
    """Read a stray id as id 0, since kernels check no bounds. The report names it."""
    return ids if ids.max(initial=0) < limit else np.where(ids < limit, ids, 0).astype(ids.dtype)


def decode_documents(claim: SplitClaim, ids: np.ndarray, offsets: np.ndarray) -> Batch:
    assert claim.tokenizer
    marks = claim.stream.marks
    if not set(marks.ids) <= set(claim.tokenizer.specials.controls.values()):  # Controls decode to nothing.
        ids, offsets = marks.strip(ids, offsets)
    return claim.tokenizer.decode_documents(in_range(ids, claim.id_limit), offsets)


def first_documents(claim: SplitClaim) -> tuple[np.ndarray, np.ndarray]:
    """Return the documents, without their marks, within the split's first PROBE_TOKENS."""
    stream = claim.stream
    ids, starts = stream.read(0, PROBE_TOKENS), np.zeros(1, np.int64)
    if stream.index and len(ids):
        ends = next(stream.index.document_ends(next(file for file in stream.files if file.tokens)))
        starts = np.append(starts, ends[ends < len(ids)])
    elif claim.has_documents and len(ids):
        starts = stream.document_starts(0, ids)
    return stream.marks.strip(ids, np.append(starts, len(ids)))


def _occurrences(token: int | None, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.diff(np.searchsorted(np.flatnonzero(ids == token), offsets))


def _token_before(claim: SplitClaim, start: int) -> int:
    """Before the first document, imagine the mark that stands before each later one."""
    if start:
        token = int(claim.stream.read(start - 1, start)[0])
    elif claim.stream.cutting_mark is not None:
        token = claim.stream.cutting_mark
    else:
        token = claim.tokenizer.bos_id if claim.tokenizer else int(claim.stream.read(0, 1).sum())
    return token if token < claim.id_limit else 0


def _blame(claim: SplitClaim, ids: np.ndarray, start: int) -> Blames:
    """Count the tokens whose claimed length is not their true one."""
    assert claim.tokenizer
    ids = in_range(np.append(_token_before(claim, start), ids), claim.id_limit)
    if claim.sidecar and claim.counts_by_sidecar:
        claimed = claim.sidecar.read(start, start + len(ids) - 1)
    else:
        assert claim.table
        claimed = claim.table.target_bytes(ids[:-1], ids[1:])
    is_mark = np.isin(ids, claim.stream.marks.ids)
    as_tokenized = np.where(is_mark, claim.tokenizer.bos_id, ids)
    true = np.where(is_mark[1:], 0, claim.tokenizer.true_lengths(as_tokenized))
    if not claim.tokenizer.table_counts_source:
        true -= marker_bytes(claim.tokenizer)[as_tokenized[1:]]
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
