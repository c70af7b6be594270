"""Name the cause of a wrong count."""

from collections import Counter
from collections.abc import Iterable

from bese.formats.byte_table import CASEOPS_MARKERS, SENTENCEPIECE_SPACE
from bese.tokenizers import Tokenizer
from bese.verifier.findings import Blame
from bese.verifier.tally import Tally

TOKENS_BLAMED = 10


def blame(tokenizer: Tokenizer, tallies: Iterable[Tally]) -> list[Blame]:
    cases = sum((tally.blame for tally in tallies), Counter())
    worst_first = sorted(cases, key=lambda case: (-abs(case[1] - case[2]) * cases[case], case))
    return [
        Blame(token, tokenizer.vocab[token], claimed, true, cases[token, claimed, true])
        for token, claimed, true in worst_first[:TOKENS_BLAMED]
    ]


def percent_off(counted: int, true: int) -> str:
    if counted == true or not true:
        return ""
    share = abs(counted / true - 1)
    amount = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
    return f", {amount} too {'many' if counted > true else 'few'}"


def explain(tally: Tally) -> str:
    """Return a sentence to follow the figures, or nothing."""
    tokenizer = tally.claim.tokenizer
    if tally.claim.sidecar and tally.miscounted and not tally.miscounted_by_sidecar:
        return " The cause: the sidecar is ignored. Its counts are right, and this table's are not."
    if not tokenizer:
        return " With no tokenizer, a normalization that would explain this cannot be checked."
    cause = (
        tokenizer.loss.defect or (_from_blame(tally, tokenizer) if tally.blame else "") or _from_text(tally)
    )
    return f" The cause: {cause}." if cause else ""


def _from_text(tally: Tally) -> str:
    if tally.is_case_folded:
        return "the text was case-folded first, which changes the length of some letters"
    if tally.other_text and not tally.unrelated and tally.counted_bytes > tally.source_bytes:
        return "the text was transformed first, and the markers are counted as text"
    if tally.claim.unmarked and 0 < tally.counted_bytes - tally.kept_bytes <= tally.source_documents:
        return "with no BOS, the space that the tokenizer adds before each document is counted"
    if tally.unknown_tokens and not tally.miscounted_without_unknowns and not tally.other_text:
        return "text outside the vocabulary became <unk>, which counts no bytes"
    return ""


def _from_blame(tally: Tally, tokenizer: Tokenizer) -> str:
    cases = [(tokenizer.vocab[token], claimed, true) for token, claimed, true in tally.blame]
    has_markers = not tokenizer.table_counts_source and not tally.claim.counts_by_sidecar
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
