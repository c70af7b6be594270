"""A `Report` holds what `verify` found, and prints it as plain text or Markdown."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bese.display import Table, count_of, escape_markdown, number, quoted
from bese.errors import visible

Section = tuple[str, list[str] | Table]

ESTIMATE_METHOD = (
    "the cost of coding each source byte with an adaptive context model that sees the kept text. A stronger "
    "model would need less."
)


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
class Report:
    """The checks fill this in. Its fields are those of `--json`."""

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

    def to_text(self) -> str:
        parts = [verdict(self)]
        for title, body in _sections(self):
            lines = body.to_text().split("\n") if isinstance(body, Table) else map(visible, body)
            parts.append("\n  ".join([title, *lines]))
        return "\n\n".join(parts)

    def to_markdown(self) -> str:
        parts = ["# Byte accounting", f"**{verdict(self)}**"]
        for title, body in _sections(self):
            parts.append(f"## {title}")
            if isinstance(body, Table):
                parts.append(body.to_markdown())
            else:
                parts.append("\n".join(f"- {escape_markdown(line)}" for line in body))
        return "\n\n".join(parts) + "\n"


def verdict(report: Report) -> str:
    errors = sum(problem.severity == "error" for problem in report.problems)
    warnings = count_of(len(report.problems) - errors, "warning")
    if errors:
        return f"FAILED with {count_of(errors, 'error')}."
    if not report.ok:
        return f"FAILED under --strict, with {warnings}."
    passed = f"PASSED with {warnings}" if report.problems else "PASSED"
    if "source_bytes" in report.unchecked and report.validation_fingerprint:
        return f"{passed}, but one split's total could not be compared with the source."
    if "source_bytes" in report.unchecked:
        return f"{passed}, as far as it can be checked without the source text."
    codes = {problem.code for problem in report.problems}
    if codes & {"wrong_count", "uncounted_text"}:
        lossy = ", and the tokenizer is LOSSY" if report.lossless is False else ""
        return f"{passed}: no byte count is too high, but some text goes uncounted{lossy}."
    if report.lossless:
        return f"{passed}: every document counts its source's bytes, and decodes back exactly."
    if report.lossless is None:
        return f"{passed}: the counts equal the source's, but it is not shown that the tokens hold its text."
    return f"{passed}: the byte counts are right, but the tokenizer is LOSSY."


def _sections(report: Report) -> Iterator[Section]:
    if report.problems:
        yield (
            "Problems",
            [f"{problem.severity} ({problem.code}): {problem.message}" for problem in report.problems],
        )
    header = ["split", "documents", "tokens", "source bytes", "counted bytes", "exact documents"]
    yield (
        "Counts",
        Table(header, [[name, *map(number, vars(split).values())] for name, split in report.splits.items()]),
    )
    if report.blame:
        rows = [
            [
                str(token.id),
                quoted(token.piece),
                *map(number, (token.claimed_bytes, token.true_bytes, token.occurrences)),
            ]
            for token in report.blame
        ]
        yield "Tokens to blame", Table(["id", "piece", "claimed bytes", "true bytes", "occurrences"], rows)
    if report.differences:
        yield "First documents that differ", list(_differences(report))
    if loss := report.loss:
        kinds = ", ".join(
            f"{kind.replace('non_ascii', 'non-ASCII')} {count:,}" for kind, count in loss.lost_bytes.items()
        )
        yield (
            "What is lost",
            [
                f"Bytes that do not come back: {kinds}.",
                f"Estimate: that is worth {loss.estimated_bits_per_byte:.4f} bits per byte, which a score "
                "here omits.",
                f"Method, on the first {loss.sample_bytes:,} bytes: {ESTIMATE_METHOD}",
            ],
        )
    yield "Checks", list(_checks(report))


def _differences(report: Report) -> Iterator[str]:
    for difference in report.differences:
        line = (
            f"{difference.split} document {difference.document:,}: {difference.source_bytes:,} source bytes, "
            f"{number(difference.counted_bytes)} counted"
        )
        if difference.offset is not None and difference.decoded is not None:
            line += (
                f"; near byte {difference.offset:,}, {quoted(difference.source)} became "
                f"{quoted(difference.decoded)}"
            )
        yield line


def _checks(report: Report) -> Iterator[str]:
    def outcome(name: str, code: str) -> str:
        if any(problem.code == code for problem in report.problems):
            return "NO"
        return "not checked" if name in report.unchecked else "yes"

    yield f"Tokenizer: {report.tokenizer or 'not loaded'}."
    if report.correction_factor is not None:
        yield f"Correction: multiply a claimed score by {report.correction_factor:.6f}."
    yield f"Each document has its BOS or EOS: {outcome('bos_count', 'missing_bos')}."
    yield f"All ids are in range: {outcome('id_range', 'id_out_of_range')}."
    if report.validation_token_fingerprint:
        yield f"Validation documents in the training shards: {_leak(report.validation_in_training)}."
        yield f"Validation documents in the tokenizer's text: {_leak(report.validation_in_tokenizer)}."
        if report.validation_fingerprint:
            yield f"Validation text fingerprint: {report.validation_fingerprint}"
        yield f"Validation token fingerprint: {report.validation_token_fingerprint}"
    yield from report.notes
    if report.unchecked:
        yield f"Not checked: {', '.join(report.unchecked)}."


def _leak(documents: int | None) -> str:
    if documents is None:
        return "unknown"
    return f"at least {documents:,}" if documents else "none found"
