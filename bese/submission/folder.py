"""Find record folders, and read one as data. Its code is never run or imported."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bese.arguments import as_path
from bese.bundler.packed import is_packed, unpack_script
from bese.errors import InputError
from bese.formats.files import read_file
from bese.formats.run import SCRIPT_NAME
from bese.submission.claims import SUBMISSION_NAME, Claims, read_claims
from bese.submission.logs import LoggedRun, read_log

RECORD_TRACK, NON_RECORD_TRACK = "track_10min_16mb", "track_non_record_16mb"
LOG_SUFFIXES = (".log", ".txt", ".out")
MAX_RUNS, MAX_FINAL_SCORES = 1_000, 10_000
DATED_NAME = re.compile(r"\d{4}-\d\d-\d\d")
IMPORT = re.compile(
    r"(?:^|;|try:)[ \t]*(?:from[ \t]+\.?(\w++)[\w.]*+[ \t]+import|import[ \t]+([\w., \t]+))", re.MULTILINE
)


@dataclass(frozen=True)
class RecordFolder:
    path: Path
    claims: Claims
    code_files: list[Path]  # the training script, then the folder's modules that it imports
    runs: list[LoggedRun]  # finished or not, without the runs that copy another
    copies: list[str]  # a sentence about each run that was left out as a copy

    @property
    def finished_runs(self) -> list[LoggedRun]:
        return [run for run in self.runs if run.final_scores]

    def track(self) -> str | None:
        """Return the track whose folder the record lies in, or else the one that it names."""
        parent = self.path.resolve().parent.name
        if parent in (RECORD_TRACK, NON_RECORD_TRACK):
            return parent
        for spelling in self.claims.fields.get("track"), parent:
            letters = re.sub(r"[^a-z0-9]", "", spelling.lower()) if isinstance(spelling, str) else ""
            if "nonrecord" in letters or "unlimited" in letters:
                return NON_RECORD_TRACK
            if "10min" in letters or letters in ("record", "main"):
                return RECORD_TRACK
        return None


def as_paths(name: str, values: Any) -> list[Path]:
    """Return the paths of an argument that is one path or several."""
    several = values if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    return [as_path(name, value) for value in several]


def holds_records(folder: Path) -> bool:
    """Return True for a folder of records, such as a track, and False for a record's own folder."""
    if not folder.is_dir() or _find_submission(folder) or (folder / SCRIPT_NAME).exists():
        return False
    return folder.resolve().name.startswith("track_") or any(
        child.name.startswith("track_") or _find_submission(child) or _is_dated_record(child, folder)
        for child in _subfolders(folder)
    )


def find_records(paths: Iterable[Path]) -> list[Path]:
    """Return each record that the paths name or hold, once."""
    found: dict[Path, Path] = {}
    for path in paths:
        _require_folder(path)
        records = [path]
        if holds_records(path):
            records = []
            for child in _subfolders(path):
                records += _subfolders(child) if holds_records(child) else [child]
        if not records:
            raise InputError(f"{path}: it holds no record. Give a record's folder, or a folder of them.")
        for record in records:
            found.setdefault(record.resolve(), record)
    return list(found.values())


def read_record_folder(path: Path) -> RecordFolder:
    _require_folder(path)
    submission = _find_submission(path)
    claims = read_claims(submission) if submission else Claims()
    runs, copies = _read_runs(path)
    stated_sizes = {claims.number("bytes_code"), *(run.counts.get("code_bytes") for run in runs)}
    return RecordFolder(path, claims, _find_code(path, stated_sizes), runs, copies)


def _require_folder(path: Path) -> None:
    if not path.is_dir():
        cause = "it is a file" if path.exists() else "no such folder"
        raise InputError(f"{path}: {cause}. Give a record's folder.")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    )


def _is_dated_record(child: Path, parent: Path) -> bool:
    """Return True for a dated folder in an undated one. A dated folder in a record may just hold logs."""
    return bool(DATED_NAME.match(child.name)) and not DATED_NAME.match(parent.resolve().name)


def _find_submission(folder: Path) -> Path | None:
    paths = [path for path in folder.iterdir() if re.fullmatch(r"submission.*\.json", path.name.lower())]
    files = (path for path in paths if path.is_file())
    return min(files, key=lambda path: (path.name.lower() != SUBMISSION_NAME, path.name), default=None)


def _find_code(folder: Path, stated_sizes: set[float | None]) -> list[Path]:
    """Return the training script, and every file of the folder that it imports, however indirectly."""
    scripts = _find_files(folder, "*.py") or _find_files(folder, "**/*.py")
    if not scripts:
        return []

    def preference(path: Path) -> tuple[bool, ...]:
        has_stated_size = path.stat().st_size in stated_sizes
        return path.name == SCRIPT_NAME, has_stated_size, "train_gpt" in path.name, "train" in path.name

    script = max(scripts, key=preference)
    modules = {path.stem: [path] for path in scripts if path.parent == script.parent and path != script}
    # A link to a folder can lead anywhere on the disk, so it is not followed.
    packages = [path for path in _subfolders(script.parent) if not path.is_symlink()]
    modules |= {path.name: files for path in packages if (files := _find_files(path, "**/*.py"))}
    shipped, unread = [script], [script]
    while unread:
        for name in _imported_names(unread.pop()):
            imported = modules.pop(name, [])
            shipped += imported
            unread += imported
    return shipped


def _find_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match. Hidden ones, such as those in .venv or macOS's ._ files, are left out."""
    paths = (path for path in folder.glob(pattern) if path.is_file())
    return sorted(
        path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _imported_names(path: Path) -> list[str]:
    content = read_file(path, "script")
    try:
        text = unpack_script(content) if is_packed(content) else content.decode(errors="replace")
    except InputError:
        return []  # The check of the source reports a damaged packed script.
    names = []
    for module, listed in IMPORT.findall(text):
        names += [module] if module else re.findall(r"(?:^|,)\s*(\w+)", listed)
    return names


def _read_runs(folder: Path) -> tuple[list[LoggedRun], list[str]]:
    """Return the runs in the folder's logs, and a sentence about each copy that was left out."""
    paths = [path for path in _find_files(folder, "**/*") if path.suffix.lower() in LOG_SUFFIXES]
    # Of two equal logs the first is kept, so the one nearer the top and named for its seed comes first.
    paths.sort(key=lambda path: (len(path.parts), "seed" not in path.name, path))
    found = [run for path in paths for run in read_log(path, path.relative_to(folder).as_posix())]
    if len(found) > MAX_RUNS or sum(len(run.final_scores) for run in found) > MAX_FINAL_SCORES:
        raise InputError(
            f"{folder}: its logs hold more than {MAX_RUNS:,} runs or {MAX_FINAL_SCORES:,} final scores. "
            "Keep only the record's own logs in it."
        )
    # A copy must not pass for one more seed, even if its seed or its name was changed.
    originals: dict[object, LoggedRun] = {}
    copies = []
    for run in found:
        figures = (
            *run.final_scores.values(),
            *run.eval_seconds.values(),
            run.train_seconds,
            run.model_bytes(0),
        )
        original = originals.setdefault(figures, run)
        if original is not run:
            copies.append(f"{run.name} repeats the figures of {original.name}")
    return list(originals.values()), copies
