"""Run every check over a finished comparison, in the order in which the report lists the findings."""

from bese.verifier import accounting, structure, texts, unmarked, validation
from bese.verifier.claims import MOST_IDS, Claims
from bese.verifier.comparison import Comparison
from bese.verifier.findings import SplitReport
from bese.verifier.official_size import check_official_size
from bese.verifier.report import Report
from bese.verifier.tally import DIFFERENCES_SHOWN, Tally


def judge(claims: Claims, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    tallies = comparison.val, comparison.train
    report.tokenizer = claims.tokenizer.description if claims.tokenizer else None
    for tally in tallies:
        structure.check_marks(tally, report)
        structure.check_ids(tally, report)
    if not any(tally.claim.stream.tokens for tally in tallies):
        report.fail("no_documents", "the shards hold no tokens.")
    is_shuffled = validation.check_membership(comparison, val_docs, report)
    if comparison.source:
        _judge_against_source(claims, comparison, val_docs, is_shuffled, report)
    else:
        _judge_alone(claims, comparison, val_docs, report)
    accounting.check_table(claims, tallies, report)
    for tally in tallies:
        report.splits[tally.name] = _summarize(tally, has_source=comparison.source is not None)
        accounting.check_sidecar(tally, claims.manifest is not None, report)
        accounting.check_unknown_tokens(tally, report)
        if claims.manifest:
            structure.check_manifest(claims.manifest, claims.folder.names(tally.name), tally, report)
    texts.check_dropped_bytes(claims, comparison, report)
    if comparison.val.claim.stream.tokens:
        validation.fingerprint(comparison, report)
        validation.check_leaks(claims, comparison, report)
    if comparison.corpus_goes_on:
        validation.note_rest_of_corpus(comparison, val_docs, report)
    report.unchecked = _list_unchecked(claims, comparison, report)


def _judge_against_source(
    claims: Claims, comparison: Comparison, val_docs: int | None, is_shuffled: bool, report: Report
) -> None:
    val, train = comparison.val, comparison.train
    transformed = texts.is_transformed(val) or texts.is_transformed(train)
    for tally in (train,) if is_shuffled else (val, train):
        if tally.is_compared_by_total:
            _judge_total(tally, comparison, val_docs, report)
            continue
        lacks_sidecar = val.claim.counts_by_sidecar and not tally.claim.counts_by_sidecar
        if lacks_sidecar and (transformed or not tally.claim.counts_bytes) and tally.claim.stream.tokens:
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
    elif claims.tokenizer and not (val.is_compared_by_total or train.is_compared_by_total):
        texts.check_round_trip(claims, comparison, report)
    if train.ends_cut:
        report.notes.append("The last training document is cut short, as a token budget does.")
    report.differences = (val.faults + train.faults or val.changes + train.changes)[:DIFFERENCES_SHOWN]
    scored = val if val.documents or val.is_compared_by_total else train
    if scored.claim.counts_bytes and scored.source_bytes and (scored.in_step or scored.has_total):
        report.correction_factor = scored.counted_bytes / scored.source_bytes


def _judge_total(tally: Tally, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    if tally is comparison.val:
        is_whole_corpus = not comparison.corpus_goes_on and not comparison.train.claim.stream.tokens
        unmarked.check_total(tally, val_docs is not None or is_whole_corpus, report)
    elif val_docs is not None or comparison.val.has_documents or report.ok:  # Otherwise its start is unknown.
        unmarked.check_total(tally, False, report)


def _judge_alone(claims: Claims, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    for tally in comparison.val, comparison.train:
        accounting.check_against_tokenizer(tally, claims.manifest is not None, report)
        if report.ok:
            structure.check_encoding(tally, report)
    check_official_size(claims, comparison.val, val_docs, report)
    declared = claims.manifest.tokenizer if claims.manifest else claims.tokenizer
    if declared and not declared.lossless:
        report.notes.append("This kind of tokenizer is LOSSY; the source would show how much it loses.")
    texts.note_case_folding(
        comparison.val if comparison.val.claim.stream.tokens else comparison.train, report
    )


def _list_unchecked(claims: Claims, comparison: Comparison, report: Report) -> list[str]:
    names = [name for split in report.splits.values() for name, value in vars(split).items() if value is None]
    fields = ["lossless"]
    if report.validation_token_fingerprint:
        fields += ["validation_fingerprint", "validation_in_training", "validation_in_tokenizer"]
    names += [name for name in fields if report[name] is None]
    tallies = comparison.val, comparison.train
    matches_source = comparison.source and all(tally.in_step and not tally.faults for tally in tallies)
    needs_no_marks = any(tally.claim.unmarked or tally.claim.stream.index for tally in tallies)
    if not claims.manifest and (needs_no_marks or not matches_source):
        names.append("bos_count")
    if comparison.val.claim.id_limit == MOST_IDS:
        names.append("id_range")
    return list(dict.fromkeys(names))


def _summarize(tally: Tally, has_source: bool) -> SplitReport:
    claim = tally.claim
    compared = has_source and tally.has_documents
    return SplitReport(
        None if tally.is_compared_by_total else tally.documents,
        claim.stream.tokens,
        tally.source_bytes if compared or tally.has_total else None,
        tally.counted_bytes if claim.counts_bytes or not claim.stream.tokens else None,
        tally.exact if compared and claim.tokenizer else None,
    )
