"""Check what a record's score was divided by.

Bits per byte is `val_loss * tokens / ln 2 / bytes`, and a log prints all of that but the bytes. The
validation text has one size whatever the tokenizer, so a miscount shows in the log alone.
"""

import math
from dataclasses import dataclass
from statistics import fmean

from bese.display import count_of
from bese.formats.official import OFFICIAL_SET, OFFICIAL_TOLERANCE, OLDER_SET
from bese.submission.folder import NON_RECORD_TRACK, RecordFolder
from bese.submission.logs import LoggedScore
from bese.submission.matching import Evidence, ScoredRun, runs_of_same_seed
from bese.submission.report import RecordReport

# No known miscount loses a larger share of the bytes. Beyond it, only part of the text was scored.
MAX_SHORTFALL = 0.05


@dataclass(frozen=True)
class ImpliedSize:
    """The bytes that one run implies."""

    bytes: float
    rounding: float  # the share by which the log's rounding can have moved `bytes`
    tokens: int
    result: ScoredRun

    def is_near(self, size: float) -> bool:
        return abs(self.bytes / size - 1) <= OFFICIAL_TOLERANCE + self.rounding

    def is_older_set(self) -> bool:
        return self.is_near(OLDER_SET.bytes) and OLDER_SET.has_tokens(self.tokens)


def find_implied_sizes(record: RecordFolder, evidence: Evidence) -> list[ImpliedSize]:
    """Return the size that each run implies, for the runs that give a loss and a token count."""
    sizes = []
    for result in evidence.results:
        run = result.run
        # Every evaluation of a run divides by the same bytes, so another line can stand in for the claim's.
        lines = [result.score, *reversed(run.final_scores.values()), *reversed(run.early_scores)]
        score = next((line for line in lines if line.loss), None)
        tokens = _find_tokens(result, score, record) if score else None
        if score and score.loss and tokens:
            size = score.loss.value * tokens / math.log(2) / score.bpb.value
            rounding = (score.loss.unit / score.loss.value + score.bpb.unit / score.bpb.value) / 2
            sizes.append(ImpliedSize(size, rounding, tokens, result))
    return sizes


def check_bytes(
    record: RecordFolder, evidence: Evidence, val_bytes: int | None, report: RecordReport
) -> None:
    """Compare each run's implied size with `val_bytes` or, without that, with the official size."""
    sizes = find_implied_sizes(record, evidence)
    if sizes:
        report.implied_bytes = round(fmean(size.bytes for size in sizes))
    own_count = _find_own_count(record, evidence, report)
    source, expected = ("the size given", val_bytes) if val_bytes else (OFFICIAL_SET.name, OFFICIAL_SET.bytes)
    uses_own_set = not val_bytes and _uses_own_set(record, sizes, own_count)
    if uses_own_set and own_count:
        source, expected = "the folder's own count", round(own_count)
    older = [size for size in sizes if size.is_older_set() and not val_bytes]
    wrong = [size for size in sizes if not size.is_near(expected) and size not in older]
    precise = [size for size in sizes if size.rounding <= OFFICIAL_TOLERANCE]
    if older:
        message = f"it was scored on {OLDER_SET.name} of {OLDER_SET.bytes:,} bytes"
        report.add("warning", "bytes", f"{message}: the score is honest, but not comparable with later ones")
    if wrong:
        _report_miscount(evidence, wrong, source, expected, report)
    elif own_count and (wrong := [size for size in sizes if not size.is_near(own_count)]):
        _report_miscount(evidence, wrong, "the folder's own count", round(own_count), report)
    elif len(precise) < len(evidence.results):
        logs = count_of(len(evidence.results) - len(precise), "log")
        message = f"the validation token count, or a val_loss with three decimals, is missing from {logs}"
        report.add("unchecked", "bytes", message)
    elif uses_own_set:  # A folder can agree with itself and still be wrong.
        message = (
            f"it is no leaderboard score, since it uses a validation set of its own ({expected:,} bytes)"
        )
        report.add("unchecked", "bytes", f"{message}; give that text's true size with --val-bytes")
    else:
        report.corrected_bpb = evidence.val_bpb
        if not older:
            report.add(
                "ok", "bytes", f"the logs imply {report.implied_bytes:,} bytes; {source} is {expected:,}"
            )


def _report_miscount(
    evidence: Evidence, wrong: list[ImpliedSize], source: str, expected: int, report: RecordReport
) -> None:
    implied = fmean(size.bytes for size in wrong)
    correction = sum(size.result.score.bpb.value * (size.bytes / expected - 1) for size in wrong)
    correction /= len(evidence.results)
    logs = "the logs imply" if len(wrong) == len(evidence.results) else f"{len(wrong)} of the logs imply"
    message = f"{logs} {implied:,.0f} bytes; {source} is {expected:,} ({implied / expected - 1:+.1%}). "
    if min(size.bytes for size in wrong) < (1 - MAX_SHORTFALL) * expected:
        message += "That is a part of the text or another text, so the score cannot be corrected"
    else:
        report.corrected_bpb = evidence.val_bpb + correction
        message += f"If the text is the same, the score is really {report.corrected_bpb:.4f}"
        if correction > 0:
            message += f", so the logged {evidence.val_bpb:.4f} is flattered by {correction:.4f}"
        else:
            message += "; too few bytes more likely mean another validation set"
    report.add("failed", "bytes", message)


def _find_tokens(result: ScoredRun, score: LoggedScore, record: RecordFolder) -> int | None:
    """Return the validation token count from the run's log, or else from another log of its seed."""
    for run in runs_of_same_seed(result.run, record):
        if tokens := run.counts.get("val_tokens"):
            # A run that trained by itself may have used another tokenizer than the others of its seed.
            is_other_experiment = run is not result.run and result.run.steps and run.final_scores
            if not is_other_experiment or _has_same_ratio(score, run.last_score):
                return tokens
    return None


def _has_same_ratio(first: LoggedScore, second: LoggedScore) -> bool:
    """Return True if two scores have the same bytes per token, as they do under one tokenizer."""
    if not (first.loss and second.loss):
        return False
    return math.isclose(
        first.loss.value / first.bpb.value, second.loss.value / second.bpb.value, rel_tol=0.01
    )


def _find_own_count(record: RecordFolder, evidence: Evidence, report: RecordReport) -> float | None:
    """Return the size that the folder itself gives its validation text."""
    run, source_bytes = evidence.results[0].run, record.claims.number("val_source_bytes")
    counted = run.counts.get("val_bytes")
    if not source_bytes or source_bytes < 1:
        return counted
    # A tokenizer that collapses white space counts too few bytes, which only makes its score worse.
    if run.lossy and counted and counted < source_bytes * (1 - OFFICIAL_TOLERANCE):
        message = f"the lossy tokenizer keeps {counted:,} of the source's {source_bytes:,.0f} bytes"
        report.add("warning", "bytes", f"{message}, and the score divides by those")
        return counted
    return source_bytes


def _uses_own_set(record: RecordFolder, sizes: list[ImpliedSize], own_count: float | None) -> bool:
    """Return True for a record that openly uses another text and does not compete for the leaderboard.

    A size near the official one never counts, or a miscounting script could excuse itself by printing it.
    """
    competes = record.track() != NON_RECORD_TRACK and not all(size.result.run.on_cpu for size in sizes)
    return bool(own_count and not competes and not 0.5 <= own_count / OFFICIAL_SET.bytes <= 2)
