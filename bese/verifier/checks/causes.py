"""Name the cause of a wrong count."""

from collections import Counter
from collections.abc import Iterable

from bese.formats.byte_table import CASEOPS_MARKERS, SENTENCEPIECE_SPACE
from bese.tokenizers import Tokenizer
from bese.verifier.findings import Blame
from bese.verifier.tally import Tally

TOKENS_BLAMED = 10


def blame(tokenizer: Tokenizer, tallies: Iterable[Tally]) -> list[Blame]:
    """Return the tokens that add most to the miscount."""
    occurrences = sum((tally.blame for tally in tallies), Counter())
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


def explain_miscount(tally: Tally) -> str:
    """Return a sentence to follow the figures, or nothing."""
    tokenizer = tally.split.tokenizer
    if tally.split.sidecar and tally.miscounted and not tally.miscounted_by_sidecar:
        return " The cause: the sidecar is ignored. Its counts are right, and this table's are not."
    if not tokenizer:
        return (
            " With no tokenizer, a normalization that would explain this cannot be checked. Give --tokenizer."
        )
    cause = tokenizer.loss.defect or _from_blame(tally, tokenizer) or _from_text(tally)
    return f" The cause: {cause}." if cause else ""


def _from_text(tally: Tally) -> str:
    if tally.is_case_folded:
        return "the text was case-folded first, which changes the length of some letters"
    if tally.other_text and not tally.is_other_corpus and tally.counted_bytes > tally.source_bytes:
        return "the text was transformed first, and the markers are counted as text"
    adds_a_byte = 0 < tally.counted_bytes - tally.normalized_bytes <= tally.source_documents
    # Text that became <unk> can hide the added bytes in the total, but not in the other documents.
    if tally.split.unmarked and (adds_a_byte or 0 < tally.miscounted_without_unknowns <= tally.one_byte_over):
        return "with no BOS, the space that the tokenizer adds before each document is counted"
    if tally.unknown_tokens and not tally.miscounted_without_unknowns and not tally.other_text:
        return "text outside the vocabulary became <unk>, which counts no bytes"
    return ""


def _from_blame(tally: Tally, tokenizer: Tokenizer) -> str:
    cases = [(tokenizer.vocab[token], claimed, true) for token, claimed, true in tally.blame]
    if not cases:
        return ""
    has_markers = not tokenizer.table_counts_source and not tally.split.counts_by_sidecar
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
