"""Check that the validation set is whole, and that training has not seen it."""

import hashlib

import numpy as np

from bese.corpus.chunks import CHUNK_BYTES
from bese.display import count_of
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import Inputs
from bese.verifier.report import Report


def check_membership(comparison: Comparison, val_docs: int | None, report: Report) -> bool:
    """Report a wrong validation set. Return True if it is the right one, but filtered, cut or reordered."""
    val = comparison.val
    in_shards, in_source = comparison.val_in_shards.to_array(), comparison.val_in_source.to_array()
    if comparison.source:
        expected = len(in_source)
    elif val_docs is not None:
        expected = val_docs
    else:
        return False
    if not val.has_documents:
        return False
    if len(in_shards) == expected:
        reordered = bool(val.wrong_examples) and np.array_equal(np.sort(in_shards), np.sort(in_source))
        reordered &= not np.array_equal(in_shards, in_source)
        if reordered:
            report.fail(
                "wrong_validation_set", "the val shards hold the validation documents in another order."
            )
        return reordered
    documents = count_of(len(in_shards), "document")
    message = f"the val shards hold {documents}, and the validation set has {expected:,}."
    is_part = (
        comparison.source is not None
        and len(in_shards) < expected
        and bool(np.isin(in_shards, in_source).all())
    )
    if is_part:
        message += " It is filtered." if val.wrong_examples else " It is cut short."
    report.fail("wrong_validation_set", message)
    return is_part


def note_rest_of_corpus(comparison: Comparison, val_docs: int | None, report: Report) -> None:
    """A whole training document shows where the validation set ends. Without one, only the user knows."""
    train = comparison.train
    if train.is_compared_by_total and not train.has_total:
        return
    whole_documents = train.source_documents - (1 if train.ends_cut else 0)
    if val_docs is not None or whole_documents > 0:
        documents = count_of(train.documents or train.source_documents, "document")
        report.notes.append(f"The training split is a prefix of the corpus: it ends after {documents}.")
    elif documents_read := comparison.val.source_documents:
        report.warn(
            "validation_size_unknown",
            f"the corpus goes on after the {count_of(documents_read, 'validation document')}. "
            "To rule out a set that was cut short, give its size with --val-docs.",
        )


def add_fingerprints(comparison: Comparison, report: Report) -> None:
    digest = hashlib.sha256()
    for block in comparison.val.split.stream.blocks(CHUNK_BYTES):
        digest.update(block.read().data)
    report.validation_token_fingerprint = digest.hexdigest()
    report.validation_fingerprint = comparison.val.fingerprint.hexdigest() if comparison.source else None


def check_leaks(inputs: Inputs, comparison: Comparison, report: Report) -> None:
    source, provenance = comparison.source, inputs.tokenizer and inputs.tokenizer.provenance
    if comparison.train.documents and comparison.val.has_documents:
        report.validation_in_training = comparison.validation_in_training
    if source and provenance:
        whole = None if comparison.corpus_has_more else source.taken
        hashes, recurring = comparison.val_stored_hashes.to_array(), comparison.validation_in_training
        report.validation_in_tokenizer = provenance.count_seen(hashes, source.head, whole, recurring)
    documents = count_of(comparison.val.documents or comparison.val.source_documents, "validation document")
    if leaked := report.validation_in_training:
        report.warn("validation_in_training", f"the training shards hold {leaked:,} of the {documents}.")
    if leaked := report.validation_in_tokenizer:
        report.warn(
            "validation_in_tokenizer", f"the tokenizer was trained on at least {leaked:,} of the {documents}."
        )
