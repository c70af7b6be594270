"""Test whether a record beats another by the challenge's margin, with a one-sided t-test.

A win is certified only if the two scores measure the same thing, and all that it rests on was checked.
"""

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, variance

from bese.arguments import check_type
from bese.errors import InputError
from bese.formats.official import OFFICIAL_SET, OLDER_SET
from bese.submission.check_bytes import ImpliedSize, check_bytes, find_implied_sizes
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import RecordFolder, holds_records, read_record_folder
from bese.submission.matching import Evidence, find_evidence
from bese.submission.report import RecordReport
from bese.t_test import t_upper_tail

WINNING_MARGIN_NATS = 0.005
WINNING_P_VALUE = 0.01


@dataclass(frozen=True)
class Rival:
    """The record to beat."""

    scores: list[float]  # one for each seed
    record: RecordFolder | None = None  # None for a bare score


def read_rival(against: str | os.PathLike | float | None) -> Rival | None:
    if against is None:
        return None
    check_type("against", against, str | os.PathLike | numbers.Real, "a record's folder or a val_bpb")
    path = Path(against if isinstance(against, os.PathLike) else str(against))
    if not path.is_dir() and (score := _parse_score(str(against))):
        return Rival([score])
    if not path.is_dir() or holds_records(path):
        raise InputError(
            f"{path}: this is neither one record's folder nor a score such as 1.0611. "
            "Give one of those to compare against."
        )
    record = read_record_folder(path)
    evidence = find_evidence(record)
    if evidence.results:
        return Rival(evidence.scores_by_seed(), record)
    if evidence.claim:
        return Rival([evidence.claim.value], record)
    raise InputError(f"{path}: neither a log nor {SUBMISSION_NAME} gives a score. Give its val_bpb.")


def _parse_score(text: str) -> float | None:
    try:
        score = float(text)
    except ValueError:
        return None
    return score if 0 < score < math.inf else None


def check_significance(
    record: RecordFolder, evidence: Evidence, rival: Rival, val_bytes: int | None, report: RecordReport
) -> None:
    """Judge the win. The other checks must be in `report` already."""
    if cause := _why_incomparable(record, evidence, rival, val_bytes, report):
        report.add("unchecked", "significance", cause)
        return
    values = evidence.scores_by_seed()
    # Nats per token differ between tokenizers, so compare bits per byte, at this entry's bytes per token.
    sizes = find_implied_sizes(record, evidence)
    margin = WINNING_MARGIN_NATS / math.log(2) * fmean(size.tokens / size.bytes for size in sizes)
    message = (
        f"the score is {fmean(values):.5f} against {fmean(rival.scores):.5f}, "
        f"and a win takes {margin:.5f} bits per byte ({WINNING_MARGIN_NATS} nats)"
    )
    if len(values) < 2:
        report.add("failed", "significance", f"{message}; one run cannot show significance")
        return
    p_value = p_value_of_win(values, rival.scores, margin)
    message += f"; p = {p_value:.2g} over {len(values)} runs, and it must be below {WINNING_P_VALUE}"
    doubts = [*report.faults(), *report.gaps(), *(["leak"] if report.has("warning", "leak") else [])]
    if _is_lossier(evidence, rival):
        report.add("unchecked", "significance", f"a lossy tokenizer's score leaves out bits; {message}")
    elif doubts and p_value < WINNING_P_VALUE:
        report.add("unchecked", "significance", f"first settle {', '.join(doubts)}; {message}")
    else:
        report.p_value = p_value
        report.add("ok" if p_value < WINNING_P_VALUE else "failed", "significance", message)


def _is_lossier(evidence: Evidence, rival: Rival) -> bool:
    """Return True if a run's tokenizer is lossy, and not the one that all the rival's runs used."""
    theirs = {run.label for run, *_ in find_evidence(rival.record).results} if rival.record else set()
    return any(run.lossy and theirs != {run.label} for run, *_ in evidence.results)


def _why_incomparable(
    record: RecordFolder, evidence: Evidence, rival: Rival, val_bytes: int | None, report: RecordReport
) -> str | None:
    """Return why the two scores may divide by different sizes, or None if they do not."""
    if rival.record:
        theirs, their_report = find_evidence(rival.record), RecordReport()
        sizes, rival_sizes = find_implied_sizes(record, evidence), find_implied_sizes(rival.record, theirs)
        if not _check_same_text(sizes, rival.record, rival_sizes, report):
            return "scores that divide by different sizes cannot be compared"
        if theirs.results:
            check_bytes(rival.record, theirs, val_bytes, their_report)
        if report.corrected_bpb and (not their_report.corrected_bpb or their_report.faults()):
            return "the other record's byte count is not confirmed; to take its word, give its val_bpb"
    elif report.corrected_bpb and not (report.has("ok", "bytes") or report.has("failed", "bytes")):
        return f"a score on {OLDER_SET.name} compares only with a record on that set; give its folder"
    if not report.corrected_bpb or report.has("failed", "bytes"):
        return "the score's byte count is not confirmed, so it cannot be compared"
    return None


def _check_same_text(
    sizes: list[ImpliedSize], rival: RecordFolder, rival_sizes: list[ImpliedSize], report: RecordReport
) -> bool:
    """Return False, and say which record is the odd one, if the two scores divide by different sizes."""
    if not (sizes and rival_sizes):
        return True
    ours, theirs = fmean(size.bytes for size in sizes), fmean(size.bytes for size in rival_sizes)
    both_official = OFFICIAL_SET.has_bytes(ours) and OFFICIAL_SET.has_bytes(theirs)
    if both_official or all(size.is_near(theirs) for size in sizes):
        return True
    figures = f"this record's logs imply {ours:,.0f} bytes, and the other record's logs {theirs:,.0f}"
    # A record can be on the official set and still be unchecked, if only some of its logs give a loss.
    is_right = not report.has("failed", "bytes") and (
        report.has("ok", "bytes") or OFFICIAL_SET.has_bytes(ours)
    )
    if is_right:
        odd_one = f"the other record, {rival.path.resolve().name}, {_describe_mismatch(rival_sizes, ours)}"
    elif OFFICIAL_SET.has_bytes(theirs):
        odd_one = f"this record {_describe_mismatch(sizes, theirs)}"
    else:
        odd_one = "neither record is on the official validation set"
    is_honest = is_right or all(size.is_older_set() for size in sizes)
    report.add("warning" if is_honest else "failed", "bytes", f"{odd_one}: {figures}")
    return False


def _describe_mismatch(sizes: list[ImpliedSize], expected: float) -> str:
    if all(size.is_older_set() for size in sizes):
        return f"is on {OLDER_SET.name}"
    excess = fmean(size.bytes for size in sizes) / expected - 1
    return f"is on another validation set, or miscounts its bytes ({excess:+.1%})"


def p_value_of_win(scores: list[float], rival: list[float], margin: float) -> float:
    """Return the p-value for "`scores` is lower than `rival` by more than `margin`".

    This is Welch's test, or the one-sample test if the rival is one figure. It needs two scores or more.
    """
    samples = [sample for sample in (scores, rival) if len(sample) > 1]
    squared_errors = [variance(sample) / len(sample) for sample in samples]
    lead = fmean(rival) - fmean(scores) - margin
    if not any(squared_errors):
        return 0.0 if lead > 0 else 1.0
    shares = [error / sum(squared_errors) for error in squared_errors]
    degrees = 1 / sum(share**2 / (len(sample) - 1) for share, sample in zip(shares, samples, strict=True))
    return t_upper_tail(lead / math.sqrt(sum(squared_errors)), degrees)
