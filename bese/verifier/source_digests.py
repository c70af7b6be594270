"""Reduce each source document to a row of lengths and hashes.

This module never reads the shards, and `shard_digests.py` never reads the source, so that one bug cannot
change both sides of the comparison alike.
"""

import functools
import hashlib
import re
import unicodedata

import numpy as np

from bese.corpus.hashing import Keys, hash_documents
from bese.shards.tokenizer import specials_strip_space
from bese.tokenizers import Tokenizer
from bese.tokenizers.loss import Loss
from bese.tokenizers.missing_bytes import drop_bytes
from bese.verifier.leaks import ValidationText
from bese.verifier.losses import LOSS_KINDS, count_losses
from bpe_fast.batch import PADDING, Batch

# The shards may hold a document in three forms: as it is, as the tokenizer normalizes it, or as an
# alternative, in which a special token's text was taken for that token or unknown text became <unk>.
SOURCE, NORMALIZED, ALTERNATIVE = range(3)
SOURCE_ROW = np.dtype(
    [
        ("lengths", "i8", 3),
        ("hashes", "u8", 3),
        ("letters", "u8"),  # a hash of `letters_of` the normalized text, where a transform is possible
        ("stored_hash", "u8"),  # the unkeyed hash by which a tokenizer's file knows a document
        ("dropped", "i8"),  # the bytes that the vocabulary cannot spell
        ("losses", "i8", len(LOSS_KINDS)),
        ("leak", "i8"),  # the number + 1 of a validation document that this one leaks
        ("sha256", "u1", 32),  # for validation documents only
    ]
)


@functools.cache
def _folded_letters() -> np.ndarray:
    """Return the lower case of each letter and digit of Unicode's first plane, and 0 for all else."""
    characters = map(chr, range(1 << 16))
    return np.array([ord(char.upper().lower()[0]) * char.isalnum() for char in characters], np.uint16)


def letters_of(batch: Batch) -> Batch:
    """Keep the letters, in lower case, and the digits, as uint16. An honest transform leaves those alone."""
    codes = batch.data[: batch.size].astype(np.uint16)
    leads = np.flatnonzero(codes >= 0xC2)
    first, second, third, fourth = (batch.data[leads + at].astype(np.uint16) for at in range(4))
    codes[codes >= 0x80] = 0
    two, three = (first & 31) << 6 | second & 63, first << 12 | (second & 63) << 6 | third & 63
    ends = batch.offsets[np.searchsorted(batch.offsets, leads, "right")]
    is_whole = (second >> 6 == 2) & (leads + 2 + (first >= 0xE0) + (first >= 0xF0) <= ends)
    codes[leads] = np.where(first < 0xE0, two, three) * (is_whole & (first < 0xF0))
    folded = _folded_letters()[codes]
    # A character of a later plane has no case to speak of, and is known by its last bits.
    folded[leads] |= (0xD800 | (third & 31) << 6 | fourth & 63) * (is_whole & (first == 0xF0))
    places = np.flatnonzero(folded)
    return Batch(
        np.pad(folded[places].view(np.uint8), (0, PADDING)), 2 * np.searchsorted(places, batch.offsets)
    )


def digest_source(
    tokenizer: Tokenizer | None,
    keys: Keys,
    letters: bool,
    fingerprints: bool,
    validation: ValidationText | None,
    batch: Batch,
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
    if validation:
        leaks = validation.find_leaks(batch)
        rows["leak"][leaks[:, 0]] = leaks[:, 1] + 1
    if fingerprints:
        digests = b"".join(hashlib.sha256(text).digest() for text in batch.to_list())
        rows["sha256"] = np.frombuffer(digests, np.uint8).reshape(-1, 32)
    return rows


EXCERPT_BEFORE, EXCERPT_AFTER = 20, 30  # the bytes shown around the first difference
# This matches white space, and what SentencePiece's usual normalization drops or turns into a space.
BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b-\u200f\u2581\ufeff\ufffd]*")


def first_difference(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of what both arrays begin with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def blank_bytes_at_ends(text: bytes) -> int:
    characters = text.decode(errors="surrogateescape")
    ends = (BLANKS.match(side) for side in (characters, characters[::-1]))
    return sum(len(blanks[0].encode()) for blanks in ends if blanks)


def fold_case(text: bytes) -> str:
    return unicodedata.normalize("NFKC", text.decode(errors="replace")).casefold()


def excerpt(text: bytes, offset: int) -> str:
    return text[max(offset - EXCERPT_BEFORE, 0) : offset + EXCERPT_AFTER].decode(errors="backslashreplace")
