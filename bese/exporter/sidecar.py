"""A sidecar holds the source bytes of each validation token as uint16, after a shard's header."""

import functools
from collections import deque
from collections.abc import Iterator

import numpy as np

from bese.corpus.chunks import Chunk, Notes
from bese.corpus.workers import Workers
from bese.errors import InputError
from bese.exporter.encoding import EncodedDocuments
from bese.exporter.plan import Plan
from bese.formats.marks import Marks
from bese.formats.shard import TOKEN_DTYPE
from bpe_fast.threads import map_in_order

LARGEST_COUNT = 2**16 - 1
MOST_TASKS = 3  # Each task in flight keeps a chunk's ids waiting, and needs buffers of its own.


def count_validation_bytes(
    results: Iterator[tuple[Chunk, EncodedDocuments]], first_document: int, plan: Plan, workers: Workers
) -> Iterator[tuple[EncodedDocuments, np.ndarray]]:
    """Take the results that hold validation documents, and yield each with the counts for those documents.

    A worker cannot know where in the corpus its chunk lies. So counting is a second task, which the training
    documents are spared.
    """
    waiting: deque[EncodedDocuments] = deque()

    def tasks() -> Iterator[tuple[Chunk, int]]:
        document = first_document
        while document < plan.val_docs and (result := next(results, None)):
            chunk, encoded = result
            waiting.append(encoded)
            yield chunk, document
            document += len(encoded.hashes)

    for counts in map_in_order(workers.executor, functools.partial(_count_chunk, plan), tasks(), MOST_TASKS):
        yield waiting.popleft(), counts


def _count_chunk(plan: Plan, task: tuple[Chunk, int]) -> np.ndarray:
    (chunk, document), tokenizer, marks = task, plan.tokenizer, plan.layout.marks
    batch = chunk.load(Notes())
    batch = batch.section(0, min(plan.val_docs - document, batch.texts))
    ids, offsets = tokenizer.encode_documents(batch, plan.special_text)
    lengths = tokenizer.source_lengths(batch, ids, offsets, plan.special_text)
    return fit_counts(*marks.as_zeros().replace_bos(lengths, offsets), marks, document)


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
        text = slice(
            offsets[document] + (marks.bos is not None), offsets[document + 1] - (marks.eos is not None)
        )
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
