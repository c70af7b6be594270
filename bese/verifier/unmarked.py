"""Find the documents in shards that have no document marks (`--bos-id none`).

Nothing in them says where a document ends. If they hold the very ids that the tokenizer writes for the
source, those ids show the ends, and every check runs as usual. Otherwise only the totals can be compared.
"""

from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import Keys
from bese.formats.marks import Marks
from bese.verifier.differences import first_difference
from bese.verifier.shard_digests import decode_documents, digest_documents
from bese.verifier.source import Source
from bese.verifier.source_digests import letters_of
from bese.verifier.tally import Tally
from bpe_fast import Batch


def locate_documents(tally: Tally, source: Source, max_documents: int, keys: Keys) -> Iterator[np.ndarray]:
    """Yield the rows of the documents whose ids come next. The caller takes as many from the source."""
    split, place, documents = tally.split, 0, 0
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
        if end < len(ids) and _is_other_text(tally, ids[end:], expected[end:]):
            tally.other_text_from = documents + len(offsets) - 1
        if len(offsets) > 1:
            yield digest_documents(
                split, keys, decode_documents(split, ids[:end], offsets), ids[:end], offsets, place
            )
        place, documents = place + end, documents + len(offsets) - 1
        if agreed < len(expected):
            break
    if place == split.stream.tokens:
        tally.has_documents, tally.documents = True, documents


def _is_other_text(tally: Tally, ids: np.ndarray, expected: np.ndarray) -> bool:
    """Return True if the ids spell other letters. Another encoder may spell the same text with other ids."""
    both = np.concatenate([ids, expected.astype(ids.dtype)])
    letters: Batch = letters_of(decode_documents(tally.split, both, np.array([0, len(ids), len(both)])))
    found, wanted = letters.to_list()
    compared = min(len(found), len(wanted))
    return found[:compared] != wanted[:compared]


def documents_within_total(tally: Tally, source: Source) -> int:
    """Return how many of the source's next documents are needed to reach the shards' count."""
    totals = tally.source_lengths + np.cumsum(source.peek_rows()["lengths"], axis=0)
    reached = (totals == tally.true_bytes).any(axis=1) | (totals.min(axis=1) > tally.true_bytes)
    return int(reached.argmax()) + 1 if reached.any() else len(totals)


def has_reached_total(tally: Tally) -> bool:
    return tally.true_bytes in tally.source_lengths or tally.source_lengths.min() > tally.true_bytes
