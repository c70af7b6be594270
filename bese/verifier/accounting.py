"""Findings about the bytes and the text: is the count right, is this the corpus, and is anything lost?"""

from collections import Counter

import numpy as np

from bese.display import count_of
from bese.verifier.claims import Claims
from bese.verifier.comparison import Comparison
from bese.verifier.losses import LOSS_KINDS, estimate_lost_bits
from bese.verifier.report import Blame, Loss, Report
from bese.verifier.tally import DIFFERENCES_SHOWN, Tally

TOKENS_BLAMED = 10


def judge_against_source(claims: Claims, comparison: Comparison, report: Report) -> None:
    tallies, tokenizer = (comparison.val, comparison.train), claims.tokenizer
    shuffled = _check_validation_set(comparison, report)
    # Counts that follow the source, though the tokens do not spell it, mean a transform before the tokenizer.
    transformed = any(tally.blame and tally.other_text and not tally.miscounted for tally in tallies)
    transformed &= not (tokenizer and tokenizer.defect)
    for tally in tallies:
        if tally.name == "val" and shuffled:
            continue
        if tally.name == "train" and tally.documents > tally.source_documents:
            report.fail(
                "wrong_corpus",
                f"the train shards hold {count_of(tally.documents, 'document')}, and the corpus has only "
                f"{tally.source_documents:,} for them.",
            )
        if transformed and not tally.claim.counts_by_sidecar and claims.splits["val"].counts_by_sidecar:
            report.notes.append(f"The {tally.name} shards have no sidecar, so their counts are not judged.")
        elif tally.miscounted:
            report.fail("wrong_count", _miscount_message(tally, claims))
        if tally.other_text and not transformed and not (tokenizer and tokenizer.defect):
            report.fail(
                "wrong_text",
                f"{tally.other_text:,} of {count_of(tally.documents, f'{tally.name} document')} decode to "
                "neither the "
                "source nor its normalized form. The shards are of another corpus, order, split or "
                "tokenizer.",
            )
    if transformed:
        report.warn(
            "transformed_text",
            "the counts follow the source, but the tokens spell another text. Nothing here shows that this "
            "transform can be undone.",
        )
    elif tokenizer:
        _judge_round_trip(claims, comparison, report)
    faults = [fault for tally in tallies for fault in tally.faults]
    report.differences = (faults or [change for tally in tallies for change in tally.changes])[
        :DIFFERENCES_SHOWN
    ]
    scored = comparison.val if comparison.val.documents else comparison.train
    if scored.claim.counts_bytes and scored.source_bytes and scored.documents == scored.source_documents:
        report.correction_factor = scored.counted_bytes / scored.source_bytes
    if any(tally.miscounted for tally in tallies):
        _blame(claims, tallies, report)
    elif not any(tally.blame for tally in tallies):
        _check_unused_entries(claims, report)


def judge_alone(claims: Claims, comparison: Comparison, report: Report) -> None:
    """With no source, the claimed lengths can still be held against the tokenizer's own."""
    tallies = comparison.val, comparison.train
    for tally in tallies:
        excess = sum((claimed - true) * count for (_, claimed, true), count in tally.blame.items())
        true_bytes = tally.counted_bytes - excess
        message = (
            f"{tally.name} counts {tally.counted_bytes:,} bytes, and its tokens stand for {true_bytes:,}"
        )
        if tally.blame and tally.claim.counts_by_sidecar:
            report.notes.append(f"By its sidecar, {message}. Only the source can tell which is right.")
        elif tally.blame:
            report.fail(
                "wrong_count", f"{message}{_percent(tally.counted_bytes, true_bytes)}.{_cause(tally, claims)}"
            )
            if true_bytes and report.correction_factor is None:
                report.correction_factor = tally.counted_bytes / true_bytes
    _blame(claims, [tally for tally in tallies if not tally.claim.counts_by_sidecar], report)
    if not any(tally.blame for tally in tallies):
        _check_unused_entries(claims, report)
    if claims.tokenizer and not (claims.manifest.tokenizer if claims.manifest else claims.tokenizer).lossless:
        report.notes.append("This kind of tokenizer is LOSSY; the source would show how much it loses.")


def check_sidecar(tally: Tally, report: Report) -> None:
    if difference := tally.table_less_sidecar:
        by_sidecar = tally.counted_bytes - difference * (not tally.claim.counts_by_sidecar)
        report.warn(
            "table_and_sidecar_differ",
            f"{tally.name} has {by_sidecar:,} bytes by its sidecar and {by_sidecar + difference:,} by the "
            "table"
            f"{_percent(by_sidecar + difference, by_sidecar)}. Make sure which of them the evaluator reads.",
        )


def _check_validation_set(comparison: Comparison, report: Report) -> bool:
    """Returns True if the shards hold the corpus's documents, but not the validation set's in its order."""
    val = comparison.val
    found, wanted = comparison.validation("found"), comparison.validation("wanted")
    if not val.claim.has_documents or (len(found) == len(wanted) and not val.faults):
        return False
    known = bool(np.isin(found, wanted).all())
    if len(found) == len(wanted):
        if np.array_equal(np.sort(found), np.sort(wanted)) and not np.array_equal(found, wanted):
            report.fail(
                "wrong_validation_set", "the val shards hold the validation documents in another order."
            )
            return True
        return False
    how = (
        ""
        if not known or len(found) > len(wanted)
        else " It is filtered."
        if val.faults
        else " It is cut short."
    )
    report.fail(
        "wrong_validation_set",
        f"the val shards hold {count_of(len(found), 'document')}, and the validation set has "
        f"{len(wanted):,}.{how}",
    )
    return known


def _judge_round_trip(claims: Claims, comparison: Comparison, report: Report) -> None:
    tallies, tokenizer = (comparison.val, comparison.train), claims.tokenizer
    assert tokenizer and comparison.source
    exact, documents = (sum(getattr(tally, name) for tally in tallies) for name in ("exact", "documents"))
    report.lossless = 0 < exact == documents
    losses = comparison.val.losses + comparison.train.losses
    if not losses.any() and not any(tally.with_unknowns for tally in tallies):
        return
    fewer = sum(tally.source_bytes - tally.kept_bytes for tally in tallies)
    normalized = f" Its normalization leaves {abs(fewer):,} {'fewer' if fewer > 0 else 'more'} bytes." * bool(
        fewer
    )
    report.warn(
        "lossy_tokenizer",
        f"the tokenizer is lossy: {exact:,} of {count_of(documents, 'document')} decode exactly. A model "
        "predicts an "
        f"easier text, so its score cannot be compared with a lossless one.{normalized}",
    )
    if claims.manifest and claims.manifest.tokenizer.lossless:
        report.fail("wrong_manifest", "the manifest calls the tokenizer lossless, and it is not.")
    sample = comparison.source.sample()
    bits = estimate_lost_bits(sample, tokenizer.normalize(sample), tokenizer.keeps_positions)
    report.loss = Loss(
        dict(zip(LOSS_KINDS, losses.tolist(), strict=True)), bits / max(sample.size, 1), sample.size
    )


def _miscount_message(tally: Tally, claims: Claims) -> str:
    total = f"{tally.counted_bytes:,} bytes counted for {tally.source_bytes:,}"
    total += _percent(tally.counted_bytes, tally.source_bytes) or "; the errors cancel in the total"
    return (
        f"{tally.miscounted:,} of {count_of(tally.documents, f'{tally.name} document')} are miscounted: "
        f"{total}.{_cause(tally, claims)}"
    )


def _percent(counted: int, true: int) -> str:
    if counted == true or not true:
        return ""
    share = abs(counted / true - 1)
    return f", {f'{share:.1%}' if share >= 0.001 else 'under 0.1%'} too {'many' if counted > true else 'few'}"


def _cause(tally: Tally, claims: Claims) -> str:
    """Name the fault, where the blamed tokens show a known one."""
    if not claims.tokenizer:
        return " With no tokenizer, a normalization that would explain this cannot be checked."
    if claims.tokenizer.defect:
        return f" The cause: {claims.tokenizer.defect}."
    pieces, wrong = claims.tokenizer.vocab, list(tally.blame)
    if not wrong:
        if tally.with_unknowns:
            return " The cause: text outside the vocabulary became <unk>, which counts no bytes."
        transform = tally.other_text and tally.counted_bytes > tally.source_bytes
        return " If the text was transformed first, its markers are counted as text." * bool(transform)
    if len(wrong) > 1 and all(
        claimed == true + 1 and pieces[token].startswith(" ") for token, claimed, true in wrong
    ):
        return " The cause: a leading space is both in base_bytes and added again."
    if all(claimed == 6 and pieces[token].startswith("<0x") for token, claimed, _ in wrong):
        return " The cause: a byte piece is counted as its six-letter name."
    if all(
        (claimed > true and "\\x" in pieces[token]) or pieces[token].startswith("<0x")
        for token, claimed, true in wrong
    ):
        return (
            " The cause: part of a UTF-8 character is counted as more than its own bytes, as U+FFFD would be."
        )
    return ""


def _blame(claims: Claims, tallies: "tuple[Tally, ...] | list[Tally]", report: Report) -> None:
    cases = sum((tally.blame for tally in tallies), Counter())
    worst_first = sorted(cases, key=lambda case: (-abs(case[1] - case[2]) * cases[case], case))
    for token, claimed, true in worst_first[:TOKENS_BLAMED]:
        assert claims.tokenizer
        report.blame.append(
            Blame(token, claims.tokenizer.vocab[token], claimed, true, cases[token, claimed, true])
        )


def _check_unused_entries(claims: Claims, report: Report) -> None:
    if len(claims.wrong_entries):
        report.fail(
            "wrong_table",
            f"the table has the wrong length for {count_of(len(claims.wrong_entries), 'id')}, first for "
            f"{claims.wrong_entries[0]}. These shards' counts are not affected, but other text's would be.",
        )
