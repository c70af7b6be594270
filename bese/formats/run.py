"""Read and write a run's files. `run.json` is written last, so its presence means "finished"."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bese.errors import InputError
from bese.formats.files import build_entry, check_version, parse_json_object, read_file, typed_field
from bese.legacy.run import upgrade_run

RUN_NAME = "run.json"
UNFINISHED_RUN_NAME = "run.json.partial"  # It has what is known before training, and it is written first.
RUN_VERSION = 3
RUN_HEADER = {"format": "bese-run", "version": RUN_VERSION}
CHECKPOINT_NAME = "checkpoint.pt"
WEIGHTS_NAME = "final_model.pt"
MODEL_VERSION = 1  # This rises if a model setting ever changes its meaning.
MODEL_FILE_NAME = "model.py"
TOKEN_TREE_NAME = "token_tree.json"
METRICS_NAME = "metrics.jsonl"
METRICS_HEADER = {"format": "bese-metrics", "version": 1}
METRICS_EVENTS = ("start", "train", "val", "final")
LOG_NAME = "train.log"
SCRIPT_NAME = "train_gpt.py"
RUN_TABLE_NAME = "byte_table.npz"
SIZE_CAP_BYTES = 16_000_000
# A record is built from these. Packing must not import the trainer, which checks the other settings.
RECORDED_SETTINGS = {
    **dict.fromkeys(("seed", "eval_stride", "num_layers", "model_dim", "vocab_size"), int),
    **dict.fromkeys(("data_path", "tokenizer_path"), str),
    "max_wallclock_seconds": float,
}


@dataclass(frozen=True)
class Score:
    val_loss: float  # This is in nats per token.
    val_bpb: float
    tokens: int
    bytes: int


@dataclass(frozen=True)
class RunSummary:
    score: Score  # This is the headline. It comes from the artifact on disk, in the run's mode and stride.
    unquantized_score: Score  # This and the next use plain windows, so their gap is quantization's cost.
    quantized_score: Score
    label: str  # It says whether the tokenizer is lossy.
    codec: str
    parameters: int
    steps: int
    train_seconds: float
    eval_seconds: float
    artifact_file: str
    artifact_bytes: int
    artifact_sha256: str
    code_bytes: int
    tokenizer_file: str  # It is empty if the shards came with only a sidecar.
    data_fingerprint: str
    hardware: str
    ranks: int
    versions: dict  # It has the version of each library that the run used.
    settings: dict  # It has every setting, by its lower-case name.
    recipe: dict  # These settings repeat the run, apart from the paths and the seed.
    model: dict = field(default_factory=dict)  # It has a `version`, and every setting that shapes the model.
    model_file: str = ""  # This names the copy of MODEL_FILE in the run's folder, if the run had one.
    model_file_sha256: str = ""
    probe: list = field(default_factory=list)  # These losses on fixed ids identify the model.
    token_tree_sha256: str = ""  # The script holds that file too, and so counts it.
    tokenizer_sha256: str = ""  # Runs before version 3 stored none.
    tokenizer_transform: str | None = None  # This is `bese.load`'s `transform` for that file.
    special_text: str = "text"  # The export read a special token's text in this way.
    table_counts_bytes: bool = True  # If not, only a sidecar or the text itself can count them.

    def stored_settings(self) -> dict[str, Any]:
        """Return every setting that the run stored. The model's own record has the last word."""
        return self.settings | {name: value for name, value in self.model.items() if name != "version"}

    def to_json(self) -> bytes:
        return json.dumps(RUN_HEADER | asdict(self), indent=2).encode() + b"\n"


def read_run_record(folder: Path) -> dict[str, Any]:
    """Return the JSON of a run, finished or not. It is checked only as far as INIT_FROM needs."""
    path = folder / RUN_NAME
    if not path.exists() and (folder / UNFINISHED_RUN_NAME).exists():
        path = folder / UNFINISHED_RUN_NAME
    if not path.exists():
        raise _not_finished(folder)
    content = read_file(path, "run summary")
    try:
        record = parse_json_object(content)
        if record.get("format") != RUN_HEADER["format"]:
            raise ValueError("train_gpt.py did not write it")
        check_version(record, RUN_VERSION)
        typed_field(record, "settings", dict)
        for key in "tokenizer_file", *(record.keys() & {"artifact_file", "model_file"}):
            if Path(typed_field(record, key, str)).name != record[key]:
                raise ValueError(f"{record[key]!r} is not a plain file name")
    except ValueError as error:
        raise InputError(f"{path}: cannot use this run: {error}. Copy it or train it again.") from None
    return record


def _not_finished(folder: Path) -> InputError:
    is_begun = (folder / UNFINISHED_RUN_NAME).exists()
    remedy = "Repeat its command to finish it." if is_begun else "Give a run's OUT_DIR."
    return InputError(f"{folder}: no {RUN_NAME}, so this is not a finished run. {remedy}")


def load_run_summary(folder: Path) -> RunSummary:
    path = folder / RUN_NAME
    if not path.exists():
        raise _not_finished(folder)
    record = read_run_record(folder)
    try:
        summary = build_entry(RunSummary, record if record["version"] == RUN_VERSION else upgrade_run(record))
        if record["version"] > 1:
            check_version(summary.model, MODEL_VERSION)
            if not summary.probe or any(type(loss) is not float for loss in summary.probe):
                raise ValueError('"probe" should be a list of numbers')
        for name, kind in RECORDED_SETTINGS.items():
            typed_field(summary.settings, name, kind)
        for score in summary.score, summary.unquantized_score, summary.quantized_score:
            if not math.isfinite(score.val_loss + score.val_bpb):
                raise ValueError("a score is not a finite number")
    except ValueError as error:
        raise InputError(f"{path}: cannot use this run: {error}. Copy it or train it again.") from None
    return summary


def load_metrics(folder: Path) -> list[dict[str, Any]]:
    """Return the rows of a run's metrics, finished or not. Each has an `event` and a `step`."""
    path = folder / METRICS_NAME
    lines = read_file(path, "metrics").split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = parse_json_object(line)
            if "format" in row:
                check_version(row, newest=1)
                continue
            if typed_field(row, "event", str) not in METRICS_EVENTS:
                raise ValueError(f"the event {row['event']!r} is none of {', '.join(METRICS_EVENTS)}")
            typed_field(row, "step", int)
        except ValueError as error:
            if number == len(lines) > 1:
                break  # A live or killed run may have written half of its last line.
            raise InputError(f"{path}, line {number}: damaged metrics: {error}. Remove that line.") from None
        rows.append(row)
    return rows
