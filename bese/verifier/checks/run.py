"""Run every check over a finished comparison, in the order in which the report lists the findings."""

from bese.errors import InputError
from bese.verifier.checks import counts, structure, text, validation
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import MAX_IDS, Inputs
from bese.verifier.report import Report, SplitReport
from bese.verifier.stats import DIFFERENCES_SHOWN, SplitStats


def run_checks(inputs: Inputs, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    all_stats = comparison.val, comparison.train
    report.tokenizer = inputs.tokenizer.description if inputs.tokenizer else None
    for stats in all_stats:
        structure.check_marks(stats, report)
        structure.check_ids(stats, report)
    if not any(stats.split.stream.tokens for stats in all_stats):
        report.fail("no_documents", "the shards hold no tokens.")
    is_shuffled = validation.check_membership(comparison, val_docs, report)
    if comparison.source:
        _check_with_source(inputs, comparison, val_docs, is_shuffled, report)
    else:
        _check_without_source(inputs, comparison, val_docs, report)
    counts.check_table(inputs, all_stats, report)
    for stats in all_stats:
        report.splits[stats.name] = _summarize(stats, has_source=comparison.source is not None)
        counts.check_sidecar(stats, inputs.manifest is not None, report)
        counts.check_unknown_tokens(stats, report)
        if inputs.manifest:
            structure.check_manifest(inputs.manifest, inputs.folder.names(stats.name), stats, report)
    if inputs.manifest:
        validation.check_sources(inputs.manifest, comparison, report)
    text.check_dropped_bytes(inputs, comparison, report)
    if comparison.val.split.stream.tokens:
        validation.add_fingerprints(comparison, report)
        validation.check_leaks(inputs, comparison, report)
    if comparison.corpus_has_more:
        validation.note_rest_of_corpus(comparison, val_docs, report)
    report.unchecked = _list_unchecked(inputs, comparison, report)


def _check_with_source(
    inputs: Inputs, comparison: Comparison, val_docs: int | None, is_shuffled: bool, report: Report
) -> None:
    val, train = comparison.val, comparison.train
    transformed = text.is_transformed(val) or text.is_transformed(train)
    # Validation documents in another order are already reported, and each would look miscounted.
    all_stats = [train] if is_shuffled else [val, train]
    for stats in all_stats:
        if stats.is_compared_by_total:
            _check_by_total(stats, comparison, val_docs, report)
            continue
        lacks_sidecar = val.split.counts_by_sidecar and not stats.split.counts_by_sidecar
        if lacks_sidecar and (transformed or not stats.split.counts_bytes) and stats.split.stream.tokens:
            report.notes.append(f"The {stats.name} shards have no sidecar, so their counts are not judged.")
        else:
            counts.check_against_source(stats, report)
        text.check_text(stats, transformed, report)
    if transformed:
        report.warn(
            "transformed_text",
            "the counts follow the source, and so do the letters and digits, but the tokens spell another "
            "text. Nothing here shows that this transform can be undone.",
        )
    elif val.is_compared_by_total or train.is_compared_by_total:
        text.check_normalization(comparison, report)
    elif inputs.tokenizer:
        text.check_round_trip(inputs, comparison, report)
    if train.ends_cut:
        report.notes.append("The last training document is cut short, as a token budget does.")
    wrong = val.wrong_examples + train.wrong_examples
    report.differences = (wrong or val.normalized_examples + train.normalized_examples)[:DIFFERENCES_SHOWN]
    scored = val if val.documents or val.is_compared_by_total else train
    if scored.split.counts_bytes and scored.source_bytes and (scored.is_aligned or scored.has_total):
        report.correction_factor = scored.counted_bytes / scored.source_bytes


def _check_by_total(stats: SplitStats, comparison: Comparison, val_docs: int | None, report: Report) -> None:
    if stats is comparison.val:
        is_whole_corpus = not comparison.corpus_has_more and not comparison.train.split.stream.tokens
        counts.check_total(stats, val_docs is not None or is_whole_corpus, report)
    elif val_docs is not None or comparison.val.has_documents or report.ok:
        # In any other case, nothing shows where in the source the training split starts.
        counts.check_total(stats, False, report)


def _check_without_source(
    inputs: Inputs, comparison: Comparison, val_docs: int | None, report: Report
) -> None:
    for stats in comparison.val, comparison.train:
        counts.check_against_tokenizer(stats, inputs.manifest is not None, report)
        if report.ok:
            structure.check_encoding(stats, report)
    is_official = counts.check_official_size(inputs, comparison.val, val_docs, report)
    if report.ok and not (is_official or inputs.tokenizer):
        raise InputError(
            f"{inputs.folder.path}: nothing here can show that these byte counts are right. Give the text "
            "with --corpus, or the shards' --tokenizer."
        )
    declared = inputs.manifest.tokenizer if inputs.manifest else inputs.tokenizer
    if declared and not declared.lossless:
        report.notes.append("This kind of tokenizer is LOSSY; the source would show how much it loses.")
    text.note_case_folding(comparison.val if comparison.val.split.stream.tokens else comparison.train, report)


def _list_unchecked(inputs: Inputs, comparison: Comparison, report: Report) -> list[str]:
    names = [name for split in report.splits.values() for name, value in vars(split).items() if value is None]
    fields = ["lossless"]
    if report.validation_token_fingerprint:
        fields += ["validation_fingerprint", "validation_in_training", "validation_in_tokenizer"]
    names += [name for name in fields if getattr(report, name) is None]
    all_stats = comparison.val, comparison.train
    matches_source = comparison.source and all(
        stats.is_aligned and not stats.wrong_examples for stats in all_stats
    )
    has_index = any(stats.split.stream.index for stats in all_stats)
    marks_are_checked = inputs.manifest or (matches_source and not has_index)
    if not marks_are_checked or any(stats.split.unmarked for stats in all_stats):
        names.append("bos_count")
    if comparison.val.split.id_limit == MAX_IDS:
        names.append("id_range")
    return list(dict.fromkeys(names))


def _summarize(stats: SplitStats, has_source: bool) -> SplitReport:
    split = stats.split
    compared = has_source and stats.has_documents
    return SplitReport(
        None if stats.is_compared_by_total else stats.documents,
        split.stream.tokens,
        stats.source_bytes if compared or stats.has_total else None,
        stats.counted_bytes if split.counts_bytes or not split.stream.tokens else None,
        stats.exact if compared and split.tokenizer else None,
    )
