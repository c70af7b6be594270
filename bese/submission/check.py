"""Check a record folder against the challenge's rules and against its own logs.

A check fails when the claim is wrong or a rule is broken. Sloppy bookkeeping is a warning. What the folder
gives no evidence for is unchecked, and is never listed as passed.
"""

import os
import re
from collections.abc import Iterable

from bese.arguments import as_path
from bese.bundler.packed import SOURCE_NAME, is_packed, is_source_of, packed_version
from bese.bundler.source import OPENING
from bese.display import count_of
from bese.errors import InputError, check_count
from bese.formats.files import read_file
from bese.formats.run import SCRIPT_NAME
from bese.submission.check_bytes import check_bytes
from bese.submission.check_claims import check_claims
from bese.submission.check_leaks import check_leaks
from bese.submission.check_limits import check_size, check_time
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import (
    LOG_SUFFIXES,
    RecordFolder,
    as_paths,
    find_records,
    holds_records,
    read_record_folder,
)
from bese.submission.matching import find_evidence
from bese.submission.report import Leaderboard, RecordReport
from bese.submission.significance import Rival, check_significance, read_rival

SELF_UNPACKING = re.compile(rb"\b(b85decode|a85decode|b64decode)\b")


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


def check_records(
    paths: Iterable[str | os.PathLike] | str | os.PathLike,
    *,
    against: str | os.PathLike | float | None = None,
    val_bytes: int | None = None,
) -> Leaderboard:
    """Check each record that `paths` name or hold, as `check_record` does. An unreadable one fails alone."""
    check_count("val_bytes", val_bytes, least=1)
    listed = as_paths("paths", paths)
    if not listed:
        raise InputError("there is no record to check. Give a record's folder, or a folder of them.")
    rival, reports = read_rival(against), {}
    for folder in find_records(listed):
        is_rival = rival and rival.record and rival.record.path.resolve() == folder.resolve()
        try:
            reports[folder] = check_folder(read_record_folder(folder), None if is_rival else rival, val_bytes)
        except (InputError, OSError) as error:
            reports[folder] = RecordReport()
            reports[folder].add("failed", "files", str(error))
    return Leaderboard(dict(sorted(reports.items(), key=lambda item: item[1].rank())))


def check_folder(record: RecordFolder, rival: Rival | None, val_bytes: int | None) -> RecordReport:
    """Run every check on a folder that has been read."""
    evidence = find_evidence(record)
    runs = [result.run for result in evidence.results]
    report = RecordReport(runs=len(runs), seeds=len(evidence.scores_by_seed()), has_rival=rival is not None)
    report.claimed_bpb = evidence.claim.value if evidence.claim else None
    _check_files(record, report)
    _check_source(record, report)
    check_size(record, runs or record.runs, report)
    if not runs:
        check_claims(record, evidence, report)
        for code in "time", "bytes", "leak", "significance":
            report.add("unchecked", code, "there is no finished log")
        return report
    report.val_bpb = evidence.val_bpb
    check_time(record, runs, report)
    check_claims(record, evidence, report)
    check_bytes(record, evidence, val_bytes, report)
    check_leaks(record, runs, report)
    if rival:
        check_significance(record, evidence, rival, val_bytes, report)
    else:
        report.add("unchecked", "significance", "name the record to beat with --against")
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
