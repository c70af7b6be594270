"""What workers make of the source: a few numbers for each document. They never see the shards.

The shard side, in `shard_digests.py`, never reads the source, so no one fault can bend both.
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

# A document has three forms: the source, its declared normalization, and the tokenizer's other reading.
SOURCE, KEPT, OTHER = range(3)
FOLDED_LETTERS = np.array(
    [ord(chr(byte).lower()) * bytes([byte]).isalnum() for byte in range(128)] + [0] * 128, np.uint8
)
SOURCE_ROW = np.dtype(
    [
        ("lengths", "i8", 3),
        ("hashes", "u8", 3),
        ("letters", "u8"),  # a hash of `letters_of` the kept text, where a transform is possible
        ("stored_hash", "u8"),  # as tokenizer files remember documents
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
    rows, kept = np.zeros(batch.texts, SOURCE_ROW), batch

    def record(first_column: int, texts: Batch) -> None:
        rows["lengths"][:, first_column:] = np.diff(texts.offsets)[:, None]
        rows["hashes"][:, first_column:] = hash_documents(texts, keys)[:, None]

    record(SOURCE, batch)
    if tokenizer and (not tokenizer.lossless or specials_strip_space(tokenizer)):
        record(KEPT, kept := tokenizer.normalize(batch))
        rows["losses"] = count_losses(batch, kept, tokenizer.loss.keeps_positions)
        rows["dropped"] = np.diff(batch.offsets - drop_bytes(batch, tokenizer.missing_bytes).offsets)
        if other := tokenizer.normalize_around_specials(batch):
            record(OTHER, other)
        elif (
            Loss.DROPS_UNKNOWNS in tokenizer.loss
        ):  # A text may decode to this, but may not count its length.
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
