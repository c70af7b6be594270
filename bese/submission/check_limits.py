"""Check a record against the challenge's caps on size and time."""

import itertools
import lzma
from collections.abc import Callable

from bese.display import count_of
from bese.formats.files import read_file
from bese.formats.run import SIZE_CAP_BYTES
from bese.submission.folder import NON_RECORD_TRACK, RecordFolder
from bese.submission.logs import LoggedRun
from bese.submission.matching import runs_of_same_seed
from bese.submission.report import RecordReport

TIME_CAP_SECONDS = 600
RECORD_GPUS = 8
# The challenge's script stops a step or two after the clock passes the cap, and such runs were accepted.
LATE_STEPS = 2
USUAL_STEP_SECONDS = 0.25  # for a log that does not say how long its steps took
# Entrants minify their code before they compress it. LZMA alone comes within this factor of that.
MINIFYING_GAIN = 1.25


def check_size(record: RecordFolder, runs: list[LoggedRun], report: RecordReport) -> None:
    shipped = sum(path.stat().st_size for path in record.code_files)
    sized = _find_logs_with(lambda run: run.model_bytes(shipped), runs, record)
    unsized = len(runs) - len(sized)
    codes = _count_code(record, sized, shipped, report)
    parts = [(code, run.model_bytes(shipped) or 0) for code, run in zip(codes, sized, strict=True)]
    models = [path.stat().st_size for path in record.path.glob("*.ptz") if path.is_file()]
    parts += [(max(codes, default=shipped), model) for model in models]
    if not parts:
        _check_stated_size(record, shipped, report)
        return
    code, model = max(parts, key=sum)
    report.bytes_total = total = code + model
    message = (
        f"{code:,} bytes of code + {model:,} of the largest model = {total:,}, "
        f"{abs(SIZE_CAP_BYTES - total):,} {'over' if total > SIZE_CAP_BYTES else 'under'} the cap"
    )
    if total > SIZE_CAP_BYTES:
        report.add("failed", "size", message)
    elif not record.code_files:
        report.add("unchecked", "size", f"there is no script to count; the largest model has {model:,} bytes")
    elif unsized and not models:
        logs = count_of(unsized, "log")
        report.add("unchecked", "size", f"the model's size is missing from {logs}; in the others, {message}")
    else:
        report.add("ok", "size", message)
    if record.code_files:
        _check_bookkeeping(record, sized, parts, report)


def _find_logs_with(
    figure: Callable[[LoggedRun], object], runs: list[LoggedRun], record: RecordFolder
) -> list[LoggedRun]:
    """Return, for each run, the nearest run of its seed whose log gives `figure`, if there is one."""
    found = []
    for run in runs:
        found += [other for other in runs_of_same_seed(run, record) if figure(other)][:1]
    return found


def _count_code(record: RecordFolder, runs: list[LoggedRun], shipped: int, report: RecordReport) -> list[int]:
    """Return each run's code size: as shipped, or compressed if its log states a believable figure."""
    stated = [min(run.counts.get("compressed_code_bytes", shipped), shipped) for run in runs]
    if all(size == shipped for size in stated) or shipped > SIZE_CAP_BYTES:
        return [shipped] * len(runs)
    lzma_bytes = len(lzma.compress(b"".join(read_file(path, "script") for path in record.code_files)))
    codes = [size if lzma_bytes <= MINIFYING_GAIN * size else shipped for size in stated]
    facts = f"the code has {shipped:,} bytes as shipped, and {lzma_bytes:,} under LZMA"
    if codes == stated:
        report.add("warning", "size", f"{facts}; the logs' compressed size of {max(codes):,} is counted")
    else:
        report.add(
            "warning", "size", f"{facts}; a log's compressed size of {min(stated):,} is not believable"
        )
    return codes


def _check_stated_size(record: RecordFolder, shipped: int, report: RecordReport) -> None:
    """Check the JSON's own total, when no log gives a size. It can fail the record, but cannot pass it."""
    stated_total, stated_code = record.claims.number("bytes_total"), record.claims.number("bytes_code")
    if not stated_total:
        report.add("unchecked", "size", "no log gives the compressed model's size")
        return
    total = int(stated_total)
    if stated_code and shipped:
        total += shipped - int(stated_code)
    report.bytes_total = total
    message = (
        f"no log gives the compressed model's size; by {record.claims.file_name}, the total is {total:,}"
    )
    if stated_total > SIZE_CAP_BYTES or (total > SIZE_CAP_BYTES and shipped):
        report.add("failed", "size", f"{message}, and the cap is {SIZE_CAP_BYTES:,}")
    else:
        report.add("unchecked", "size", message)


def _check_bookkeeping(
    record: RecordFolder, runs: list[LoggedRun], parts: list[tuple[int, int]], report: RecordReport
) -> None:
    sizes = [path.stat().st_size for path in record.code_files]
    shipped, totals = sum(sizes), [code + model for code, model in parts]
    stated_code, stated_total = record.claims.number("bytes_code"), record.claims.number("bytes_total")
    if stated_code not in (None, shipped, *(code for code, _ in parts)):
        report.add(
            "warning", "size", f"bytes_code is {stated_code:,.0f}, but the code shipped is {shipped:,}"
        )
    elif stated_total is not None and not min(totals) <= stated_total <= max(totals):
        report.add(
            "warning", "size", f"bytes_total is {stated_total:,.0f}, but the files make {max(totals):,}"
        )
    if others := {run.counts.get("code_bytes", shipped) for run in runs} - {shipped, sizes[0]}:
        message = f"a log comes from code of {max(others):,} bytes, not from the code shipped"
        report.add("warning", "size", message)


def check_time(record: RecordFolder, runs: list[LoggedRun], report: RecordReport) -> None:
    timed = _find_logs_with(lambda run: run.train_seconds, runs, record)
    training = {run: run.train_seconds.value for run in timed if run.train_seconds}
    evaluation = {run: seconds for run in runs if (seconds := run.longest_eval_seconds())}
    report.train_seconds = max(training.values(), default=None)
    report.eval_seconds = max(evaluation.values(), default=None)
    if record.track() == NON_RECORD_TRACK:
        report.add("ok", "time", "the non-record track has no time cap")
        return
    if record.track() is None:
        report.add("warning", "time", "no track is named, so the 10-minute track's caps apply")

    late = [run for run in training if _trains_too_long(run)]
    on_fewer_gpus = [run for run in late if run.counts.get("ranks", RECORD_GPUS) < RECORD_GPUS]
    if failing := {run: training[run] for run in late if run not in on_fewer_gpus}:
        report.add("failed", "time", _describe_longest("training", failing))
    if max(evaluation.values(), default=0) > TIME_CAP_SECONDS:
        report.add("failed", "time", _describe_longest("evaluation", evaluation))
    if not report.has("failed", "time"):
        timings = {"training": training, "evaluation": evaluation}
        facts = [_describe_longest(phase, seconds) for phase, seconds in timings.items() if seconds]
        gaps = []
        if len(timed) < len(runs):
            gaps.append("training time is not in every log")
        if len(evaluation) < len(runs):
            gaps.append("evaluation time is not in every log")
        if on_fewer_gpus:
            gaps.append(f"a run on fewer GPUs does not show the time on {RECORD_GPUS}")
        if any(run.counts.get("ranks", 0) > RECORD_GPUS for run in [*runs, *training]):
            gaps.append(f"a run on more GPUs does not show the time on {RECORD_GPUS}")
        if any(run.starts_trained for run in training):
            gaps.append("a run started from trained weights, and its clock leaves out that training")
        report.add("unchecked" if gaps else "ok", "time", "; ".join(gaps + facts))
    for run in runs:
        if max(run.eval_seconds.values(), default=0) <= TIME_CAP_SECONDS < _summed_evaluations(run):
            report.add("warning", "time", f"the evaluations in {run.name} pass the cap when added up")
    for ranks in sorted({run.counts.get("ranks", RECORD_GPUS) for run in [*runs, *training]} - {RECORD_GPUS}):
        report.add(
            "warning", "time", f"a run had {count_of(ranks, 'rank')}; the caps are for {RECORD_GPUS} H100s"
        )


def _trains_too_long(run: LoggedRun) -> bool:
    assert run.train_seconds
    grace = LATE_STEPS * (run.average_step_seconds() or USUAL_STEP_SECONDS)
    return run.train_seconds.value - run.train_seconds.unit / 2 > TIME_CAP_SECONDS + grace


def _summed_evaluations(run: LoggedRun) -> float:
    """Add up a run's evaluations. Scripts print some twice, so times within a second count once."""
    times = sorted(run.eval_seconds.values())
    distinct = [time for time, following in itertools.pairwise(times) if following - time > 1]
    return sum(distinct + times[-1:])


def _describe_longest(phase: str, seconds: dict[LoggedRun, float]) -> str:
    run = max(seconds, key=lambda run: (seconds[run], run.name))
    return f"the longest {phase} took {seconds[run]:,.1f} s of {TIME_CAP_SECONDS} ({run.name})"
