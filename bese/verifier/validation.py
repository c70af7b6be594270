"""Check that the validation set is whole, and that training has not seen it."""

import hashlib

import numpy as np

from bese.corpus.chunks import CHUNK_BYTES
from bese.corpus.selection import is_challenge
from bese.display import count_of
from bese.formats.official import OFFICIAL_DOCUMENTS, OFFICIAL_SET
from bese.shards.manifest import Manifest
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import Inputs
from bese.verifier.report import Report

# A script that took 10,000 documents for validation put the other 40,000 into training.
MAX_PUBLISHED_OVERLAP = OFFICIAL_DOCUMENTS // 10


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
    if comparison.origins is not None:
        report.notes.append("The training split ends before the corpus does.")
    elif val_docs is not None or whole_documents > 0:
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
    report.validation_in_training = _count_leaks(inputs, comparison, report)
    if source and provenance:
        whole = None if comparison.corpus_has_more else source.taken
        hashes, recurring = comparison.val_stored_hashes.to_array(), report.validation_in_training or 0
        report.validation_in_tokenizer = provenance.count_seen(hashes, source.head, whole, recurring)
    documents = count_of(comparison.val.documents or comparison.val.source_documents, "validation document")
    if leaked := report.validation_in_training:
        overlap = f"shards hold all or half of {leaked:,} of the {documents}."
        if _is_as_published(inputs, comparison, leaked):
            report.notes.append(f"As the challenge published them, the training {overlap}")
        else:
            report.fail(
                "validation_in_training",
                f"the training {overlap} Any score on them is too low. `bese export` drops such leaks, "
                "unless it has --leaks keep.",
            )
    if leaked := report.validation_in_tokenizer:
        report.warn(
            "validation_in_tokenizer", f"the tokenizer was trained on at least {leaked:,} of the {documents}."
        )


def _count_leaks(inputs: Inputs, comparison: Comparison, report: Report) -> int | None:
    """Count by the shards' own text, unless a lossy tokenizer may have made different documents alike."""
    train, manifest = comparison.train, inputs.manifest
    if (
        comparison.leaks_in_source is not None
        and train.source_documents
        and (train.is_aligned or train.has_total)
    ):
        return comparison.leaks_in_source
    was_scanned = manifest and manifest.selection.leaks == "drop" and not manifest.tokenizer.lossless
    if comparison.leaks_in_shards and was_scanned and not comparison.source and report.ok:
        report.notes.append(
            "The tokenizer makes some training and validation text alike. --corpus tells if it leaks."
        )
        return None
    return comparison.leaks_in_shards


def _is_as_published(inputs: Inputs, comparison: Comparison, leaked: int) -> bool:
    """Return True for the challenge's split, whose own overlap every record shares."""
    val, train, source = comparison.val, comparison.train, comparison.source
    if (val.documents or val.source_documents) != OFFICIAL_DOCUMENTS:
        return False
    if source and not source.splits.sources[0].one_shot and len(source.splits.sources) == 1:
        is_copied = all(stats.is_aligned and not stats.other_text for stats in (val, train))
        if is_copied and is_challenge(source.splits.sources[0]):
            return True
    says_so = inputs.manifest is not None and inputs.manifest.selection.leaks == "published"
    return (says_so or OFFICIAL_SET.has_bytes(val.counted_bytes)) and leaked < MAX_PUBLISHED_OVERLAP


def check_sources(manifest: Manifest, comparison: Comparison, report: Report) -> None:
    """Check what the manifest says that each source gave, and that was dropped."""
    if comparison.origins is None or not report.ok:
        return
    for number, (found, claimed) in enumerate(zip(comparison.sources, manifest.sources, strict=True), 1):
        if found != claimed:
            report.fail(
                "wrong_manifest",
                f"source {number} gave {found.documents:,} documents, {found.tokens:,} tokens and "
                f"{found.source_bytes:,} bytes, and the manifest says otherwise.",
            )
    if comparison.left_out != (dropped := manifest.dropped.leaks + manifest.dropped.duplicates):
        report.fail(
            "wrong_manifest",
            f"the shards leave out {count_of(comparison.left_out, 'document')}, and the manifest has "
            f"{dropped:,} dropped.",
        )
