"""Recognize the lines of a training log. Entrants rename the labels, so a line is known by its figures.

Every pattern takes time in proportion to the line, and reads only numbers that fit a float.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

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
}
ANY_COUNT = re.compile("|".join(f"(?:{start})" for start in COUNT_LINES.values()), re.IGNORECASE)
COUNTS = {name: re.compile(start + COUNT, re.IGNORECASE) for name, start in COUNT_LINES.items()}
SETTINGS_LINE = re.compile(r"\w+=\S* \w+=")
SETTINGS = {"seed": re.compile(rf" seed={COUNT}"), "ranks": re.compile(rf" world_size={COUNT}")}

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
    r"(?:pre|before|non?|un)[-_ ]?quant|post[-_ ]?(?:ema|swa)|^\[?(?:ema|swa)\]?(?: BPB|$)", re.IGNORECASE
)
FINAL = re.compile(r"final|quantized|roundtrip|sliding|ttt", re.IGNORECASE)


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
