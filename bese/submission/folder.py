"""Anyone's record folder, read as data. Its code is never run or imported."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from bese.errors import InputError
from bese.formats.files import parse_json_object, read_file
from bese.formats.run import SCRIPT_NAME
from bese.submission.logs import LoggedScore, TrainingLog, read_log, rounding_error

SUBMISSION_NAME = "submission.json"
RECORD_TRACK, OPEN_TRACK = "track_10min_16mb", "track_non_record_16mb"
LOG_SUFFIXES = (".log", ".txt", ".out")


@dataclass(frozen=True)
class RecordFolder:
    path: Path
    submission: dict[str, Any] | None
    code_files: list[Path]  # the training script, then the folder's modules that it imports
    logs: list[TrainingLog]  # one for each finished run
    set_aside: list[str]  # the other logs, each with the reason

    def claim(self, key: str) -> float | None:
        return as_number((self.submission or {}).get(key))

    def track(self) -> str | None:
        for spelling in (self.submission or {}).get("track"), self.path.resolve().parent.name:
            letters = re.sub(r"[^a-z0-9]", "", str(spelling).lower())
            if "nonrecord" in letters or "unlimited" in letters:
                return OPEN_TRACK
            if "10min" in letters or letters in ("record", "main"):
                return RECORD_TRACK
        return None

    def headline_scores(self) -> list[LoggedScore]:
        """Each run's score, from the line whose mean submission.json states, or else from the last line."""
        last = [log.last_score for log in self.logs]
        labels = reversed(self.logs[0].final_scores) if self.logs else ()
        shared = [label for label in labels if all(label in log.final_scores for log in self.logs)]
        candidates = [last, *([log.final_scores[label] for log in self.logs] for label in shared)]
        claimed = self.claim("val_bpb")
        return next((scores for scores in candidates if claimed and agrees(claimed, scores)), last)


def as_number(value: Any) -> float | None:
    """Entrants write numbers as numbers, as strings, or as null."""
    try:
        number = float(value.replace(",", "") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def agrees(claimed: float, scores: list[LoggedScore], key: str = "val_bpb") -> bool:
    """Whether `claimed` is the mean of the scores, as far as the rounding of both can tell."""
    room = rounding_error(repr(claimed)) + max(score.rounding for score in scores)
    return abs(claimed - fmean(getattr(score, key) for score in scores)) <= room


def claimed_seeds(submission: dict[str, Any]) -> dict[int, float | None]:
    """Return the seeds that a submission names, each with its val_bpb where it gives one."""
    seeds: dict[int, float | None] = {}
    for listing in submission.get("seeds"), submission.get("seed_results"):
        entries: Any = listing.items() if isinstance(listing, dict) else []
        if isinstance(listing, list):
            entries = [
                (item.get("seed"), item) if isinstance(item, dict) else (item, None) for item in listing
            ]
        for name, result in entries:
            if digits := re.search(r"\d+", str(name)):
                score = as_number(result.get("val_bpb") if isinstance(result, dict) else result)
                seeds[int(digits[0])] = score or seeds.get(int(digits[0]))
    return seeds


def read_record_folder(path: Path) -> RecordFolder:
    if not path.is_dir():
        raise InputError(f"{path}: no such folder. Give a record's folder.")
    submission = None
    if (path / SUBMISSION_NAME).exists():
        content = read_file(path / SUBMISSION_NAME, "submission")
        try:
            submission = parse_json_object(content)
        except ValueError as error:
            raise InputError(f"{path / SUBMISSION_NAME}: {error}. Mend it and check again.") from None
    logs, set_aside = _find_logs(path, set(claimed_seeds(submission or {})))
    return RecordFolder(path, submission, _find_code(path), logs, set_aside)


def _find_code(folder: Path) -> list[Path]:
    modules = [path for path in sorted(folder.glob("*.py")) if path.is_file()]
    modules.sort(
        key=lambda path: (path.name != SCRIPT_NAME, "train_gpt" not in path.name, "train" not in path.name)
    )
    shipped = modules[:1]
    for path in shipped:  # grows while it is walked
        imported = re.findall(rb"^\s*(?:from|import)\s+(\w+)", read_file(path, "script"), re.MULTILINE)
        shipped += [other for other in modules if other.stem.encode() in imported and other not in shipped]
    return shipped


def _find_logs(folder: Path, seeds: set[int]) -> tuple[list[TrainingLog], list[str]]:
    paths = [path for path in folder.rglob("*") if path.suffix.lower() in LOG_SUFFIXES and path.is_file()]
    paths.sort(key=lambda path: (len(path.parts), "seed" not in path.name, path))
    found = [read_log(path, path.relative_to(folder).as_posix()) for path in paths]
    names_its_runs = any(log.counts.get("seed") in seeds and log.final_scores for log in found)
    logs: list[TrainingLog] = []
    set_aside = []
    for log in found:
        if not log.final_scores:
            if log.unquantized or log.train_seconds is not None:
                set_aside.append(f"{log.name} has no final score")
        elif twin := next((other for other in logs if _same_run(log, other)), None):
            set_aside.append(f"{log.name} repeats the seed or the score of {twin.name}")
        elif names_its_runs and "seed" in log.counts and log.counts["seed"] not in seeds:
            set_aside.append(f"{log.name} has a seed that {SUBMISSION_NAME} does not list")
        else:
            logs.append(log)
    return logs, set_aside


def _same_run(log: TrainingLog, other: TrainingLog) -> bool:
    """A copy of a log must not pass for one more seed."""
    same_seed = "seed" in log.counts and log.counts["seed"] == other.counts.get("seed")
    return same_seed or (log.last_score, log.train_seconds) == (other.last_score, other.train_seconds)
