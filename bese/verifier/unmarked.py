"""Shards with no document marks (`--bos-id none`).

Nothing in them says where a document ends. If they hold the very ids that the tokenizer writes for the
source, those ids show the ends, and every check runs as usual. Otherwise only the totals can be compared.
"""

from collections.abc import Iterator

import numpy as np

from bese.corpus.hashing import Keys
from bese.display import count_of
from bese.formats.marks import Marks
from bese.verifier.causes import explain, percent_off
from bese.verifier.report import Report
from bese.verifier.shard_digests import decode_documents, digest_documents
from bese.verifier.source import Source
from bese.verifier.source_digests import letters_of
from bese.verifier.tally import Tally, first_difference
from bpe_fast import Batch


def locate_documents(tally: Tally, source: Source, most: int, keys: Keys) -> Iterator[np.ndarray]:
    """Yield the rows of the documents whose ids come next. The caller takes as many from the source."""
    claim, place, documents = tally.claim, 0, 0
    assert claim.tokenizer
    while documents < most and source.has_more():
        texts = source.coming_texts(most - documents)
        expected, offsets = Marks(claim.tokenizer.bos_id).strip(*claim.tokenizer.encode_documents(texts))
        ids = claim.stream.read(place, place + len(expected))
        agreed = first_difference(ids, expected)
        offsets = offsets[: np.searchsorted(offsets, agreed, "right")]
        if (
            place + agreed == claim.stream.tokens and offsets[-1] < agreed
        ):  # The shards end within a document.
            offsets = np.append(offsets, agreed)
        end = int(offsets[-1])
        if end < len(ids):
            tally.other_text_from = (
                documents + len(offsets) - 1 if _is_other_text(tally, ids[end:], expected[end:]) else None
            )
        if len(offsets) > 1:
            yield digest_documents(claim, keys, True, ids[:end], offsets, place)
        place, documents = place + end, documents + len(offsets) - 1
        if agreed < len(expected):
            break
    if place == claim.stream.tokens:
        tally.has_documents, tally.documents = True, documents


def _is_other_text(tally: Tally, ids: np.ndarray, expected: np.ndarray) -> bool:
    """Other ids may still spell the same text, as when another encoder wrote them."""
    both = np.concatenate([ids, expected.astype(ids.dtype)])
    letters: Batch = letters_of(decode_documents(tally.claim, both, np.array([0, len(ids), len(both)])))
    found, wanted = letters.to_list()
    compared = max(min(len(found), len(wanted)) - 1, 0)  # The last letter may be cut in two.
    return found[:compared] != wanted[:compared]


def documents_within_total(tally: Tally, source: Source) -> int:
    """Return how many of the source's coming documents are needed to reach the shards' count."""
    totals = tally.source_lengths + np.cumsum(source.coming_rows()["lengths"], axis=0)
    reached = (totals == tally.true_bytes).any(axis=1) | (totals.min(axis=1) > tally.true_bytes)
    return int(reached.argmax()) + 1 if reached.any() else len(totals)


def has_reached_total(tally: Tally) -> bool:
    return tally.true_bytes in tally.source_lengths or tally.source_lengths.min() > tally.true_bytes


def check_total(tally: Tally, size_is_known: bool, report: Report) -> None:
    """Judge a split whose documents could not be located, by its total."""
    if tally.other_text_from is not None:
        cause = "They are of another corpus, order, split or tokenizer."
        if tally.claim.tokenizer and tally.claim.tokenizer.bos_id in tally.claim.stream.read(0, 1):
            cause = "They begin with BOS, so leave out --bos-id none."
        report.fail(
            "wrong_text",
            f"from {tally.name} document {tally.other_text_from:,} on, the shards decode to other text than "
            f"the source. {cause}",
        )
    counted, documents = tally.counted_bytes, count_of(tally.source_documents, "document")
    if not tally.claim.counts_bytes:
        return
    if counted in tally.source_lengths:
        report.notes.append(f"The {tally.name} shards have no documents, so only their total is checked.")
    elif size_is_known or counted > tally.source_bytes or tally.true_bytes in tally.source_lengths:
        report.fail(
            "wrong_count",
            f"{tally.name} counts {counted:,} bytes for the {tally.source_bytes:,} of {documents}"
            f"{percent_off(counted, tally.source_bytes)}.{explain(tally)}",
        )
    elif tally.name == "val":
        report.fail(
            "wrong_count",
            f"val counts {counted:,} bytes, which is the size of no whole number of the source's documents. "
            "Give --val-docs to learn by how much it is off.",
        )
        return
    else:
        report.notes.append("The train shards' total ends within a document, so it cannot be checked.")
        return
    tally.has_total = True
