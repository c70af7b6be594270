"""Check a record folder against the challenge's rules and against its own logs."""

import os
import re
from pathlib import Path
from statistics import fmean

from bese.bundler.packed import is_packed
from bese.errors import InputError
from bese.formats.files import read_file
from bese.formats.run import SCRIPT_NAME, SIZE_CAP_BYTES
from bese.submission.check_scores import check_claims, check_implied_bytes, check_significance
from bese.submission.folder import OPEN_TRACK, SUBMISSION_NAME, RecordFolder, as_number, read_record_folder
from bese.submission.report import RecordReport

TIME_CAP_SECONDS = 600
RECORD_GPUS = 8
SELF_UNPACKING = re.compile(rb"\b(b85decode|a85decode|b64decode)\b")


def check_record(
    folder: str | os.PathLike,
    *,
    against: str | os.PathLike | float | None = None,
    val_bytes: int | None = None,
) -> RecordReport:
    """`against` is the record to beat, as a folder or a val_bpb; `val_bytes` the validation text's size."""
    record = read_record_folder(Path(folder))
    rival = None if against is None else _read_rival(against)
    report = RecordReport(runs=len(record.logs))
    _check_files(record, report)
    _check_size(record, report)
    if record.logs:
        report.val_bpb = fmean(score.val_bpb for score in record.headline_scores())
        _check_times(record, report)
        check_claims(record, report)
        check_implied_bytes(record, rival, val_bytes, report)
        check_significance(record, rival, report)
    else:
        for code in "time", "claims", "bytes", "significance":
            report.add("unchecked", code, "there is no finished log")
    return report


def _read_rival(against: str | os.PathLike | float) -> RecordFolder | float:
    if (score := as_number(against)) is not None and score > 0 and not Path(str(against)).is_dir():
        return score
    rival = read_record_folder(Path(str(against)))
    if not rival.logs and not rival.claim("val_bpb"):
        raise InputError(f"{against}: neither a log nor {SUBMISSION_NAME} gives a score. Give its val_bpb.")
    return rival


def _check_files(record: RecordFolder, report: RecordReport) -> None:
    present = {
        "README.md": any(path.name.lower() == "readme.md" for path in record.path.iterdir()),
        SUBMISSION_NAME: record.submission is not None,
        "a training script": bool(record.code_files),
        "a log with a final score": bool(record.logs),
    }
    if missing := [name for name, there in present.items() if not there]:
        report.add("failed", "files", f"missing: {', '.join(missing)}")
    else:
        report.add("ok", "files", f"README.md, {SUBMISSION_NAME}, a script and {len(record.logs)} log(s)")
    for reason in record.set_aside:
        report.add("warning", "files", f"not counted: {reason}")
    if record.code_files:
        script = record.code_files[0]
        if script.name != SCRIPT_NAME:
            report.add("warning", "files", f"there is no {SCRIPT_NAME}; took {script.name} for it")
        source = read_file(script, "script")
        if SELF_UNPACKING.search(source) and b"exec" in source and not is_packed(source):
            report.add("warning", "files", f"{script.name} unpacks itself; its size is counted as shipped")


def _check_size(record: RecordFolder, report: RecordReport) -> None:
    stated_code, stated_total = record.claim("bytes_code"), record.claim("bytes_total")
    models = [size for log in record.logs if (size := log.model_bytes())]
    models += [path.stat().st_size for path in record.path.glob("*.ptz")]
    if not models and stated_total and stated_code:
        report.add("warning", "size", f"no log gives the model's size; took {SUBMISSION_NAME}'s word for it")
        models = [int(stated_total - stated_code)]
    if not (models and record.code_files):
        if stated_total and stated_total > SIZE_CAP_BYTES:
            report.add("failed", "size", f"bytes_total is {stated_total:,.0f}, over {SIZE_CAP_BYTES:,}")
        else:
            report.add("unchecked", "size", "it takes the script, and the compressed model's size in a log")
        return
    code = sum(path.stat().st_size for path in record.code_files)
    report.bytes_total = total = code + max(models)
    fits = total <= SIZE_CAP_BYTES
    report.add(
        "ok" if fits else "failed",
        "size",
        f"{code:,} bytes of code + {max(models):,} of the largest model = {total:,}, "
        f"{abs(SIZE_CAP_BYTES - total):,} {'under' if fits else 'over'} the cap",
    )
    if stated_code not in (None, code):
        report.add("warning", "size", f"bytes_code is {stated_code:,.0f}, but the code shipped is {code:,}")
    elif stated_total is not None and not code + min(models) <= stated_total <= total:
        report.add("warning", "size", f"bytes_total is {stated_total:,.0f}, but the files make {total:,}")
    if others := {log.counts.get("code_bytes", code) for log in record.logs} - {code}:
        report.add(
            "warning", "size", f"a log comes from code of {max(others):,} bytes, not from the code shipped"
        )


def _check_times(record: RecordFolder, report: RecordReport) -> None:
    if record.track() == OPEN_TRACK:
        report.add("ok", "time", "the non-record track has no time cap")
        return
    if record.track() is None:
        report.add("warning", "time", "no track is named; applied the 10-minute track's caps")
    # The challenge's script stops after the step that crosses the cap, so one step over is within the rules.
    training = [(log.train_seconds, log.step_seconds, log.name) for log in record.logs if log.train_seconds]
    evaluation = [(max(log.eval_seconds.values()), 0.0, log.name) for log in record.logs if log.eval_seconds]
    for phase, timings in ("training", training), ("evaluation", evaluation):
        if len(timings) < len(record.logs):
            report.add("unchecked", "time", f"{len(record.logs) - len(timings)} log(s) give no {phase} time")
        if timings:
            seconds, grace, name = max(timings, key=lambda timing: timing[0] - timing[1])
            in_time = seconds - grace <= TIME_CAP_SECONDS
            message = f"the longest {phase} took {seconds:,.1f} s of {TIME_CAP_SECONDS} ({name})"
            report.add("ok" if in_time else "failed", "time", message)
    for log in record.logs:
        if max(log.eval_seconds.values(), default=0) <= TIME_CAP_SECONDS < sum(log.eval_seconds.values()):
            report.add("warning", "time", f"the evaluations in {log.name} pass the cap when added up")
    if ranks := {log.counts.get("ranks", RECORD_GPUS) for log in record.logs} - {RECORD_GPUS}:
        report.add("warning", "time", f"a run had {max(ranks)} rank(s); the caps are for {RECORD_GPUS} H100s")
