"""A sidecar holds the source bytes of each validation token as uint16, after a shard's header."""

from collections.abc import Iterable

import numpy as np

from bese.errors import InputError
from bese.formats.shard import TOKEN_DTYPE
from bese.shards.layout import Marks
from bese.tokenizers import Tokenizer
from bpe_fast import Batch

LARGEST_COUNT = 2**16 - 1
MAX_GROWTH = 0.001  # Normalization may add this share to the bytes that a score divides by.


def needs_sidecar(tokenizer: Tokenizer, validation: Iterable[Batch], special_text: str) -> bool:
    """Return whether the byte table would count more bytes than the validation text has."""
    if not tokenizer.table_counts_source or tokenizer.loss.defect:
        return True
    if tokenizer.loss.keeps_positions:
        return False
    table, counted, source = tokenizer.byte_table(), 0, 0
    for batch in validation:
        ids, _ = tokenizer.encode_documents(batch, special_text)
        counted += int(table.target_bytes(ids[:-1], ids[1:]).sum())
        source += batch.size
    return counted > (1 + MAX_GROWTH) * source


def fit_counts(lengths: np.ndarray, offsets: np.ndarray, marks: Marks, first_document: int) -> np.ndarray:
    """Return the counts as uint16, with each document's sum unchanged.

    A token stands for any white space that the tokenizer dropped after it, so its count has no limit. The
    excess moves to the document's other tokens. A score divides by the sum, so it stays exact.

    >>> fit_counts(np.array([0, 2, 70_000]), np.array([0, 3]), Marks(bos=1), 0).tolist()
    [0, 4467, 65535]
    """
    counts, too_long = lengths.astype(TOKEN_DTYPE), np.flatnonzero(lengths > LARGEST_COUNT)
    counts[too_long] = LARGEST_COUNT
    for document in np.unique(np.searchsorted(offsets, too_long, "right") - 1).tolist():
        start, stop = offsets[document], offsets[document + 1]
        text = slice(start + (marks.bos is not None), stop - (marks.eos is not None))  # Marks must stay 0.
        excess = lengths[text].sum(dtype=np.int64) - counts[text].sum(dtype=np.int64)
        room = np.cumsum(LARGEST_COUNT - counts[text], dtype=np.int64)
        if room[-1] < excess:
            raise InputError(
                f"validation document {first_document + document:,} has {lengths[text].sum():,} bytes in "
                f"{len(room):,} tokens, and a sidecar counts at most {LARGEST_COUNT:,} for each. Shorten its "
                "runs of white space, or use a lossless tokenizer."
            )
        counts[text] += np.diff(np.minimum(room, excess), prepend=0).astype(TOKEN_DTYPE)
    return counts
