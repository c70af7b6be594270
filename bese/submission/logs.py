"""What a training log says. Entrants have changed every label, so lines are known by their figures."""

import codecs
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from bese.formats.files import read_file

NUMBER = r"(\d+(?:\.\d+)?)"
LOSS, BPB = (re.compile(rf"{name}\s*[:=]\s*{NUMBER}") for name in ("val_loss", "val_bpb"))
DURATION = re.compile(rf"\b(train_time|eval_time|step_avg)\s*[:=]\s*{NUMBER}\s*(ms|s|m)")
SECONDS_IN = {"ms": 1e-3, "s": 1.0, "m": 60.0}
LINE_PREFIX = re.compile(r"^\s*(?:\[[^\]]*\]:?\s*|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\s*)*")  # ranks, timestamps
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
BEFORE_QUANTIZATION = re.compile(r"\d+/\d+|pre[-_ ]?quant|unquant|post[-_ ]?(ema|swa)", re.IGNORECASE)
COUNTS = {
    "seed": re.compile(r"^seed\s*[:=]\s*(\d+)"),
    "ranks": re.compile(r"^world_size\s*:\s*(\d+)"),
    "val_tokens": re.compile(r"^(?:val_loader\b.*\btokens|val_tokens)\s*[:=]\s*(\d[\d,]*)"),
    "val_bytes": re.compile(r"^(?:val_loader\b.*\bbytes|val_bytes)\s*[:=]\s*(\d[\d,]*)"),
    "code_bytes": re.compile(r"^Code size[^:]*:\s*(\d[\d,]*) bytes"),
    # With no codec named, the line is about the raw weights.
    "model_bytes": re.compile(r"^Serialized model \S[^:]*:\s*(\d[\d,]*) bytes"),
    "total_bytes": re.compile(r"^Total submission size[^:]*:\s*(\d[\d,]*) bytes"),
}


@dataclass(frozen=True)
class LoggedScore:
    val_loss: float
    val_bpb: float
    rounding: float  # the most that printing can have moved val_bpb


@dataclass
class TrainingLog:
    name: str
    counts: dict[str, int] = field(default_factory=dict)  # the last value for each key of COUNTS
    final_scores: dict[str, LoggedScore] = field(default_factory=dict)  # by label, in the order logged
    unquantized: LoggedScore | None = None
    train_seconds: float | None = None
    step_seconds: float = 0.0
    eval_seconds: dict[str, float] = field(default_factory=dict)  # by label
    lossy: bool = False

    @property
    def last_score(self) -> LoggedScore:
        return list(self.final_scores.values())[-1]

    def model_bytes(self) -> int | None:
        if "model_bytes" not in self.counts and {"total_bytes", "code_bytes"} <= self.counts.keys():
            return self.counts["total_bytes"] - self.counts["code_bytes"]
        return self.counts.get("model_bytes")

    def implied_bytes(self, score: LoggedScore) -> float | None:
        """The denominator that the log's own loss, token count and bits per byte imply."""
        tokens = self.counts.get("val_tokens")
        return score.val_loss * tokens / math.log(2) / score.val_bpb if tokens else None


def read_log(path: Path, name: str) -> TrainingLog:
    content = read_file(path, "log")
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    log = TrainingLog(name)
    for line in content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").splitlines():
        line = LINE_PREFIX.sub("", COLOUR_CODE.sub("", line))
        if not line.startswith("#"):  # the challenge's script copies its source, comments too, to the log
            _read_line(log, line)
    if "seed" not in log.counts and (named := re.search(r"seed[-_ ]?(\d+)", name, re.IGNORECASE)):
        log.counts["seed"] = int(named[1])
    return log


def _read_line(log: TrainingLog, line: str) -> None:
    for key, pattern in COUNTS.items():
        if found := pattern.match(line):
            log.counts[key] = int(found[1].replace(",", ""))
    log.lossy |= line.startswith("score_label:") and "LOSSY" in line
    seconds = {key: float(value) * SECONDS_IN[unit] for key, value, unit in DURATION.findall(line)}
    log.train_seconds = seconds.get("train_time", log.train_seconds)
    log.step_seconds = seconds.get("step_avg", log.step_seconds)

    loss, bpb = LOSS.search(line), BPB.search(line)
    if loss and bpb and float(loss[1]) and float(bpb[1]):
        score = LoggedScore(float(loss[1]), float(bpb[1]), rounding_error(bpb[1]))
        label = line[: min(loss.start(), bpb.start())].strip(" \t:|") or "unlabelled"
        if BEFORE_QUANTIZATION.search(label) or "train_time" in seconds:
            log.unquantized = score
            return
        log.final_scores.pop(label, None)  # a repeated label counts where it stands last
        log.final_scores[label] = score
        if "eval_time" in seconds:
            log.eval_seconds[label] = seconds["eval_time"]


def rounding_error(printed: str) -> float:
    """Half a unit in the last place. Fewer than three decimals earn no more room than three."""
    return 0.5 * 10.0 ** -max(3, len(printed.partition(".")[2])) + 1e-12
