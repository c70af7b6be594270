"""`bese.verify`: open both sides, compare them, and judge."""

import contextlib
import dataclasses
import hashlib
import os
from pathlib import Path

from bese import progress
from bese.corpus.chunks import CHUNK_BYTES
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.validation import own_validation
from bese.corpus.workers import start_workers
from bese.display import count_of
from bese.errors import check_count
from bese.formats.shard import MAX_VOCAB_SIZE
from bese.tokenizers import Tokenizer
from bese.verifier.accounting import check_sidecar, judge_against_source, judge_alone
from bese.verifier.claims import Claims, open_claims
from bese.verifier.comparison import Comparison
from bese.verifier.report import Report, SplitReport
from bese.verifier.structure import check_encoding, check_manifest, check_structure
from bese.verifier.tally import Tally


def verify(
    shard_dir: str | os.PathLike,
    corpus: CorpusLike | None = None,
    *,
    tokenizer: Tokenizer | str | os.PathLike | None = None,
    lut: str | os.PathLike | None = None,
    val_docs: int | None = None,
    bos_id: int | None = None,
    strict: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    read: ReadOptions | None = None,
) -> Report:
    """Check that each document in the shards counts as many bytes as it has in `corpus`.

    Shards that `export` wrote need nothing more: the corpus is read as it was then. Other shards need their
    `tokenizer`, a byte table (`lut`) or byte sidecars. With `strict`, a warning fails too.
    """
    check_count("val_docs", val_docs)
    check_count("bos_id", bos_id, 0, MAX_VOCAB_SIZE - 1)
    report = Report()
    claims = open_claims(Path(shard_dir), tokenizer, lut, bos_id, report)
    source = None if corpus is None else Corpus(corpus, _reader_options(claims, read))
    if val_docs is None:
        val_docs = (
            claims.manifest.splits["val"].documents
            if claims.manifest
            else own_validation(source)
            if source
            else None
        )
    tokens = sum(claim.stream.tokens for claim in claims.splits.values())
    with (
        start_workers(threads, scheduler) as workers,
        progress.task("verifying", tokens, "tokens") as advance,
        source.start_pass(workers, None) if source else contextlib.nullcontext() as reading,
    ):
        comparison = Comparison(claims, reading, workers, advance)
        comparison.run(val_docs)
    _judge(claims, comparison, report)
    if comparison.corpus_goes_on:
        _note_rest_of_corpus(comparison, val_docs, report)
    report.ok &= not (strict and report.problems)
    return report


def _reader_options(claims: Claims, given: ReadOptions | None) -> ReadOptions:
    """The export's own, overruled by any that the caller changed."""
    given = given or ReadOptions()
    stored = claims.manifest.reader if claims.manifest else {}
    return dataclasses.replace(
        ReadOptions.from_record(stored | given.to_record()), source_tokenizer=given.source_tokenizer
    )


def _judge(claims: Claims, comparison: Comparison, report: Report) -> None:
    report.tokenizer = claims.tokenizer.description if claims.tokenizer else None
    for tally in comparison.val, comparison.train:
        report.splits[tally.name] = _summarize(tally, has_source=comparison.source is not None)
        check_structure(tally, report)
    (judge_against_source if comparison.source else judge_alone)(claims, comparison, report)
    for tally in comparison.val, comparison.train:
        check_sidecar(tally, report)
        if claims.manifest:
            check_manifest(claims.manifest, tally, report)
        if not comparison.source and report.ok:
            check_encoding(tally, report)
    if claims.manifest and claims.manifest.lossy_source:
        report.warn(
            "lossy_source",
            f"the text came through a lossy tokenizer before ({claims.manifest.lossy_source}).",
        )
    if comparison.train.ends_cut:
        report.notes.append("The last training document is cut short, as a token budget does.")
    fields = {
        name: value
        for split in report.splits.values()
        for name, value in vars(split).items()
        if value is None
    }
    report.unchecked = [*fields, *["lossless"] * (report.lossless is None)]
    if comparison.val.claim.stream.tokens:
        _judge_validation(claims, comparison, report)


def _summarize(tally: Tally, has_source: bool) -> SplitReport:
    claim = tally.claim
    compared = has_source and claim.has_documents
    return SplitReport(
        tally.documents,
        claim.stream.tokens,
        tally.source_bytes if compared else None,
        tally.counted_bytes if claim.counts_bytes or not claim.stream.tokens else None,
        tally.exact if compared and claim.tokenizer else None,
    )


def _judge_validation(claims: Claims, comparison: Comparison, report: Report) -> None:
    val, source, digest = comparison.val, comparison.source, hashlib.sha256()
    for block in val.claim.stream.blocks(CHUNK_BYTES):
        digest.update(block.read().data)
    report.validation_token_fingerprint = digest.hexdigest()
    report.validation_fingerprint = val.fingerprint.hexdigest() if source else None
    if comparison.train.documents:
        report.validation_in_training = comparison.validation_in_training
    if source and claims.tokenizer and claims.tokenizer.provenance:
        whole = None if comparison.corpus_goes_on else source.taken
        seen = claims.tokenizer.provenance.count_seen(
            comparison.validation("stored_hash"), source.head, whole
        )
        # A copy among the corpus's later documents was trained on too.
        report.validation_in_tokenizer = (
            None if seen is None else max(seen, comparison.validation_in_training)
        )
    documents = count_of(val.documents, "validation document")
    if leaked := report.validation_in_training:
        report.warn("validation_in_training", f"the training shards hold {leaked:,} of the {documents}.")
    if leaked := report.validation_in_tokenizer:
        report.warn(
            "validation_in_tokenizer",
            f"the tokenizer was trained on at least {leaked:,} of the {documents}. Train it with the same "
            "--val-docs.",
        )
    names = "validation_fingerprint", "validation_in_training", "validation_in_tokenizer"
    report.unchecked += [name for name in names if report[name] is None]


def _note_rest_of_corpus(comparison: Comparison, val_docs: int | None, report: Report) -> None:
    if comparison.train.documents or val_docs is not None:
        documents = count_of(comparison.train.documents, "document")
        report.notes.append(f"The training split is a prefix of the corpus: it ends after {documents}.")
    elif comparison.val.documents:
        report.warn(
            "validation_size_unknown",
            f"the corpus goes on after the {count_of(comparison.val.documents, 'validation document')}. To "
            "rule out "
            "a set that was cut short, give its size with --val-docs.",
        )
