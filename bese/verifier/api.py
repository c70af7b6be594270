"""`bese.verify`: open both sides, compare them, and judge."""

import contextlib
import os
from pathlib import Path

from bese import progress
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.validation import own_validation
from bese.corpus.workers import start_workers
from bese.errors import check_count
from bese.formats.shard import MAX_VOCAB_SIZE
from bese.tokenizers import Tokenizer
from bese.verifier import accounting, structure, texts, validation
from bese.verifier.claims import Claims, open_claims
from bese.verifier.comparison import Comparison
from bese.verifier.findings import SplitReport
from bese.verifier.report import Report
from bese.verifier.tally import DIFFERENCES_SHOWN, Tally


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

    Shards that `export` wrote need nothing more: without `read`, the corpus is read as it was then.
    Other shards need their `tokenizer`, a byte table (`lut`) or byte sidecars.
    With `strict`, a warning fails too.
    """
    check_count("val_docs", val_docs)
    check_count("bos_id", bos_id, 0, MAX_VOCAB_SIZE - 1)
    report = Report()
    claims = open_claims(Path(shard_dir), tokenizer, lut, bos_id, report)
    read = read or ReadOptions.from_record(claims.manifest.reader if claims.manifest else {})
    source = None if corpus is None else Corpus(corpus, read, shard_dir=Path(shard_dir))
    if val_docs is None and claims.manifest:
        val_docs = claims.manifest.splits["val"].documents
    elif val_docs is None and source:
        val_docs = own_validation(source)
    tokens = sum(claim.stream.tokens for claim in claims.splits.values())
    with (
        start_workers(threads, scheduler) as workers,
        progress.task("verifying", tokens, "tokens") as advance,
        source.start_pass(workers, None) if source else contextlib.nullcontext() as reading,
    ):
        comparison = Comparison(claims, reading, workers, advance)
        comparison.run(val_docs)
    _judge(claims, comparison, val_docs, report)
    if earlier := (claims.manifest and claims.manifest.lossy_source) or (source and source.lossy_source):
        report.warn("lossy_source", f"the text came through a lossy tokenizer before ({earlier}).")
    report.ok &= not (strict and report.problems)
    return report


def _judge(claims: Claims, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    tallies = comparison.val, comparison.train
    report.tokenizer = claims.tokenizer.description if claims.tokenizer else None
    for tally in tallies:
        report.splits[tally.name] = _summarize(tally, has_source=comparison.source is not None)
        structure.check_bos_and_ids(tally, report)
    if not any(tally.claim.stream.tokens for tally in tallies):
        report.fail("no_documents", "the shards hold no tokens.")
    is_shuffled = validation.check_membership(comparison, val_docs, report)
    if comparison.source:
        _judge_against_source(claims, comparison, is_shuffled, report)
    else:
        _judge_alone(claims, comparison, report)
    accounting.check_table(claims, tallies, report)
    for tally in tallies:
        accounting.check_sidecar(tally, report)
        if claims.manifest:
            structure.check_manifest(claims.manifest, tally, report)
    if comparison.val.claim.stream.tokens:
        validation.fingerprint(comparison, report)
        validation.check_leaks(claims, comparison, report)
    if comparison.corpus_goes_on:
        validation.note_rest_of_corpus(comparison, val_docs, report)
    report.unchecked = _list_unchecked(claims, comparison, report)


def _judge_against_source(claims: Claims, comparison: Comparison, is_shuffled: bool, report: Report) -> None:
    val, train = comparison.val, comparison.train
    transformed = texts.is_transformed(val) or texts.is_transformed(train)
    for tally in (train,) if is_shuffled else (val, train):
        if transformed and val.claim.counts_by_sidecar and not tally.claim.counts_by_sidecar:
            report.notes.append(f"The {tally.name} shards have no sidecar, so their counts are not judged.")
        else:
            accounting.check_against_source(tally, report)
        texts.check_text(tally, transformed, report)
    if transformed:
        report.warn(
            "transformed_text",
            "the counts follow the source, and so do the letters and digits, but the tokens spell another "
            "text. Nothing here shows that this transform can be undone.",
        )
    elif claims.tokenizer:
        texts.check_round_trip(claims, comparison, report)
    if train.ends_cut:
        report.notes.append("The last training document is cut short, as a token budget does.")
    report.differences = (val.faults + train.faults or val.changes + train.changes)[:DIFFERENCES_SHOWN]
    scored = val if val.documents else train
    if scored.claim.counts_bytes and scored.source_bytes and scored.in_step:
        report.correction_factor = scored.counted_bytes / scored.source_bytes


def _judge_alone(claims: Claims, comparison: Comparison, report: Report) -> None:
    for tally in comparison.val, comparison.train:
        accounting.check_against_tokenizer(tally, report)
        if report.ok:
            structure.check_encoding(tally, report)
    declared = claims.manifest.tokenizer if claims.manifest else claims.tokenizer
    if declared and not declared.lossless:
        report.notes.append("This kind of tokenizer is LOSSY; the source would show how much it loses.")


def _list_unchecked(claims: Claims, comparison: Comparison, report: Report) -> list[str]:
    names = [name for split in report.splits.values() for name, value in vars(split).items() if value is None]
    fields = ["lossless"]
    if report.validation_token_fingerprint:
        fields += ["validation_fingerprint", "validation_in_training", "validation_in_tokenizer"]
    names += [name for name in fields if report[name] is None]
    tallies = comparison.val, comparison.train
    matches_source = comparison.source and all(tally.in_step and not tally.faults for tally in tallies)
    if not (matches_source or claims.manifest):
        names.append("bos_count")
    if not comparison.val.claim.table:
        names.append("id_range")
    return list(dict.fromkeys(names))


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
