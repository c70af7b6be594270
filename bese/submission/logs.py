"""Read a training log as the runs that it holds."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from bese.errors import InputError
from bese.formats.files import read_file, text_encoding
from bese.formats.run import SIZE_CAP_BYTES
from bese.submission.log_lines import (
    EVAL_TIME,
    STEP_TIME,
    TOTAL_EVAL_TIME,
    TRAIN_TIME,
    Figure,
    LoggedScore,
    clean_lines,
    read_counts,
    read_score,
    read_seconds,
    read_step,
)

MAX_LOG_BYTES = 200_000_000
OPENING_COUNTS = {"seed", "ranks", "val_tokens"}  # A script prints these before it trains.
SEED_IN_NAME = re.compile(r"seed[-_= ]?(\d{1,18})", re.IGNORECASE)


@dataclass(eq=False)
class LoggedRun:
    """What a log says of one run. A later evaluation of a saved model is a run that did not train."""

    file_name: str
    number: int = 0  # its place from 1 in a file that holds several runs, and otherwise 0
    counts: dict[str, int] = field(default_factory=dict)  # the last value of each count
    named_seed: int | None = None  # the seed in the file's name
    final_scores: dict[str, LoggedScore] = field(default_factory=dict)  # by label, in the order logged
    early_scores: list[LoggedScore] = field(default_factory=list)  # from before quantization
    train_seconds: Figure | None = None
    step_seconds: float | None = None
    steps: int = 0
    eval_seconds: dict[str, float] = field(default_factory=dict)  # by label
    total_eval_seconds: float | None = None
    lossy: bool = False
    on_cpu: bool = False

    @property
    def name(self) -> str:
        return f"{self.file_name} (run {self.number})" if self.number else self.file_name

    @property
    def seed(self) -> int | None:
        return self.counts.get("seed", self.named_seed)

    @property
    def last_score(self) -> LoggedScore:
        return next(reversed(self.final_scores.values()))

    @property
    def has_started(self) -> bool:
        return bool(self.final_scores or self.early_scores or self.train_seconds or self.steps)

    def average_step_seconds(self) -> float | None:
        """Return the training time over the steps, or else the average that the log printed."""
        if self.train_seconds and self.steps:
            return self.train_seconds.value / self.steps
        return self.step_seconds

    def longest_eval_seconds(self) -> float | None:
        return max([*self.eval_seconds.values(), self.total_eval_seconds or 0]) or None

    def model_bytes(self, shipped_code_bytes: int) -> int | None:
        """Return the compressed model's size. If the log gives no code size, the shipped size is used."""
        counts = self.counts
        code = counts.get("compressed_code_bytes", counts.get("code_bytes", shipped_code_bytes))
        if "model_bytes" in counts:
            return counts["model_bytes"]
        if counts.get("total_bytes", 0) > code:
            return counts["total_bytes"] - code
        if "artifact_bytes" in counts:
            return counts["artifact_bytes"]
        # Raw weights that fit need no compression. Larger ones say nothing of the compressed size.
        raw_total = counts.get("raw_total_bytes", 0)
        return raw_total - code if code < raw_total <= SIZE_CAP_BYTES else None


def read_log(path: Path, name: str) -> list[LoggedRun]:
    """Return the runs of a log, finished or not. A file that is no training log holds none."""
    if path.stat().st_size > MAX_LOG_BYTES:
        raise InputError(
            f"{path}: a log can have {MAX_LOG_BYTES:,} bytes at most. Move it out of the folder."
        )
    content = read_file(path, "log")
    return parse_log(content.decode(text_encoding(content), errors="replace"), name)


def parse_log(text: str, name: str) -> list[LoggedRun]:
    """Cut the text wherever a script starts again, then join each later evaluation to its run."""
    parts = [LoggedRun(name)]
    for line in clean_lines(text):
        counts, step = read_counts(line), read_step(line)
        if _opens_another_run(parts[-1], counts, step, line):
            parts.append(LoggedRun(name))
        parts[-1].counts |= counts
        _read_line(parts[-1], line, step)
    runs: list[LoggedRun] = []
    for part in parts:
        if runs and _is_later_evaluation(runs[-1], part):
            runs[-1].counts |= part.counts
            runs[-1].final_scores |= part.final_scores
            runs[-1].eval_seconds |= part.eval_seconds
            runs[-1].total_eval_seconds = part.total_eval_seconds or runs[-1].total_eval_seconds
        elif part.has_started or "model_bytes" in part.counts:
            runs.append(part)
    named = SEED_IN_NAME.search(name)
    for number, run in enumerate(runs, 1):
        run.named_seed = int(named[1]) if named else None
        run.number = number if len(runs) > 1 else 0
    return runs


def _is_later_evaluation(run: LoggedRun, part: LoggedRun) -> bool:
    """Return True if `part` only evaluates `run`'s model in new ways, after printing the settings again."""
    is_new_evaluation = not any(label in run.final_scores for label in part.final_scores)
    return is_new_evaluation and not part.train_seconds and not part.steps and part.seed in (None, run.seed)


def _opens_another_run(run: LoggedRun, counts: dict[str, int], step: int | None, line: str) -> bool:
    if not run.has_started:
        return False
    trains_again = bool(run.final_scores) and step is not None and step < run.steps and "train_" in line
    return trains_again or not OPENING_COUNTS.isdisjoint(counts)


def _read_line(run: LoggedRun, line: str, step: int | None) -> None:
    run.lossy |= line.startswith("score_label:") and "LOSSY" in line
    run.on_cpu |= line.startswith("hardware:CPU")
    if not run.final_scores and step:
        run.steps = max(run.steps, step)
    # Most lines hold none of these figures, and a substring test rules them out faster than a pattern.
    seconds = read_seconds(TRAIN_TIME, line) if "train_time" in line or line.startswith("Training") else None
    if seconds and seconds.value and not (run.final_scores and run.train_seconds):
        run.train_seconds = seconds
    if "step_avg" in line and (seconds := read_seconds(STEP_TIME, line)):
        run.step_seconds = seconds.value
    if line.startswith("total_eval_time") and (seconds := read_seconds(TOTAL_EVAL_TIME, line)):
        run.total_eval_seconds = seconds.value
    score = read_score(line) if "bpb" in line or "BPB" in line else None
    if score and not score.is_final:
        run.early_scores.append(score)
    elif score:
        run.final_scores.pop(score.label, None)  # A repeated label counts where it stands last.
        run.final_scores[score.label] = score
        if seconds := read_seconds(EVAL_TIME, line):
            run.eval_seconds[score.label] = seconds.value
