"""The checks on a record's score: what is claimed, what it was divided by, and whether it wins."""

from statistics import fmean, pstdev, stdev

from bese.submission.folder import SUBMISSION_NAME, RecordFolder, agrees, claimed_seeds
from bese.submission.logs import rounding_error
from bese.submission.report import RecordReport
from bese.submission.significance import p_value_of_win

WINNING_MARGIN_NATS = 0.005
WINNING_P_VALUE = 0.01
BYTE_TOLERANCE = 0.001  # room for rounded logs and a dropped last window; known miscounts start at 4%


def check_claims(record: RecordFolder, report: RecordReport) -> None:
    if any(log.lossy for log in record.logs):
        report.add("warning", "lossy", "the logs label the score as coming from a lossy tokenizer")
    if record.submission is None:
        report.add("unchecked", "claims", f"there is no {SUBMISSION_NAME}")
        return
    scores = record.headline_scores()
    if scores != [log.last_score for log in record.logs] and not agrees(
        record.claim("val_bpb") or 0, [log.last_score for log in record.logs]
    ):
        report.add("warning", "claims", "val_bpb is taken from an earlier line than the logs' last score")
    for key in "val_bpb", "val_loss":
        _check_mean(record, key, report)
    if absent := [key for key in ("author", "name") if not record.submission.get(key)]:
        report.add("warning", "claims", f"{SUBMISSION_NAME} gives no {' or '.join(absent)}")

    if (spread := record.claim("val_bpb_std")) is not None and len(scores) > 1:
        values = [score.val_bpb for score in scores]
        room = rounding_error(repr(spread)) + 2 * scores[0].rounding if spread else 0
        if min(abs(spread - measure(values)) for measure in (stdev, pstdev)) > room:
            report.add("warning", "claims", f"val_bpb_std is {spread}, but the logs give {stdev(values):.6f}")

    by_seed = {log.counts.get("seed"): log for log in record.logs}
    for seed, claimed in claimed_seeds(record.submission).items():
        if seed not in by_seed:
            report.add("warning", "claims", f"seed {seed} is listed, but no finished log names it")
        elif claimed and not any(agrees(claimed, [score]) for score in by_seed[seed].final_scores.values()):
            logged = by_seed[seed].last_score.val_bpb
            report.add("failed", "claims", f"seed {seed} claims {claimed}, but its log ends with {logged}")


def _check_mean(record: RecordFolder, key: str, report: RecordReport) -> None:
    claimed, scores = record.claim(key), record.headline_scores()
    logged = f"the mean of {len(scores)} log(s) is {fmean(getattr(score, key) for score in scores):.6f}"
    unquantized = [log.unquantized for log in record.logs if log.unquantized]
    if claimed is None:
        report.add("failed" if key == "val_bpb" else "unchecked", "claims", f"no {key} is stated; {logged}")
    elif agrees(claimed, scores, key):
        report.add("ok", "claims", f"{key} is {claimed}, and {logged}")
    elif any(agrees(claimed, [score], key) for score in scores):
        report.add("warning", "claims", f"{key} {claimed} is one run's; {logged}")
    elif unquantized and agrees(claimed, unquantized, key):
        report.add("failed", "claims", f"{key} {claimed} is from before quantization; {logged}")
    else:
        report.add("failed", "claims", f"{key} is {claimed}, but {logged}")


def _implied_bytes(record: RecordFolder) -> list[float]:
    sizes = (
        log.implied_bytes(score) for log, score in zip(record.logs, record.headline_scores(), strict=True)
    )
    return [size for size in sizes if size]


def check_implied_bytes(
    record: RecordFolder, rival: RecordFolder | float | None, val_bytes: int | None, report: RecordReport
) -> None:
    """The validation text has one size whatever the tokenizer, so a miscount shows in the logs alone."""
    implied = _implied_bytes(record)
    if not implied:
        report.add("unchecked", "bytes", "no log gives the number of validation tokens")
        return
    report.implied_bytes = size = round(fmean(implied))
    if max(implied) > min(implied) * (1 + BYTE_TOLERANCE):
        report.add("failed", "bytes", f"the logs imply from {min(implied):,.0f} to {max(implied):,.0f} bytes")
    rival_sizes = _implied_bytes(rival) if isinstance(rival, RecordFolder) else []
    references = {
        "the size given": val_bytes,
        "what the other record's logs imply": fmean(rival_sizes) if rival_sizes else None,
        "the folder's own count": record.claim("val_source_bytes") or record.logs[0].counts.get("val_bytes"),
    }
    for source, expected in references.items():
        if not expected:
            continue
        excess = size / expected - 1
        message = f"the logs imply {size:,} bytes; {source} is {expected:,.0f}"
        if abs(excess) <= BYTE_TOLERANCE:
            report.add("ok", "bytes", message)
        else:
            corrected = (report.val_bpb or 0) * size / expected
            message += f" ({excess:+.1%}). If the text is the same, the score is really {corrected:.4f}"
            report.add("failed", "bytes", message)
    if not (val_bytes or rival_sizes):  # a folder can agree with itself and still be wrong
        report.add(
            "unchecked", "bytes", f"the logs imply {size:,} bytes; compare with --val-bytes or --against"
        )


def check_significance(
    record: RecordFolder, rival: RecordFolder | float | None, report: RecordReport
) -> None:
    if rival is None:
        report.add("unchecked", "significance", "name the record to beat with --against")
        return
    if isinstance(rival, RecordFolder):
        to_beat = [score.val_bpb for score in rival.headline_scores()] or [rival.claim("val_bpb") or 0]
    else:
        to_beat = [rival]
    scores = record.headline_scores()
    values = [score.val_bpb for score in scores]
    # Nats per token differ between tokenizers, so compare bits per byte, at this entry's bytes per token.
    margin = WINNING_MARGIN_NATS * fmean(values) / fmean(score.val_loss for score in scores)
    message = (
        f"{fmean(values):.5f} against {fmean(to_beat):.5f}, "
        f"where a win takes {margin:.5f} bits per byte ({WINNING_MARGIN_NATS} nats)"
    )
    if len(values) < 2:
        report.add("failed", "significance", f"{message}; one run cannot show significance")
        return
    report.p_value = p_value_of_win(values, to_beat, margin)
    message += f"; p = {report.p_value:.2g} over {len(values)} runs, and it must be below {WINNING_P_VALUE}"
    report.add("ok" if report.p_value < WINNING_P_VALUE else "failed", "significance", message)
