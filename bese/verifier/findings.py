"""These classes hold what `verify` found. Their fields are those of `--json`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Problem:
    code: str
    message: str
    severity: str  # "error", or "warning", which fails only under --strict


@dataclass
class SplitReport:
    documents: int | None = 0  # None for shards with no document marks
    tokens: int = 0
    source_bytes: int | None = None
    counted_bytes: int | None = None
    exact_documents: int | None = None


@dataclass
class Blame:
    id: int
    piece: str
    claimed_bytes: int
    true_bytes: int
    occurrences: int


@dataclass
class Difference:
    split: str
    document: int  # from 0, within the split
    source_bytes: int
    counted_bytes: int | None
    offset: int | None  # of the first byte that differs
    source: str  # an excerpt around that byte
    decoded: str | None


@dataclass
class LostText:
    lost_bytes: dict[str, int]  # source bytes that do not come back, by kind
    estimated_bits_per_byte: float
    sample_bytes: int  # the size of the text that the estimate was made on


@dataclass
class Findings:
    """The checks fill this in. `Report` adds the ways to print it."""

    ok: bool = True
    lossless: bool | None = None  # True if every document decoded back exactly
    problems: list[Problem] = field(default_factory=list)
    splits: dict[str, SplitReport] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tokenizer: str | None = None
    correction_factor: float | None = None  # a claimed score times this is the score per source byte
    blame: list[Blame] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    loss: LostText | None = None
    validation_fingerprint: str | None = None  # of the source text
    validation_token_fingerprint: str | None = None
    validation_in_training: int | None = None  # documents
    validation_in_tokenizer: int | None = None  # at least this many; None is unknown

    def fail(self, code: str, message: str) -> None:
        self.problems.append(Problem(code, message, "error"))
        self.ok = False

    def warn(self, code: str, message: str) -> None:
        self.problems.append(Problem(code, message, "warning"))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
