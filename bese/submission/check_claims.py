"""Check a record's claims against its logs."""

from collections import Counter
from statistics import fmean, pstdev, stdev

from bese.display import count_of
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import RecordFolder
from bese.submission.logs import Figure
from bese.submission.matching import MAX_SLIP, MAX_UNIT, Evidence, agrees
from bese.submission.report import RecordReport, Status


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
        report.add("unchecked", "claims", f"no val_bpb was found in {record.claims.file_name}; {logged}")
    elif evidence.agrees:
        if evidence.slips:
            report.add("warning", "claims", f"val_bpb is {_describe_slip(claim, evidence.val_bpb)}")
        elif not report.has("failed", "claims"):
            report.add("ok", "claims", f"val_bpb is {claim.value}, and {logged}")
        if evidence.key != "val_bpb":
            report.add("warning", "claims", f"the val_bpb is stated under the key {evidence.key}")
    elif _is_from_before_quantization(record, claim):
        report.add("failed", "claims", f"val_bpb {claim.value} is from before quantization; {logged}")
    else:
        status: Status = "failed" if evidence.results else "unchecked"
        report.add(status, "claims", f"val_bpb is {claim.value}, but {logged}")


def _describe_slip(claim: Figure, logged: float) -> str:
    gap = claim.value - logged
    return f"{claim.value:.8f}, but the logs give {logged:.8f}: a slip of {gap:+.8f}"


def _is_from_before_quantization(record: RecordFolder, claim: Figure) -> bool:
    early = [run.early_scores for run in record.runs if run.early_scores]
    candidates = [[score.bpb] for scores in early for score in scores]
    if early:
        candidates.append([scores[-1].bpb for scores in early])
    return any(agrees(claim, figures) for figures in candidates)


def _check_listed_seeds(record: RecordFolder, evidence: Evidence, report: RecordReport) -> None:
    runs = record.finished_runs
    figures = {score.bpb for run in runs for score in run.final_scores.values()}
    matched = {result.listed: result for result in evidence.results}
    for entry in record.claims.listed_seeds:
        own = [run for run in runs if entry.seed is not None and entry.seed in (run.seed, run.named_seed)]
        if entry in matched:
            run, score, _ = matched[entry]
            if entry.val_bpb and not agrees(entry.val_bpb, [score.bpb]):
                report.add(
                    "warning", "claims", f"{entry} claims {_describe_slip(entry.val_bpb, score.bpb.value)}"
                )
            if None not in (entry.seed, run.seed) and entry.seed != run.seed:
                report.add(
                    "warning", "claims", f"the run listed as {entry} logs seed {run.seed} ({run.name})"
                )
        elif not own:
            report.add("warning", "claims", f"{entry} is listed, but no finished log names it")
        elif entry.val_bpb and not any(agrees(entry.val_bpb, [figure], MAX_SLIP) for figure in figures):
            claimed, logged = entry.val_bpb.value, own[0].last_score.bpb.value
            status: Status = "failed" if entry.is_sure else "warning"
            report.add(status, "claims", f"{entry} claims {claimed}, but its log ends with {logged}")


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
    is_evaluation = all(run.last_score.loss for run in chosen)  # A closing summary repeats scores alone.
    if is_evaluation and last != [result.score.bpb for result in evidence.results]:
        mean = fmean(figure.value for figure in last)
        if evidence.claim and not agrees(evidence.claim, last, MAX_SLIP):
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
        tolerance = min(spread.unit, MAX_UNIT) + max(score.bpb.unit for score in scores)
        if min(abs(spread.value - measure(values)) for measure in (stdev, pstdev)) > tolerance:
            message = f"val_bpb_std is {spread.value}, but the logs give {stdev(values):.6f}"
            report.add("warning", "claims", message)
