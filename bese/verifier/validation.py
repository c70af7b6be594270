"""Findings about whether the validation set is whole, and whether training has seen it."""

import hashlib

import numpy as np

from bese.corpus.chunks import CHUNK_BYTES
from bese.display import count_of
from bese.verifier.claims import Claims
from bese.verifier.comparison import Comparison
from bese.verifier.report import Report


def check_membership(comparison: Comparison, val_docs: int | None, report: Report) -> bool:
    """Return True if the shards hold the set's own documents, but not all, or not in order."""
    val = comparison.val
    found, wanted = comparison.validation("found"), comparison.validation("wanted")
    expected = len(wanted) if comparison.source else len(found) if val_docs is None else val_docs
    if not val.has_documents:
        return False
    if len(found) == expected:
        reordered = bool(val.faults) and np.array_equal(np.sort(found), np.sort(wanted))
        reordered &= not np.array_equal(found, wanted)
        if reordered:
            report.fail(
                "wrong_validation_set", "the val shards hold the validation documents in another order."
            )
        return reordered
    message = (
        f"the val shards hold {count_of(len(found), 'document')}, and the validation set has {expected:,}."
    )
    is_part = comparison.source is not None and len(found) < expected and bool(np.isin(found, wanted).all())
    if is_part:
        message += " It is filtered." if val.faults else " It is cut short."
    report.fail("wrong_validation_set", message)
    return is_part


def note_rest_of_corpus(comparison: Comparison, val_docs: int | None, report: Report) -> None:
    """A whole training document shows where the validation set ends. Without one, only the user knows."""
    train = comparison.train
    if train.is_compared_by_total and not train.has_total:
        return
    if val_docs is not None or train.source_documents > train.ends_cut:
        documents = count_of(train.documents or train.source_documents, "document")
        report.notes.append(f"The training split is a prefix of the corpus: it ends after {documents}.")
    elif documents_read := comparison.val.source_documents:
        report.warn(
            "validation_size_unknown",
            f"the corpus goes on after the {count_of(documents_read, 'validation document')}. "
            "To rule out a set that was cut short, give its size with --val-docs.",
        )


def fingerprint(comparison: Comparison, report: Report) -> None:
    digest = hashlib.sha256()
    for block in comparison.val.claim.stream.blocks(CHUNK_BYTES):
        digest.update(block.read().data)
    report.validation_token_fingerprint = digest.hexdigest()
    report.validation_fingerprint = comparison.val.fingerprint.hexdigest() if comparison.source else None


def check_leaks(claims: Claims, comparison: Comparison, report: Report) -> None:
    source, provenance = comparison.source, claims.tokenizer and claims.tokenizer.provenance
    if comparison.train.documents and comparison.val.has_documents:
        report.validation_in_training = comparison.validation_in_training
    if source and provenance:
        whole = None if comparison.corpus_goes_on else source.taken
        hashes, recurring = comparison.validation("stored_hash"), comparison.validation_in_training
        report.validation_in_tokenizer = provenance.count_seen(hashes, source.head, whole, recurring)
    documents = count_of(comparison.val.documents or comparison.val.source_documents, "validation document")
    if leaked := report.validation_in_training:
        report.warn("validation_in_training", f"the training shards hold {leaked:,} of the {documents}.")
    if leaked := report.validation_in_tokenizer:
        report.warn(
            "validation_in_tokenizer", f"the tokenizer was trained on at least {leaked:,} of the {documents}."
        )
