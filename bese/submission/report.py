"""Hold the findings on one record, and print them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from bese.errors import visible

Status = Literal["ok", "warning", "failed", "unchecked"]


@dataclass(frozen=True)
class Finding:
    status: Status
    code: str
    message: str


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

    @property
    def ok(self) -> bool:
        return not any(finding.status == "failed" for finding in self.findings)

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
        figures = {name: value for name, value in vars(self).items() if name != "findings"}
        return {"ok": self.ok, **figures, **findings}

    def to_text(self) -> str:
        lines = [f"{item.status:<10}{item.code:<14}{item.message}" for item in self.findings]
        return "\n".join([*lines, "", "The record passes." if self.ok else "The record FAILS."])

    def add(self, status: Status, code: str, message: str) -> None:
        """Add a finding. Its message may quote the entry, so control characters are escaped."""
        self.findings.append(Finding(status, code, visible(message)))

    def has(self, status: Status, code: str) -> bool:
        return any((finding.status, finding.code) == (status, code) for finding in self.findings)
