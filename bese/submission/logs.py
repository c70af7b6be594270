"""Read a training log as the runs that it holds.

Entrants rename the labels, so a line is known by its figures. Every pattern takes time in proportion to the
line, and reads only numbers that fit a float.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bese.errors import InputError
from bese.formats.files import read_file, text_encoding
from bese.formats.run import SIZE_CAP_BYTES

# ---- One line ----

NUMBER = r"(\d{1,15}(?:\.\d{1,20})?)(?![.,]?\d|e[-+]?\d)"
COUNT = r"(\d[\d,_]{0,20})(?![\d,_]|\.\d)"
COLON = r" {0,30}[:=][ \t]{0,30}"  # or an equals sign

COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,30}m")
# A launcher or a logger may put these before each line. A bracket that says which score follows is a label.
PREFIXES = (
    r" {0,8}\[(?!\d+/\d+\]|(?i:[^\]\n]{0,30}(?:quant|ema\b|swa|final|step)))[^\]\n]{0,80}\]:? ?",  # [rank0]:
    r"\d{4}-\d\d-\d\d[T ][\d:.,+]{1,30}Z?(?: [-|])? ?",
    r"\d\d:\d\d:\d\d[\d.,]{0,10} ",
    r"\d{10}(?:\.\d{1,9})?[ \t]",  # a Unix time
    r"(?:[\w.]{1,40} - )?INFO(?::root:|:__main__:| [-|] |: ?| )",  # Python's logging
    r" {0,2}\d{1,3}: ",  # srun --label
    r"[\w.-]{1,60}-\d{1,3} {1,30}\| ",  # docker compose
)
LINE_PREFIX = re.compile(f"^(?:{'|'.join(PREFIXES)}){{1,4}}", re.MULTILINE)
# Many scripts copy their own source into the log, from their imports to `main()` and a line of "=".
ECHO_START = re.compile(r"^(?:import \w|from [\w.]+ import |r?\"\"\"|#!|def \w|class \w)", re.MULTILINE)
ECHO_END = re.compile(r"main\(\)\)?\s{1,20}={20,}")

# For each whole number that a log can state, this is the text that stands before it.
COUNT_LINES = {
    "seed": r"seed(?: ?: *|=)",
    "ranks": rf"world[ _]size{COLON}",
    "val_tokens": rf"(?:val_loader\b.*\btokens|val(?:idation)?[ _]tokens){COLON}",
    "val_bytes": rf"(?:val_loader\b.*\bbytes|val_bytes){COLON}",
    "code_bytes": r"(?:code size(?! \(compressed)[^:]{0,40}: *|(?:artifact|raw model):.*\bcode: ?)",
    "compressed_code_bytes": r"code size \(compressed\): *",
    # With no codec named, "Serialized model" and "Total submission size" describe the raw weights.
    "model_bytes": r"(?:serialized model (?!\(?(?:raw|fp32))\S[^:]{0,80}|\w+\+[\w+-]+ model): *",
    "artifact_bytes": r"artifact(?: size)?: *(?=[\d,]+ bytes)",
    "total_bytes": r"(?:total submission size \S[^:]{0,80}: *|budget: ?(?=[\d,]+/16,?000,?000\b))",
    "raw_total_bytes": r"total submission size: *",
    "train_shards": rf"(?:train_loader\b.{{0,300}}\b)?(?:num[ _])?train(?:ing)?[ _]shards{COLON}",
}
ANY_COUNT = re.compile("|".join(f"(?:{start})" for start in COUNT_LINES.values()), re.IGNORECASE)
COUNTS = {name: re.compile(start + COUNT, re.IGNORECASE) for name, start in COUNT_LINES.items()}
SETTINGS_LINE = re.compile(r"\w+=\S* \w+=")
SETTING_NAMES = {"seed": "seed", "ranks": "world_size", "train_shards": "train_shards"}
SETTINGS = {name: re.compile(rf" {word}={COUNT}") for name, word in SETTING_NAMES.items()}
SHARD_PATTERN = re.compile(rf"(train|val)(?:_files{COLON}|_loader\b.{{0,100}}?\bpattern=)(\S{{1,300}})")

TIME = rf"{NUMBER} ?(ms|s|m|h)"
SECONDS_IN = {"ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
TRAIN_TIME = re.compile(rf"(?:\btrain_time{COLON}|^Training complete in ){TIME}")
STEP_TIME = re.compile(rf"\bstep_avg{COLON}{TIME}")
EVAL_TIME = re.compile(rf"\b(?:eval_time|elapsed|time){COLON}{TIME}")
TOTAL_EVAL_TIME = re.compile(rf"total_eval_time{COLON}{TIME}")
STEP = re.compile(r"(?:^|\bstep[: ] {0,9})(\d{1,9})(?:/\d| \(wall)|\((\d{1,9}) steps\)")

LOSS, BPB = (re.compile(rf"{name}{COLON}{NUMBER}") for name in ("val_loss", "val_bpb"))
BPB_ALONE = re.compile(rf"([^:=]{{1,80}}?\bBPB\b[^:=]{{0,40}}){COLON}{NUMBER}")
IN_PROGRESS = re.compile(r"\b\d+/\d|^\[?(?:step|iter(?:ation)?|epoch)\b", re.IGNORECASE)
BEFORE_QUANTIZATION = re.compile(
    r"(?:pre|before|non?|un)[-_ ]?quant|post[-_ ]?(?:ema|swa)(?!.{0,40}(?:quantized|roundtrip|int\d))"
    r"|^\[?(?:ema|swa)\]?(?: BPB|$)",
    re.IGNORECASE,
)
FINAL = re.compile(r"final|quantized|roundtrip|sliding|ttt", re.IGNORECASE)
# Once training is over, these read a score under any other label.
ANY_BPB = re.compile(rf"bpb(?:_exact)?{COLON}{NUMBER}", re.IGNORECASE)
ANY_LOSS = re.compile(rf"(?<!train_)loss(?:_exact)?{COLON}{NUMBER}", re.IGNORECASE)
PART_WAY = re.compile(r"\b(\d{1,9})/(?!\1\b)\d|%|^\[?(?:step|iter|epoch)|running|progress", re.IGNORECASE)
NOT_OWN_SCORE = re.compile(
    r"baseline|prev|prior|sota|beat|target|delta|gain|improve|diff|gap|penalty|std|train(?!ing)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Figure:
    """A number as it was printed."""

    value: float
    unit: float  # the value of its last decimal place: 0.01 for "1.25"

    @classmethod
    def parse(cls, printed: str, scale: float = 1.0) -> "Figure":
        return cls(scale * float(printed), scale * 10.0 ** -len(printed.partition(".")[2]))


@dataclass(frozen=True)
class LoggedScore:
    label: str  # the text before the figures
    bpb: Figure
    loss: Figure | None
    is_final: bool  # False during training and before quantization


def clean_lines(text: str) -> Iterator[str]:
    """Yield a log's lines without their prefixes, and without the source that the script echoed."""
    text = COLOUR_CODE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    parts = ECHO_END.split(LINE_PREFIX.sub("", text))
    # Each part but the last ends with an echo, so only the text before the echo's start is kept.
    parts[:-1] = [ECHO_START.split(part, maxsplit=1)[0] for part in parts[:-1]]
    for part in parts:
        for line in part.split("\n"):
            if (line := line.strip()) and not line.startswith("#"):
                yield line


def read_counts(line: str) -> dict[str, int]:
    """Return the whole numbers that a line states, by their names in `COUNT_LINES`."""
    found = {name: pattern.match(line) for name, pattern in COUNTS.items()} if ANY_COUNT.match(line) else {}
    if SETTINGS_LINE.match(line):
        found |= {name: match for name, pattern in SETTINGS.items() if (match := pattern.search(line))}
    return {name: int(re.sub("[,_]", "", match[1])) for name, match in found.items() if match}


def read_seconds(pattern: re.Pattern[str], line: str) -> Figure | None:
    found = pattern.search(line)
    return Figure.parse(found[1], SECONDS_IN[found[2]]) if found else None


def read_step(line: str) -> int | None:
    """Return the training step that a line reports."""
    is_about_training = "loss" in line or "train_time" in line or line.startswith(("Stopping", "Training"))
    found = STEP.search(line) if is_about_training else None
    return int(found[1] or found[2]) if found else None


def read_score(line: str) -> LoggedScore | None:
    """Return the score on a line. A line with no loss counts only if its label says which score it is."""
    if (bpb := BPB.search(line)) and (loss := LOSS.search(line)):
        label, printed = line[: min(loss.start(), bpb.start())], bpb[1]
        printed_loss = Figure.parse(loss[1]) if float(loss[1]) else None
    elif bpb and (FINAL.search(line, 0, bpb.start()) or BEFORE_QUANTIZATION.search(line, 0, bpb.start())):
        label, printed, printed_loss = line[: bpb.start()], bpb[1], None
    elif (alone := BPB_ALONE.match(line)) and (
        FINAL.search(alone[1]) or BEFORE_QUANTIZATION.search(alone[1])
    ):
        label, printed, printed_loss = alone[1], alone[2], None
    else:
        return None
    label = label.strip(" \t:|") or "unlabelled"
    is_final = not (IN_PROGRESS.search(label) or BEFORE_QUANTIZATION.search(label))
    if TRAIN_TIME.search(line) and not FINAL.search(label):
        is_final = False
    return LoggedScore(label, Figure.parse(printed), printed_loss, is_final) if float(printed) else None


def read_late_score(line: str) -> LoggedScore | None:
    """Return the score on a line from after training, where a label needs no known word."""
    bpb, loss = ANY_BPB.search(line), ANY_LOSS.search(line)
    if not bpb or not float(bpb[1]):
        return None
    label = line[: min(bpb.start(), (loss or bpb).start())].strip(" \t:|_") or "unlabelled"
    if any(pattern.search(label) for pattern in (PART_WAY, BEFORE_QUANTIZATION, NOT_OWN_SCORE)):
        return None
    printed_loss = Figure.parse(loss[1]) if loss and float(loss[1]) else None
    return LoggedScore(label, Figure.parse(bpb[1]), printed_loss, is_final=True)


# ---- The runs of a log ----

MAX_LOG_BYTES = 200_000_000
OPENING_COUNTS = {"seed", "ranks", "val_tokens"}  # A script prints these before it trains.
SIZE_COUNTS = {"model_bytes", "artifact_bytes", "total_bytes"}  # It prints these afterwards.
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
    label: str = ""  # what bese's trainer says of the tokenizer and the shards
    shard_patterns: dict[str, str] = field(default_factory=dict)  # by split
    on_cpu: bool = False
    starts_trained: bool = False

    @property
    def lossy(self) -> bool:
        return "LOSSY" in self.label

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
            runs[-1].label = runs[-1].label or part.label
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
    if line.startswith("score_label:"):
        run.label = line.removeprefix("score_label:").strip()
    if found := SHARD_PATTERN.match(line):
        run.shard_patterns[found[1]] = found[2]
    run.starts_trained |= line.startswith("init_from:") and line[10:].strip() not in ("", "None")
    run.on_cpu |= line.startswith("hardware:CPU")
    if not run.final_scores and step:
        run.steps = max(run.steps, step)
    # Most lines hold none of these figures, and a substring test rules them out faster than a pattern.
    seconds = read_seconds(TRAIN_TIME, line) if "train_time" in line or line.startswith("Training") else None
    if seconds and seconds.value and not (run.final_scores and run.train_seconds):
        run.train_seconds = seconds
    if "step_avg" in line and (average := read_seconds(STEP_TIME, line)):
        run.step_seconds = average.value
    if line.startswith("total_eval_time") and (total := read_seconds(TOTAL_EVAL_TIME, line)):
        run.total_eval_seconds = total.value
    if "bpb" not in line.lower():
        return
    score = read_score(line)
    is_trained = run.final_scores or not run.counts.keys().isdisjoint(SIZE_COUNTS)
    if is_trained and not (score and score.is_final) and not seconds:
        score = read_late_score(line) or score
    if score and not score.is_final:
        run.early_scores.append(score)
    elif score:
        run.final_scores.pop(score.label, None)  # A repeated label counts where it stands last.
        run.final_scores[score.label] = score
        if seconds := read_seconds(EVAL_TIME, line):
            run.eval_seconds[score.label] = seconds.value
