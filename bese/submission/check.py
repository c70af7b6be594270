"""Check a record folder against the challenge's rules and against its own logs.

A check fails when the claim is wrong or a rule is broken. Sloppy bookkeeping is a warning. What the folder
gives no evidence for is unchecked, and is never listed as passed.
"""

import math
import numbers
import os
import re
from dataclasses import dataclass
from pathlib import Path

from bese.arguments import as_path, check_type
from bese.bundler.packed import SOURCE_NAME, is_packed, is_source_of, packed_version
from bese.bundler.source import OPENING
from bese.display import count_of
from bese.errors import InputError, check_count
from bese.formats.files import read_file
from bese.formats.run import SCRIPT_NAME
from bese.submission.check_bytes import check_bytes, check_same_text, find_implied_sizes
from bese.submission.check_claims import check_claims, check_significance
from bese.submission.check_limits import check_size, check_time
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import LOG_SUFFIXES, RecordFolder, holds_records, read_record_folder
from bese.submission.matching import Evidence, find_evidence
from bese.submission.report import RecordReport

SELF_UNPACKING = re.compile(rb"\b(b85decode|a85decode|b64decode)\b")


@dataclass(frozen=True)
class Rival:
    """The record to beat."""

    scores: list[float]  # one for each seed
    record: RecordFolder | None = None  # None for a bare score


def check_record(
    folder: str | os.PathLike,
    *,
    against: str | os.PathLike | float | None = None,
    val_bytes: int | None = None,
) -> RecordReport:
    """Check one record. Nothing in its folder is run.

    `against` is the record to beat, as a folder or a val_bpb. `val_bytes` is the size of the validation
    text, if that is not the challenge's.
    """
    check_count("val_bytes", val_bytes, least=1)
    path = as_path("folder", folder)
    if holds_records(path):
        raise InputError(f"{path}: it is a folder of records. Give one of them, or call check_records.")
    return check_folder(read_record_folder(path), read_rival(against), val_bytes)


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


def check_folder(record: RecordFolder, rival: Rival | None, val_bytes: int | None) -> RecordReport:
    """Run every check on a folder that has been read."""
    evidence = find_evidence(record)
    runs = [result.run for result in evidence.results]
    report = RecordReport(runs=len(runs), seeds=len(evidence.scores_by_seed()))
    report.claimed_bpb = evidence.claim.value if evidence.claim else None
    _check_files(record, report)
    _check_source(record, report)
    check_size(record, runs or record.runs, report)
    if not runs:
        check_claims(record, evidence, report)
        for code in "time", "bytes", "significance":
            report.add("unchecked", code, "there is no finished log")
        return report
    report.val_bpb = evidence.val_bpb
    check_time(record, runs, report)
    check_claims(record, evidence, report)
    check_bytes(record, evidence, val_bytes, report)
    _check_against_rival(record, evidence, rival, report)
    return report


def _check_files(record: RecordFolder, report: RecordReport) -> None:
    submission, finished = record.claims.file_name, record.finished_runs
    present = {
        "README.md": any(path.name.lower() == "readme.md" for path in record.path.iterdir()),
        SUBMISSION_NAME: submission is not None,
        "a training script": bool(record.code_files),
        f"a log with a final score (a val_bpb: line in a {'/'.join(LOG_SUFFIXES)} file)": bool(finished),
    }
    if missing := [name for name, there in present.items() if not there]:
        report.add("failed", "files", f"the folder lacks {', '.join(missing)}")
    else:
        logs = count_of(len(finished), "finished log")
        report.add("ok", "files", f"the folder has README.md, {submission}, a script and {logs}")
    if submission not in (None, SUBMISSION_NAME):
        report.add("warning", "files", f"there is no {SUBMISSION_NAME}, so {submission} is read instead")
    if record.code_files and record.code_files[0] != record.path / SCRIPT_NAME:
        script = record.code_files[0].relative_to(record.path)
        report.add("warning", "files", f"there is no {SCRIPT_NAME}, so {script} is read instead")
    finished_files = {run.file_name for run in finished}  # A resumed run's log also holds its earlier start.
    unfinished = [
        f"{run.name} has no final score" for run in record.runs if run.file_name not in finished_files
    ]
    for reason in record.copies + unfinished:
        report.add("warning", "files", f"{reason}, so it is not counted")


def _check_source(record: RecordFolder, report: RecordReport) -> None:
    """Confirm that the readable source beside a script that bese packed is the same program."""
    if not record.code_files:
        return
    name, script = record.code_files[0].name, read_file(record.code_files[0], "script")
    source_path = record.code_files[0].with_name(SOURCE_NAME)
    source = read_file(source_path, "source") if source_path.is_file() else None
    if not is_packed(script):
        if source and source != script and source.startswith(OPENING.partition("\n")[0].encode()):
            report.add("failed", "source", f"{name} is not the packed form of {SOURCE_NAME}")
        elif SELF_UNPACKING.search(script) and re.search(rb"\b(exec|runpy)\b", script):
            report.add("warning", "files", f"{name} unpacks itself; its size is counted as shipped")
    elif source is None:
        report.add("failed", "source", f"{name} is packed, and its readable source {SOURCE_NAME} is missing")
    else:
        try:
            if is_source_of(source, script):
                report.add("ok", "source", f"{name} unpacks to the program that {SOURCE_NAME} shows")
            elif packed_version(script) == 1:
                cause = f"{name} is in packed format 1, whose shortened names cannot be compared"
                report.add("unchecked", "source", f"{cause} with {SOURCE_NAME}")
            else:
                report.add("failed", "source", f"{name} unpacks to another program than {SOURCE_NAME} shows")
        except InputError as error:
            report.add("failed", "source", f"{name} cannot be compared with {SOURCE_NAME}: {error}")


def _check_against_rival(
    record: RecordFolder, evidence: Evidence, rival: Rival | None, report: RecordReport
) -> None:
    if rival is None:
        report.add("unchecked", "significance", "name the record to beat with --against")
        return
    is_comparable = True
    if rival.record:
        rival_sizes = find_implied_sizes(rival.record, find_evidence(rival.record))
        sizes = find_implied_sizes(record, evidence)
        is_comparable = check_same_text(sizes, rival.record, rival_sizes, report)
    if is_comparable and not report.has("failed", "bytes"):
        check_significance(evidence, rival.scores, report)
    else:
        report.add("unchecked", "significance", "scores that divide by different sizes cannot be compared")
