"""What workers make of the two sides: a few numbers for each document. Neither side sees the other.

The source side never encodes, and the shard side never reads the source, so no one fault can bend both.
"""

import hashlib
from collections import Counter
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from bese.corpus.hashing import Keys, hash_documents
from bese.corpus.token_stream import TokenBlock, without_bos
from bese.tokenizers import Tokenizer
from bese.verifier.claims import SplitClaim
from bese.verifier.losses import LOSS_KINDS, count_losses
from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import get
from bpe_fast.jit import kernel

SOURCE, KEPT, OTHER = range(3)  # a text; after the declared normalization; the tokenizer's other reading
FOLDED_LETTERS = np.array(
    [ord(chr(byte).lower()) * bytes([byte]).isalnum() for byte in range(128)] + [0] * 128, np.uint8
)

SOURCE_ROW = np.dtype(
    [
        ("lengths", "i8", 3),
        ("hashes", "u8", 3),
        ("letters", "u8"),  # a hash of `letters_of` the kept text, where a transform is possible
        ("stored_hash", "u8"),  # as tokenizer files remember documents
        ("losses", "i8", len(LOSS_KINDS)),
        ("sha256", "u1", 32),  # for validation documents only
    ]
)
SHARD_ROW = np.dtype(
    [
        ("start", "i8"),  # in the split's tokens
        ("tokens", "i8"),
        ("counted", "i8"),
        ("hash", "u8"),  # of the decoded text
        ("letters", "u8"),
        ("token_hash", "u8"),
        ("has_unknown", "?"),
    ]
)


class BlockDigest(NamedTuple):
    block: TokenBlock
    rows: np.ndarray  # SHARD_ROW
    crc32: int
    stray_ids: int  # how many are out of range
    highest_id: int
    blame: Counter[tuple[int, int, int]]  # occurrences by id, claimed length and true length
    table_less_sidecar: int


def letters_of(batch: Batch) -> Batch:
    """Only the ASCII letters, in lower case, and digits: what any honest transform leaves in place."""
    folded = FOLDED_LETTERS[batch.data[: batch.size]]
    places = np.flatnonzero(folded)
    return Batch(np.pad(folded[places], (0, PADDING)), np.searchsorted(places, batch.offsets))


def digest_source(
    tokenizer: Tokenizer | None, keys: Keys, letters: bool, fingerprints: bool, batch: Batch
) -> np.ndarray:
    rows, kept = np.zeros(batch.texts, SOURCE_ROW), batch

    def record(column: int, texts: Batch) -> None:
        rows["lengths"][:, column:] = np.diff(texts.offsets)[:, None]
        rows["hashes"][:, column:] = hash_documents(texts, keys)[:, None]

    record(SOURCE, batch)
    if tokenizer and not tokenizer.lossless:
        record(KEPT, kept := tokenizer.normalize(batch))
        rows["losses"] = count_losses(batch, kept, tokenizer.keeps_positions)
        if other := tokenizer.normalize_around_specials(batch):
            record(OTHER, other)
        elif tokenizer.drops_unknowns:  # what such a text decodes to is no length that may be counted
            rows["hashes"][:, OTHER] = hash_documents(
                tokenizer.decode_documents(*tokenizer.encode_documents(batch)), keys
            )
    if tokenizer and tokenizer.provenance:
        rows["stored_hash"] = hash_documents(batch)
    if letters:
        rows["letters"] = hash_documents(letters_of(kept), keys)
    if fingerprints:
        digests = b"".join(hashlib.sha256(text).digest() for text in batch.to_list())
        rows["sha256"] = np.frombuffer(digests, np.uint8).reshape(-1, 32)
    return rows


def digest_block(claim: SplitClaim, keys: Keys, decode: bool, block: TokenBlock) -> BlockDigest:
    tokens = block.read()
    if claim.has_documents:
        ids, offsets, start = block.documents(tokens, claim.bos)
    else:
        ids, offsets, start = tokens, np.array([0, len(tokens)]), block.start
    highest = int(tokens.max())
    stray_ids = int(np.count_nonzero(tokens >= claim.id_limit)) if highest >= claim.id_limit else 0
    checksum, rows = zlib_ng.crc32(tokens.data), np.zeros(len(offsets) - 1, SHARD_ROW)
    if len(rows) == 0:
        return BlockDigest(block, rows, checksum, stray_ids, highest, Counter(), 0)

    rows["start"], rows["tokens"] = start + offsets[:-1], np.diff(offsets)
    rows["token_hash"] = hash_documents(Batch(np.pad(ids.view(np.uint8), (0, PADDING)), 2 * offsets), keys)
    ids = in_range(ids, claim)
    before = in_range(claim.stream.read(max(start - 1, 0), max(start, 1)), claim)
    by_token, table_less_sidecar = None, 0
    if table := claim.table:
        counted = np.empty(len(rows), np.int64)
        _count_bytes(
            ids,
            offsets,
            int(before[0]),
            table.base_bytes,
            table.has_leading_space,
            table.is_boundary_token,
            counted,
        )
        rows["counted"] = counted
    if claim.sidecar:
        sidecar = claim.sidecar.read(start, start + len(ids)).astype(np.int64)
        table_less_sidecar = int(rows["counted"].sum() - sidecar.sum()) if claim.table else 0
        if claim.counts_by_sidecar:
            by_token, rows["counted"] = sidecar, np.add.reduceat(sidecar, offsets[:-1])
    blame = _blame(claim, np.concatenate([before, ids]), by_token) if claim.may_miscount else Counter()
    if decode and claim.tokenizer and claim.has_documents:
        decoded = decode_documents(claim, ids, offsets)
        rows["hash"] = hash_documents(decoded, keys)
        if claim.may_miscount:
            rows["letters"] = hash_documents(letters_of(decoded), keys)
        if claim.tokenizer.drops_unknowns:
            rows["has_unknown"] = np.logical_or.reduceat(ids == claim.tokenizer.specials.unk, offsets[:-1])
    return BlockDigest(block, rows, checksum, stray_ids, highest, blame, table_less_sidecar)


def in_range(ids: np.ndarray, claim: SplitClaim) -> np.ndarray:
    """A stray id is reported, and then read as id 0, since kernels check no bounds."""
    return ids if ids.max() < claim.id_limit else np.where(ids < claim.id_limit, ids, 0).astype(ids.dtype)


def decode_documents(claim: SplitClaim, ids: np.ndarray, offsets: np.ndarray) -> Batch:
    assert claim.tokenizer
    if claim.bos not in claim.tokenizer.specials.controls.values():
        ids, offsets = without_bos(ids, offsets, claim.bos)
    return claim.tokenizer.decode_documents(ids, offsets)


def _blame(claim: SplitClaim, ids: np.ndarray, sidecar: np.ndarray | None) -> Counter[tuple[int, int, int]]:
    """For every id but the first."""
    assert claim.tokenizer and claim.table
    claimed = claim.table.target_bytes(ids[:-1], ids[1:]) if sidecar is None else sidecar
    true = np.where(ids[1:] == claim.bos, 0, claim.tokenizer.true_lengths(ids))
    wrong = np.flatnonzero(claimed != true)
    return Counter(zip(ids[1:][wrong].tolist(), claimed[wrong].tolist(), true[wrong].tolist(), strict=True))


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
    """The evaluator's formula, summed over each document."""
    for document in range(len(counted)):
        total = 0
        for at in range(offsets[document], offsets[document + 1]):
            token = get(ids, at)
            total += get(base_bytes, token) + (has_leading_space[token] and not is_boundary_token[previous])
            previous = token
        counted[document] = total
