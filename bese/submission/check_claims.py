"""Check a record's claims against its logs, and its score against the record to beat."""

from collections import Counter
from statistics import fmean, pstdev, stdev

from bese.display import count_of
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import RecordFolder
from bese.submission.log_lines import Figure
from bese.submission.matching import LARGEST_UNIT, Evidence, agrees
from bese.submission.report import RecordReport, Status
from bese.submission.significance import p_value_of_win

WINNING_MARGIN_NATS = 0.005
WINNING_P_VALUE = 0.01


def check_claims(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    if any(result.run.lossy for result in evidence.results):
        report.add("warning", "lossy", "the logs label the score as coming from a lossy tokenizer")
    if record.claims.file_name is None:
        report.add("unchecked", "claims", f"there is no {SUBMISSION_NAME}")
        return
    _check_listed_seeds(record, evidence, report)
    _check_score(record, evidence, report)
    if evidence.agrees:
        _check_choice_of_runs(record, evidence, report)
        _check_loss_and_spread(record, evidence, report)
    if absent := [key for key in ("author", "name") if not record.claims.fields.get(key)]:
        report.add("warning", "claims", f"{record.claims.file_name} gives no {' or '.join(absent)}")


def _check_score(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    claim, logged = evidence.claim, "no log has a final score"
    if evidence.results:
        logged = f"the mean of {count_of(len(evidence.results), 'log')} is {evidence.val_bpb:.6f}"
    if claim is None:
        report.add("failed", "claims", f"no val_bpb is stated as a number; {logged}")
    elif evidence.agrees:
        if not report.has("failed", "claims"):
            report.add("ok", "claims", f"val_bpb is {claim.value}, and {logged}")
        if record.claims.figure("val_bpb") is None:
            report.add("warning", "claims", "the val_bpb is stated under the key val_loss")
    elif _is_from_before_quantization(record, claim):
        report.add("failed", "claims", f"val_bpb {claim.value} is from before quantization; {logged}")
    else:
        status: Status = "failed" if evidence.results else "unchecked"
        report.add(status, "claims", f"val_bpb is {claim.value}, but {logged}")


def _is_from_before_quantization(record: RecordFolder, claim: Figure) -> bool:
    early = [run.early_scores for run in record.runs if run.early_scores]
    candidates = [[score.bpb] for scores in early for score in scores]
    if early:
        candidates.append([scores[-1].bpb for scores in early])
    return any(agrees(claim, figures) for figures in candidates)


def _check_listed_seeds(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    runs = record.finished_runs
    figures = {score.bpb for run in runs for score in run.final_scores.values()}
    matched = {result.listed: result.run for result in evidence.results}
    for entry in record.claims.listed_seeds:
        own = [run for run in runs if entry.seed is not None and entry.seed in (run.seed, run.named_seed)]
        if entry in matched:
            run = matched[entry]
            if None not in (entry.seed, run.seed) and entry.seed != run.seed:
                report.add(
                    "warning", "claims", f"the run listed as {entry} logs seed {run.seed} ({run.name})"
                )
        elif not own:
            report.add("warning", "claims", f"{entry} is listed, but no finished log names it")
        elif entry.val_bpb and not any(agrees(entry.val_bpb, [figure]) for figure in figures):
            claimed, logged = entry.val_bpb.value, own[0].last_score.bpb.value
            report.add("failed", "claims", f"{entry} claims {claimed}, but its log ends with {logged}")


def _check_choice_of_runs(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    chosen, finished = [result.run for result in evidence.results], record.finished_runs
    if others := [run.name for run in finished if run not in chosen]:
        message = f"the claim does not use {', '.join(others)}"
        if len(chosen) == 1:
            mean = fmean(run.last_score.bpb.value for run in finished)
            message = (
                f"val_bpb is one run's ({chosen[0].name}); the mean of {len(finished)} logs is {mean:.6f}"
            )
        report.add("warning", "claims", message)
    for seed, count in Counter(run.seed for run in chosen).items():
        if seed is not None and count > 1:
            report.add(
                "warning", "claims", f"{count} runs have seed {seed}, and count as one for significance"
            )
    last = [run.last_score.bpb for run in chosen]
    if last != [result.score.bpb for result in evidence.results]:
        mean = fmean(figure.value for figure in last)
        if evidence.claim and not agrees(evidence.claim, last):
            message = f"val_bpb is taken from an earlier line; the logs' last lines give {mean:.6f}"
            report.add("warning", "claims", message)


def _check_loss_and_spread(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    scores = [result.score for result in evidence.results]
    stated, losses = record.claims.figure("val_loss"), [score.loss for score in scores if score.loss]
    if stated and stated != evidence.claim and len(losses) == len(scores) and not agrees(stated, losses):
        mean = fmean(loss.value for loss in losses)
        report.add("warning", "claims", f"val_loss is {stated.value}, but the logs give {mean:.6f}")
    spread, values = record.claims.figure("val_bpb_std"), [score.bpb.value for score in scores]
    if spread and len(values) > 1:
        tolerance = min(spread.unit, LARGEST_UNIT) + max(score.bpb.unit for score in scores)
        if min(abs(spread.value - measure(values)) for measure in (stdev, pstdev)) > tolerance:
            message = f"val_bpb_std is {spread.value}, but the logs give {stdev(values):.6f}"
            report.add("warning", "claims", message)


def check_significance(evidence: Evidence, to_beat: list[float], report: RecordReport) -> None:
    """Test whether the runs beat the scores `to_beat` by the challenge's margin."""
    values = evidence.scores_by_seed()
    ratios = [score.bpb.value / score.loss.value for _, score, _ in evidence.results if score.loss]
    if not ratios:
        report.add("unchecked", "significance", "the margin is in nats, and no log gives a val_loss")
        return
    # Nats per token differ between tokenizers, so compare bits per byte, at this entry's bytes per token.
    margin = WINNING_MARGIN_NATS * fmean(ratios)
    message = (
        f"the score is {fmean(values):.5f} against {fmean(to_beat):.5f}, "
        f"and a win takes {margin:.5f} bits per byte ({WINNING_MARGIN_NATS} nats)"
    )
    if len(values) < 2:
        report.add("failed", "significance", f"{message}; one run cannot show significance")
        return
    report.p_value = p_value_of_win(values, to_beat, margin)
    message += f"; p = {report.p_value:.2g} over {len(values)} runs, and it must be below {WINNING_P_VALUE}"
    report.add("ok" if report.p_value < WINNING_P_VALUE else "failed", "significance", message)
