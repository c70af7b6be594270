"""Check that the byte count is right."""

from bese.display import count_of
from bese.formats.official import OFFICIAL_SET
from bese.tokenizers.published.library import LibraryModel
from bese.verifier.checks.causes import blame, describe_gap, explain_miscount
from bese.verifier.inputs import Inputs
from bese.verifier.report import Report
from bese.verifier.tally import Tally

# NFKC spells a few characters longer, and some tokenizers put a space before each document.
MAX_GROWTH = 0.01


def check_against_source(tally: Tally, report: Report) -> None:
    figures = f"{tally.counted_bytes:,} bytes counted for {tally.source_bytes:,}"
    figures += describe_gap(tally.counted_bytes, tally.source_bytes) or "; the errors cancel in the total"
    if tally.miscounted:
        documents = count_of(tally.documents, f"{tally.name} document")
        message = f"{tally.miscounted:,} of {documents} are miscounted: {figures}.{explain_miscount(tally)}"
        # Text that became <unk> is lost, as under a lossy normalization, and adds nothing to the denominator.
        is_only_lossy = not (tally.miscounted_without_unknowns or tally.other_text or tally.blame)
        if is_only_lossy and not tally.split.counts_by_sidecar:
            report.warn("wrong_count", message)
        else:
            report.fail("wrong_count", message)
    elif tally.is_aligned and tally.counted_bytes - tally.documents > (1 + MAX_GROWTH) * tally.source_bytes:
        cause = "the tokenizer's normalization adds markers, and they are counted as text"
        if tally.split.tokenizer and isinstance(tally.split.tokenizer.model, LibraryModel):
            cause = "this tokenizer's decoder writes a longer text than the source, as BERT's does"
        report.fail("wrong_count", f"{tally.name} has {figures}. The cause: {cause}.")


def check_total(tally: Tally, size_is_known: bool, report: Report) -> None:
    """Check a split whose documents could not be located, by its total."""
    tokenizer = tally.split.tokenizer
    begins_with_bos = tokenizer is not None and tokenizer.bos_id in tally.split.stream.read(0, 1)
    if tally.other_text_from is not None:
        cause = "They are of another corpus, order, split or tokenizer."
        if begins_with_bos:
            cause = "They begin with BOS, so leave out --bos-id none."
        report.fail(
            "wrong_text",
            f"from {tally.name} document {tally.other_text_from:,} on, the shards decode to other text than "
            f"the source. {cause}",
        )
    counted, documents = tally.counted_bytes, count_of(tally.source_documents, "document")
    if not tally.split.counts_bytes:
        return
    if counted in tally.source_lengths:
        advice = " They begin with BOS, so leave out --bos-id none." if begins_with_bos else ""
        report.notes.append(f"Only the total of the {tally.name} shards is checked.{advice}")
    elif size_is_known or counted > tally.source_bytes or tally.true_bytes in tally.source_lengths:
        report.fail(
            "wrong_count",
            f"{tally.name} counts {counted:,} bytes for the {tally.source_bytes:,} of {documents}"
            f"{describe_gap(counted, tally.source_bytes)}.{explain_miscount(tally)}",
        )
    elif tally.name == "val":
        report.fail(
            "wrong_count",
            f"val counts {counted:,} bytes, which is the size of no whole number of the source's documents. "
            f"Give --val-docs to learn by how much it is off.{'' if tokenizer else explain_miscount(tally)}",
        )
        return
    else:
        report.notes.append("The train shards' total ends within a document, so it cannot be checked.")
        return
    tally.has_total = True


def check_against_tokenizer(tally: Tally, has_manifest: bool, report: Report) -> None:
    """With no source, the claimed lengths can still be compared with the tokenizer's own."""
    if not tally.blame:
        return
    counted, true_bytes = tally.counted_bytes, tally.counted_bytes - tally.excess_bytes
    message = f"{tally.name} counts {counted:,} bytes, and its tokens stand for {true_bytes:,}"
    if tally.split.counts_by_sidecar:
        message = f"{message}{describe_gap(counted, true_bytes)}. Only the source can tell which is right."
        if counted > (1 + MAX_GROWTH) * true_bytes and not (has_manifest or OFFICIAL_SET.has_bytes(counted)):
            report.fail("sidecar_exceeds_text", f"by its sidecar, {message} Give it with --corpus.")
        else:
            report.notes.append(f"By its sidecar, {message}")
        return
    report.fail("wrong_count", f"{message}{describe_gap(counted, true_bytes)}.{explain_miscount(tally)}")
    if true_bytes and report.correction_factor is None:
        report.correction_factor = counted / true_bytes


def check_sidecar(tally: Tally, has_manifest: bool, report: Report) -> None:
    if tally.trimmed and tally.split.counts_by_sidecar:
        report.warn(
            "uncounted_text",
            f"the sidecar leaves out {count_of(tally.trimmed_bytes, 'byte')} of white space at the ends of "
            f"{count_of(tally.trimmed, f'{tally.name} document')}. That makes a score look worse, never "
            "better.",
        )
    by_sidecar, by_table = tally.bytes_by_sidecar, tally.bytes_by_table
    if not (tally.split.sidecar and tally.split.table) or by_table == by_sidecar:
        return
    figures = (
        f"{tally.name} has {by_sidecar:,} bytes by its sidecar and {by_table:,} by the table"
        f"{describe_gap(by_table, by_sidecar)}."
    )
    if tally.split.tokenizer and not tally.split.tokenizer.table_counts_source and by_table > by_sidecar:
        figures += " The table counts the CaseOps markers as text."
    if has_manifest and tally.split.counts_by_sidecar:
        report.notes.append(f"Scores must use the sidecar, as train_gpt.py does: {figures}")
    else:
        report.warn(
            "table_and_sidecar_differ",
            f"{figures} Make sure that the evaluator does not ignore the sidecar.",
        )


def check_unknown_tokens(tally: Tally, report: Report) -> None:
    if tally.unknown_tokens:
        report.warn(
            "unknown_tokens",
            f"the {tally.name} shards hold <unk> {count_of(tally.unknown_tokens, 'time')}. "
            "The text behind it is lost, and a model pays nothing for spelling it.",
        )


def check_table(inputs: Inputs, tallies: tuple[Tally, Tally], report: Report) -> None:
    """Blame the tokens behind a wrong count. If there is none, check the entries that never occur."""
    if inputs.tokenizer and any(problem.code == "wrong_count" for problem in report.problems):
        report.blame = blame(inputs.tokenizer, tallies)
    elif len(inputs.wrong_entries) and not any(tally.blame for tally in tallies):
        report.fail(
            "wrong_table",
            f"the table has the wrong length for {count_of(len(inputs.wrong_entries), 'id')}, first for "
            f"{inputs.wrong_entries[0]}. These shards' counts are not affected, but other text's would be.",
        )
