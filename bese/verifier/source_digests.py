"""Reduce each source document to a row of lengths and hashes.

This module never reads the shards, and `shard_digests.py` never reads the source, so that one bug cannot
change both sides of the comparison alike.
"""

import hashlib

import numpy as np

from bese.corpus.hashing import Keys, hash_documents
from bese.corpus.shards.tokenizer import specials_strip_space
from bese.tokenizers import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes
from bese.verifier.losses import LOSS_KINDS, count_losses
from bpe_fast.batch import PADDING, Batch

# The shards may hold a document in three forms: as it is, as the tokenizer normalizes it, or as an
# alternative, in which a special token's text was taken for that token or unknown text became <unk>.
SOURCE, NORMALIZED, ALTERNATIVE = range(3)
FOLDED_LETTERS = np.array(
    [ord(chr(byte).lower()) * bytes([byte]).isalnum() for byte in range(128)] + [0] * 128, np.uint8
)
SOURCE_ROW = np.dtype(
    [
        ("lengths", "i8", 3),
        ("hashes", "u8", 3),
        ("letters", "u8"),  # a hash of `letters_of` the normalized text, where a transform is possible
        ("stored_hash", "u8"),  # the unkeyed hash by which a tokenizer's file knows a document
        ("dropped", "i8"),  # the bytes that the vocabulary cannot spell
        ("losses", "i8", len(LOSS_KINDS)),
        ("sha256", "u1", 32),  # for validation documents only
    ]
)


def letters_of(batch: Batch) -> Batch:
    """Keep only the ASCII letters, in lower case, and the digits. An honest transform leaves those alone."""
    folded = FOLDED_LETTERS[batch.data[: batch.size]]
    places = np.flatnonzero(folded)
    return Batch(np.pad(folded[places], (0, PADDING)), np.searchsorted(places, batch.offsets))


def digest_source(
    tokenizer: Tokenizer | None, keys: Keys, letters: bool, fingerprints: bool, batch: Batch
) -> np.ndarray:
    rows, normalized = np.zeros(batch.texts, SOURCE_ROW), batch

    def record(first_column: int, texts: Batch) -> None:
        """Fill this form and the later ones, which equal it unless they are recorded too."""
        rows["lengths"][:, first_column:] = np.diff(texts.offsets)[:, None]
        rows["hashes"][:, first_column:] = hash_documents(texts, keys)[:, None]

    record(SOURCE, batch)
    if tokenizer and (not tokenizer.lossless or specials_strip_space(tokenizer)):
        normalized = tokenizer.normalize(batch)
        record(NORMALIZED, normalized)
        rows["losses"] = count_losses(batch, normalized, tokenizer.loss.keeps_positions)
        rows["dropped"] = np.diff(batch.offsets - drop_bytes(batch, tokenizer.missing_bytes).offsets)
        if alternative := tokenizer.normalize_around_specials(batch):
            record(ALTERNATIVE, alternative)
        elif Loss.DROPS_UNKNOWNS in tokenizer.loss:
            # A document may decode to the text with <unk> in it, but must not count that text's length.
            rows["hashes"][:, ALTERNATIVE] = hash_documents(
                tokenizer.decode_documents(*tokenizer.encode_documents(batch)), keys
            )
    if tokenizer and tokenizer.provenance:
        rows["stored_hash"] = hash_documents(batch)
    if letters:
        rows["letters"] = hash_documents(letters_of(normalized), keys)
    if fingerprints:
        digests = b"".join(hashlib.sha256(text).digest() for text in batch.to_list())
        rows["sha256"] = np.frombuffer(digests, np.uint8).reshape(-1, 32)
    return rows
