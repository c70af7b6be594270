"""Hold the findings on one record or on many, rank the records, and print them."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bese.display import Table, count_of, escape_markdown, number
from bese.errors import visible

Status = Literal["ok", "warning", "failed", "unchecked"]
# A record is unverified while one of these is unchecked.
NEEDED_CHECKS = ("files", "size", "time", "claims", "bytes")
HEADER = ("record", "claimed", "corrected", "bytes", "train s", "eval s", "seeds", "verdict")


@dataclass(frozen=True)
class Finding:
    status: Status
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.status:<10}{self.code:<14}{self.message}"


@dataclass
class RecordReport:
    """The findings on one record, and its figures. A figure is None if the folder does not give it."""

    findings: list[Finding] = field(default_factory=list)
    val_bpb: float | None = None  # the mean over the runs behind the claim
    runs: int = 0
    bytes_total: int | None = None
    implied_bytes: int | None = None
    p_value: float | None = None
    claimed_bpb: float | None = None  # what submission.json states
    corrected_bpb: float | None = None  # val_bpb at the text's true size; None if the bytes are unchecked
    train_seconds: float | None = None  # of the longest run
    eval_seconds: float | None = None
    seeds: int = 0  # how many different seeds the runs have
    has_rival: bool = False  # True if it was asked whether the record beats another

    @property
    def ok(self) -> bool:
        """No check failed, and a win that was asked about is shown."""
        return not self.codes("failed") and (self.has("ok", "significance") or not self.has_rival)

    @property
    def verified(self) -> bool:
        """Every rule was checked and is kept, and the score compares with others on its validation text."""
        is_comparable = self.has("ok", "bytes") and not {"lossy", "leak"} & set(self.codes("warning"))
        return is_comparable and not self.faults() and not self.gaps()

    def codes(self, status: Status) -> list[str]:
        return list(dict.fromkeys(item.code for item in self.findings if item.status == status))

    def faults(self) -> list[str]:
        """Return the checks that fail. To lose against another record is no fault."""
        return [code for code in self.codes("failed") if code != "significance"]

    def gaps(self) -> list[str]:
        return [code for code in self.codes("unchecked") if code in NEEDED_CHECKS]

    def to_dict(self) -> dict[str, Any]:
        groups = {"problems": "failed", "warnings": "warning", "unchecked": "unchecked", "passed": "ok"}
        findings = {
            group: [
                {"code": item.code, "message": item.message}
                for item in self.findings
                if item.status == status
            ]
            for group, status in groups.items()
        }
        figures = {name: value for name, value in vars(self).items() if name not in ("findings", "has_rival")}
        return {"ok": self.ok, "verified": self.verified, **figures, **findings}

    def to_text(self) -> str:
        if self.codes("failed"):
            verdict = "The record FAILS."
        elif unsettled := self.unsettled():
            verdict = f"No check fails, but the record is unverified: {', '.join(unsettled)}."
        else:
            verdict = "The record passes."
        return "\n".join([*map(str, self.findings), "", verdict])

    def verdict(self) -> str:
        """Return the verdict as a table shows it."""
        if failed := self.codes("failed"):
            return f"FAILS: {', '.join(failed)}"
        if unsettled := self.unsettled():
            verdict = f"unverified: {', '.join(unsettled)}"
        else:
            verdict = "passes" if self.verified else "passes, not comparable"
        notes = {"unchecked": ["source"] * self.has("unchecked", "source"), "warnings": self.codes("warning")}
        return "; ".join(
            [verdict, *(f"{kind}: {', '.join(codes)}" for kind, codes in notes.items() if codes)]
        )

    def rank(self) -> tuple:
        """Return a key that sorts by score, but puts what was not checked after what was."""
        score = max(self.corrected_bpb or 0, self.val_bpb or 0) or self.claimed_bpb or math.inf
        return not self.verified, self.corrected_bpb is None, bool(self.faults()), score

    def unsettled(self) -> list[str]:
        """Return the gaps, and the win if it was asked about and could not be judged."""
        return self.gaps() + ["significance"] * (self.has_rival and self.has("unchecked", "significance"))

    def add(self, status: Status, code: str, message: str) -> None:
        """Add a finding. Its message may quote the entry, so control characters are escaped."""
        self.findings.append(Finding(status, code, visible(message)))

    def has(self, status: Status, code: str) -> bool:
        return any((finding.status, finding.code) == (status, code) for finding in self.findings)


@dataclass(frozen=True)
class Leaderboard:
    """The report on each record by its folder, in the order of `RecordReport.rank`."""

    reports: dict[Path, RecordReport]

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.reports.values())

    def to_list(self) -> list[dict[str, Any]]:
        return [{"folder": str(folder), **report.to_dict()} for folder, report in self.reports.items()]

    def to_text(self) -> str:
        lines = [self._table().to_text(), ""]
        for name, findings in self._notes():
            lines += [visible(name), *(f"  {finding}" for finding in findings), ""]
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
            if not (findings or report.ok):
                findings = [item for item in report.findings if item.code == "significance"]
            if findings:
                notes.append((name, findings))
        return notes

    def _summary(self) -> str:
        failing = sum(bool(report.codes("failed")) for report in self.reports.values())
        unverified = sum(
            bool(report.unsettled()) and not report.codes("failed") for report in self.reports.values()
        )
        summary = f"Checked {count_of(len(self.reports), 'record')}; {failing or 'none'} failed"
        return f"{summary}, {unverified} unverified." if unverified else f"{summary}."


def _row(name: str, report: RecordReport) -> list[str]:
    scores = [f"{score:.4f}" if score else "-" for score in (report.claimed_bpb, report.corrected_bpb)]
    times = [f"{time:,.0f}" if time else "-" for time in (report.train_seconds, report.eval_seconds)]
    return [name, *scores, number(report.bytes_total), *times, str(report.seeds), report.verdict()]


def escape_links(markdown: str) -> str:
    """Keep GitHub from making a link of an address, or a notification of an @name, in escaped text."""
    markdown = re.sub(r":(?=//)|(?<=www)\.", r"\\\g<0>", markdown, flags=re.IGNORECASE)
    return re.sub(r"@(?=\w)", "@&#8288;", markdown)  # A word joiner has no width.
