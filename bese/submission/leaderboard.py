"""Check many records, and show them as one table."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bese.display import Table, count_of, escape_markdown, number
from bese.errors import InputError, check_count, visible
from bese.submission.check import check_folder, read_rival
from bese.submission.folder import as_paths, find_records, read_record_folder
from bese.submission.markdown import escape_links
from bese.submission.report import Finding, RecordReport, Status

HEADER = ("record", "claimed", "corrected", "bytes", "train s", "eval s", "seeds", "verdict")


@dataclass(frozen=True)
class Leaderboard:
    """The report on each record by its folder, from the best score to the worst."""

    reports: dict[Path, RecordReport]

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.reports.values())

    def to_list(self) -> list[dict[str, Any]]:
        return [{"folder": str(folder), **report.to_dict()} for folder, report in self.reports.items()]

    def to_text(self) -> str:
        lines = [self._table().to_text(), ""]
        for name, findings in self._notes():
            lines += [visible(name), *(f"  {finding.code}: {finding.message}" for finding in findings), ""]
        return "\n".join([*lines, self._summary()])

    def to_markdown(self) -> str:
        lines = [self._table().to_markdown(), ""]
        for name, findings in self._notes():
            lines += [f"Findings on {escape_markdown(name)}:", ""]
            lines += [f"- {item.status} ({item.code}): {escape_markdown(item.message)}" for item in findings]
            lines.append("")
        return escape_links("\n".join([*lines, self._summary()]))

    def _names(self) -> list[str]:
        """Return the folders' names, or their whole paths if any two share a name."""
        names = [folder.resolve().name for folder in self.reports]
        return names if len(set(names)) == len(names) else [str(folder) for folder in self.reports]

    def _table(self) -> Table:
        reports = zip(self._names(), self.reports.values(), strict=True)
        return Table(HEADER, [_row(name, report) for name, report in reports])

    def _notes(self) -> list[tuple[str, list[Finding]]]:
        """Return why each failing record fails or, for a single record, all its findings."""
        notes = []
        for name, report in zip(self._names(), self.reports.values(), strict=True):
            findings = [item for item in report.findings if item.status == "failed" or len(self.reports) == 1]
            if findings:
                notes.append((name, findings))
        return notes

    def _summary(self) -> str:
        failing = sum(not report.ok for report in self.reports.values())
        return f"Checked {count_of(len(self.reports), 'record')}; {failing or 'none'} failed."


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
    return Leaderboard(dict(sorted(reports.items(), key=lambda item: _best_known_score(item[1]))))


def _best_known_score(report: RecordReport) -> float:
    return report.corrected_bpb or report.val_bpb or report.claimed_bpb or math.inf


def _row(name: str, report: RecordReport) -> list[str]:
    scores = [f"{score:.4f}" if score else "-" for score in (report.claimed_bpb, report.corrected_bpb)]
    times = [f"{time:,.0f}" if time else "-" for time in (report.train_seconds, report.eval_seconds)]
    return [name, *scores, number(report.bytes_total), *times, str(report.seeds), _verdict(report)]


def _verdict(report: RecordReport) -> str:
    def codes(status: Status) -> str:
        found = [item.code for item in report.findings if item.status == status]
        if status == "unchecked":  # Without a record to beat, every row would list significance.
            found = [code for code in found if code != "significance"]
        return ", ".join(dict.fromkeys(found))

    if not report.ok:
        return f"FAILS: {codes('failed')}"
    notes = {"unchecked": codes("unchecked"), "warnings": codes("warning")}
    return "; ".join(["passes", *(f"{kind}: {names}" for kind, names in notes.items() if names)])
