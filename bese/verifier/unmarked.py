"""Find the documents in shards that have no document marks (`--bos-id none`).

Nothing in them says where a document ends. If they hold the very ids that the tokenizer writes for the
source, those ids show the ends, and every check runs as usual. Otherwise only the totals can be compared.
"""

from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import Keys
from bese.shards.layout import Marks
from bese.verifier.shard_digests import decode_documents, digest_documents
from bese.verifier.source import Source
from bese.verifier.source_digests import first_difference, letters_of
from bese.verifier.stats import SplitStats
from bpe_fast import Batch


def locate_documents(
    stats: SplitStats, source: Source, max_documents: int, keys: Keys
) -> Iterator[np.ndarray]:
    """Yield the rows of the documents whose ids come next. The caller takes as many from the source."""
    split, place, documents = stats.split, 0, 0
    assert split.tokenizer
    while documents < max_documents and source.has_more():
        texts = source.peek_texts(max_documents - documents)
        expected, offsets = Marks(split.tokenizer.bos_id).strip(*split.tokenizer.encode_documents(texts))
        ids = split.stream.read(place, place + len(expected))
        agreed = first_difference(ids, expected)
        offsets = offsets[: np.searchsorted(offsets, agreed, "right")]
        ends_within_document = place + agreed == split.stream.tokens and offsets[-1] < agreed
        if ends_within_document:
            offsets = np.append(offsets, agreed)
        end = int(offsets[-1])
        if end < len(ids) and _is_other_text(stats, ids[end:], expected[end:]):
            stats.other_text_from = documents + len(offsets) - 1
        if len(offsets) > 1:
            yield digest_documents(
                split, keys, decode_documents(split, ids[:end], offsets), ids[:end], offsets, place
            )
        place, documents = place + end, documents + len(offsets) - 1
        if agreed < len(expected):
            break
    if place == split.stream.tokens:
        stats.has_documents, stats.documents = True, documents


def _is_other_text(stats: SplitStats, ids: np.ndarray, expected: np.ndarray) -> bool:
    """Return True if the ids spell other letters. Another encoder may spell the same text with other ids."""
    both = np.concatenate([ids, expected.astype(ids.dtype)])
    letters: Batch = letters_of(decode_documents(stats.split, both, np.array([0, len(ids), len(both)])))
    found, wanted = letters.to_list()
    compared = min(len(found), len(wanted))
    return found[:compared] != wanted[:compared]


def documents_within_total(stats: SplitStats, source: Source) -> int:
    """Return how many of the source's next documents are needed to reach the shards' count."""
    totals = stats.source_lengths + np.cumsum(source.peek_rows()["lengths"], axis=0)
    reached = (totals == stats.true_bytes).any(axis=1) | (totals.min(axis=1) > stats.true_bytes)
    return int(reached.argmax()) + 1 if reached.any() else len(totals)


def has_reached_total(stats: SplitStats) -> bool:
    return stats.true_bytes in stats.source_lengths or stats.source_lengths.min() > stats.true_bytes
