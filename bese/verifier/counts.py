"""Check the byte count against the source or the official size, and name the cause if it is wrong."""

from collections import Counter
from collections.abc import Iterable

from bese.display import count_of
from bese.formats.byte_table import CASEOPS_MARKERS, SENTENCEPIECE_SPACE
from bese.formats.official import OFFICIAL_DOCUMENTS, OFFICIAL_SET, OLDER_SET
from bese.formats.shard import DEFAULT_PREFIX
from bese.shards.dataset import MAX_OVERCOUNT
from bese.tokenizers import Tokenizer
from bese.verifier.inputs import Inputs
from bese.verifier.report import Blame, Report
from bese.verifier.stats import SplitStats

# NFKC spells a few characters longer, and some tokenizers put a space before each document.
MAX_GROWTH = 0.01  # for text that is not scored


def check_against_source(stats: SplitStats, report: Report) -> None:
    figures = f"{stats.counted_bytes:,} bytes counted for {stats.source_bytes:,}"
    figures += describe_gap(stats.counted_bytes, stats.source_bytes) or "; the errors cancel in the total"
    most_bytes = (1 + MAX_GROWTH) * stats.source_bytes + stats.documents
    if stats.name == "val":
        most_bytes = MAX_OVERCOUNT * stats.source_bytes
    if stats.miscounted:
        documents = count_of(stats.documents, f"{stats.name} document")
        message = f"{stats.miscounted:,} of {documents} are miscounted: {figures}.{explain_miscount(stats)}"
        # Text that became <unk> is lost, as under a lossy normalization, and adds nothing to the denominator.
        is_only_lossy = not (stats.miscounted_without_unknowns or stats.other_text or stats.blame)
        if is_only_lossy and not stats.split.counts_by_sidecar:
            report.warn("wrong_count", message)
        else:
            report.fail("wrong_count", message)
    elif stats.is_aligned and stats.counted_bytes > most_bytes:
        cause = "the tokenizer adds markers or spells the text longer, and that is counted as text"
        report.fail("wrong_count", f"{stats.name} has {figures}. The cause: {cause}.")


def check_total(stats: SplitStats, size_is_known: bool, report: Report) -> None:
    """Check a split whose documents could not be located, by its total."""
    tokenizer = stats.split.tokenizer
    begins_with_bos = tokenizer is not None and tokenizer.bos_id in stats.split.stream.read(0, 1)
    if stats.other_text_from is not None:
        cause = "They are of another corpus, order, split or tokenizer."
        if begins_with_bos:
            cause = "They begin with BOS, so leave out --bos-id none."
        report.fail(
            "wrong_text",
            f"from {stats.name} document {stats.other_text_from:,} on, the shards decode to other text than "
            f"the source. {cause}",
        )
    counted, documents = stats.counted_bytes, count_of(stats.source_documents, "document")
    if not stats.split.counts_bytes:
        return
    if counted in stats.source_lengths:
        advice = " They begin with BOS, so leave out --bos-id none." if begins_with_bos else ""
        report.notes.append(f"Only the total of the {stats.name} shards is checked.{advice}")
    elif size_is_known or counted > stats.source_bytes or stats.true_bytes in stats.source_lengths:
        report.fail(
            "wrong_count",
            f"{stats.name} counts {counted:,} bytes for the {stats.source_bytes:,} of {documents}"
            f"{describe_gap(counted, stats.source_bytes)}.{explain_miscount(stats)}",
        )
    elif stats.name == "val":
        report.fail(
            "wrong_count",
            f"val counts {counted:,} bytes, which is the size of no whole number of the source's documents. "
            f"Give --val-docs to learn by how much it is off.{'' if tokenizer else explain_miscount(stats)}",
        )
        return
    else:
        report.notes.append("The train shards' total ends within a document, so it cannot be checked.")
        return
    stats.has_total = True


def check_against_tokenizer(stats: SplitStats, has_manifest: bool, report: Report) -> None:
    """With no source, the claimed lengths can still be compared with the tokenizer's own."""
    if not stats.blame:
        return
    counted, true_bytes = stats.counted_bytes, stats.counted_bytes - stats.excess_bytes
    message = f"{stats.name} counts {counted:,} bytes, and its tokens stand for {true_bytes:,}"
    if stats.split.counts_by_sidecar:
        message = f"{message}{describe_gap(counted, true_bytes)}. Only the source can tell which is right."
        if counted > (1 + MAX_GROWTH) * true_bytes and not (has_manifest or OFFICIAL_SET.has_bytes(counted)):
            report.fail("sidecar_exceeds_text", f"by its sidecar, {message} Give it with --corpus.")
        else:
            report.notes.append(f"By its sidecar, {message}")
        return
    report.fail("wrong_count", f"{message}{describe_gap(counted, true_bytes)}.{explain_miscount(stats)}")
    if true_bytes and report.correction_factor is None:
        report.correction_factor = counted / true_bytes


def check_sidecar(stats: SplitStats, has_manifest: bool, report: Report) -> None:
    if stats.trimmed and stats.split.counts_by_sidecar:
        report.warn(
            "uncounted_text",
            f"the sidecar leaves out {count_of(stats.trimmed_bytes, 'byte')} of white space at the ends of "
            f"{count_of(stats.trimmed, f'{stats.name} document')}. That makes a score look worse, never "
            "better.",
        )
    by_sidecar, by_table = stats.bytes_by_sidecar, stats.bytes_by_table
    if not (stats.split.sidecar and stats.split.table) or by_table == by_sidecar:
        return
    figures = (
        f"{stats.name} has {by_sidecar:,} bytes by its sidecar and {by_table:,} by the table"
        f"{describe_gap(by_table, by_sidecar)}."
    )
    if stats.split.tokenizer and not stats.split.tokenizer.table_counts_source and by_table > by_sidecar:
        figures += " The table counts the CaseOps markers as text."
    if has_manifest and stats.split.counts_by_sidecar:
        report.notes.append(f"Scores must use the sidecar, as train_gpt.py does: {figures}")
    else:
        report.warn(
            "table_and_sidecar_differ",
            f"{figures} Make sure that the evaluator does not ignore the sidecar.",
        )


def check_unknown_tokens(stats: SplitStats, report: Report) -> None:
    if stats.unknown_tokens:
        report.warn(
            "unknown_tokens",
            f"the {stats.name} shards hold <unk> {count_of(stats.unknown_tokens, 'time')}. "
            "The text behind it is lost, and a model pays nothing for spelling it.",
        )


def check_table(inputs: Inputs, all_stats: tuple[SplitStats, SplitStats], report: Report) -> None:
    """Blame the tokens behind a wrong count. If there is none, check the entries that never occur."""
    if inputs.tokenizer and any(problem.code == "wrong_count" for problem in report.problems):
        report.blame = blame(inputs.tokenizer, all_stats)
    elif len(inputs.wrong_entries) and not any(stats.blame for stats in all_stats):
        report.fail(
            "wrong_table",
            f"the table has the wrong length for {count_of(len(inputs.wrong_entries), 'id')}, first for "
            f"{inputs.wrong_entries[0]}. These shards' counts are not affected, but other text's would be.",
        )


OFFICIAL_FOLDER_START = "fineweb10B_"
NEAR = 0.25  # Known miscounts reach 22%.


def check_official_size(inputs: Inputs, val: SplitStats, val_docs: int | None, report: Report) -> bool:
    """Return True if the shards were taken for the official set, and so had a size to be compared with."""
    reason = (
        val.split.counts_bytes and val.split.stream.tokens and _why_taken_for_official(inputs, val, val_docs)
    )
    if reason:
        _compare_size(inputs, val, reason, report)
    return bool(reason)


def _compare_size(inputs: Inputs, val: SplitStats, reason: str, report: Report) -> None:
    counted = val.counted_bytes
    if OFFICIAL_SET.has_bytes(counted):
        report.notes.append(f"The count agrees with the {OFFICIAL_SET.bytes:,} bytes of {OFFICIAL_SET.name}.")
        if val.has_documents and val.documents != OFFICIAL_DOCUMENTS:
            report.warn(
                "not_official_size",
                f"val has {val.documents:,} documents, and {OFFICIAL_SET.name} has {OFFICIAL_DOCUMENTS:,}.",
            )
        return
    if OLDER_SET.has_bytes(counted):
        report.warn(
            "not_official_size",
            f"val has the size of {OLDER_SET.name}. Its scores cannot be compared with those on the "
            "official one.",
        )
        return
    figures = (
        f"val counts {counted:,} bytes, and {OFFICIAL_SET.name} has {OFFICIAL_SET.bytes:,}"
        f"{describe_gap(counted, OFFICIAL_SET.bytes)}."
    )
    if inputs.manifest:  # The manifest vouches for the count, so this is another text.
        report.warn("not_official_size", f"{figures} Scores on it cannot be compared with the leaderboard's.")
        return
    report.fail(
        "not_official_size",
        f"{figures} The shards are taken for that set because {reason}. If they hold another, give its "
        "--corpus.",
    )
    if counted >= (1 - NEAR) * OFFICIAL_SET.bytes:  # A far smaller count is of other text, or of a part.
        report.correction_factor = counted / OFFICIAL_SET.bytes


def _why_taken_for_official(inputs: Inputs, val: SplitStats, val_docs: int | None) -> str:
    """Return why the shards are taken for the official set, or "" if they are not.

    The challenge's file names alone are no reason, since `bese export` gives them to any corpus.
    """
    if not any(shard.prefix.startswith(DEFAULT_PREFIX) for shard in inputs.folder.shards):
        return ""
    has_official_documents = OFFICIAL_DOCUMENTS in (val.documents, val_docs)
    is_near = abs(val.counted_bytes / OFFICIAL_SET.bytes - 1) <= NEAR
    if inputs.manifest:
        return "they have its documents" if has_official_documents and is_near else ""
    if has_official_documents:
        return f"they have its name and its {OFFICIAL_DOCUMENTS:,} documents"
    if inputs.folder.path.resolve().name.startswith(OFFICIAL_FOLDER_START):
        return "their files and their folder are named like it"
    return "they have its name and nearly its size" if is_near else ""


TOKENS_BLAMED = 10


def blame(tokenizer: Tokenizer, all_stats: Iterable[SplitStats]) -> list[Blame]:
    """Return the tokens that add most to the miscount."""
    occurrences = sum((stats.blame for stats in all_stats), Counter())
    vocab = tokenizer.vocab
    blamed = [
        Blame(token, vocab[token], claimed, true, count)
        for (token, claimed, true), count in sorted(occurrences.items())
    ]
    blamed.sort(key=lambda item: abs(item.claimed_bytes - item.true_bytes) * item.occurrences, reverse=True)
    return blamed[:TOKENS_BLAMED]


def describe_gap(counted: int, true: int) -> str:
    """Return a clause such as ", 2.0% too many", or "" if there is no gap to state."""
    if counted == true or not true:
        return ""
    share = abs(counted / true - 1)
    amount = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
    return f", {amount} too {'many' if counted > true else 'few'}"


def explain_miscount(stats: SplitStats) -> str:
    """Return a sentence to follow the figures, or nothing."""
    tokenizer = stats.split.tokenizer
    if stats.split.sidecar and stats.miscounted and not stats.miscounted_by_sidecar:
        return " The cause: the sidecar is ignored. Its counts are right, and this table's are not."
    if not tokenizer:
        return (
            " With no tokenizer, a normalization that would explain this cannot be checked. Give --tokenizer."
        )
    cause = tokenizer.loss.defect or _from_blame(stats, tokenizer) or _from_text(stats)
    return f" The cause: {cause}." if cause else ""


def _from_text(stats: SplitStats) -> str:
    if stats.is_case_folded:
        return "the text was case-folded first, which changes the length of some letters"
    if stats.other_text and not stats.is_other_corpus and stats.counted_bytes > stats.source_bytes:
        return "the text was transformed first, and the markers are counted as text"
    adds_a_byte = 0 < stats.counted_bytes - stats.normalized_bytes <= stats.source_documents
    # Text that became <unk> can hide the added bytes in the total, but not in the other documents.
    if stats.split.unmarked and (adds_a_byte or 0 < stats.miscounted_without_unknowns <= stats.one_byte_over):
        return "with no BOS, the space that the tokenizer adds before each document is counted"
    if stats.unknown_tokens and not stats.miscounted_without_unknowns and not stats.other_text:
        return "text outside the vocabulary became <unk>, which counts no bytes"
    return ""


def _from_blame(stats: SplitStats, tokenizer: Tokenizer) -> str:
    cases = [(tokenizer.vocab[token], claimed, true) for token, claimed, true in stats.blame]
    if not cases:
        return ""
    has_markers = not tokenizer.table_counts_source and not stats.split.counts_by_sidecar
    if has_markers and any(
        claimed > true and set(piece) & set(CASEOPS_MARKERS) for piece, claimed, true in cases
    ):
        return "the CaseOps markers are counted as text, because the byte sidecar is missing or ignored"
    if len(cases) > 1 and all(piece[:1] == " " and claimed == true + 1 for piece, claimed, true in cases):
        return "a leading space is both in base_bytes and added again"
    if all(claimed == true + 2 * piece[1:].count(" ") for piece, claimed, true in cases):
        return (
            "the challenge's formula counts a space within a piece as the three bytes of "
            f"{SENTENCEPIECE_SPACE}"
        )
    if all(piece.startswith("<0x") and claimed == 6 for piece, claimed, _ in cases):
        return "a byte piece is counted as its six-letter name"
    if all(("\\x" in piece or piece.startswith("<0x")) and claimed > true for piece, claimed, true in cases):
        return "part of a UTF-8 character is counted as more than its own bytes, as U+FFFD would be"
    return ""
