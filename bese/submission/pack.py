"""Turn finished runs into a record folder."""

import dataclasses
import datetime
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from bese.arguments import as_path, check_type
from bese.bundler.packed import SOURCE_NAME
from bese.corpus.options import Location
from bese.errors import InputError
from bese.formats.files import read_file, sync_folder, write_atomically
from bese.formats.identity import file_sha256, same_data
from bese.formats.official import OFFICIAL_SET
from bese.formats.run import LOG_NAME, SCRIPT_NAME, RunSummary, load_run_summary
from bese.shards.dataset import Dataset
from bese.submission.check import check_record
from bese.submission.check_limits import RECORD_GPUS, TIME_CAP_SECONDS
from bese.submission.claims import SUBMISSION_NAME
from bese.submission.folder import NON_RECORD_TRACK, RECORD_TRACK, as_paths
from bese.submission.readme import without_folder, write_readme
from bese.submission.report import RecordReport
from bese.submission.run_shards import Accounting, open_run_shards, verify_shards
from bese.submission.shipped_code import collect_code


def pack_record(
    run_dirs: Sequence[str | os.PathLike],
    out_dir: str | os.PathLike,
    *,
    corpus: Sequence[str | os.PathLike | Location] | None = (),
    val_corpus: Sequence[str | os.PathLike | Location] | None = (),
    data_path: str | os.PathLike | None = None,
    author: str | None = None,
    github_id: str | None = None,
    name: str | None = None,
    blurb: str | None = None,
) -> Path:
    """Pack runs that differ only in their seed. `corpus` and `val_corpus` name the source text."""
    out_dir = as_path("out_dir", out_dir)
    sources = _as_corpus("corpus", corpus), _as_corpus("val_corpus", val_corpus)
    fields = {"author": author, "github_id": github_id, "name": name, "blurb": blurb}
    files = _collect_files(
        run_dirs, out_dir, data_path, fields, lambda dataset: verify_shards(dataset, *sources)
    )
    _write_folder(out_dir.resolve(), files)
    return out_dir


def try_record(
    run_dirs: Sequence[str | os.PathLike], out_dir: Path, data_path: Path | None = None, **fields: str | None
) -> RecordReport:
    """Check the record that the runs would make, and keep none of it. The shards are not verified."""
    files = _collect_files(
        run_dirs, out_dir, data_path, fields, lambda _: Accounting("", None, None, "unchecked")
    )
    with tempfile.TemporaryDirectory() as scratch:
        _write_folder(Path(scratch, "record"), files)
        return check_record(Path(scratch, "record"))


def _as_corpus(name: str, given: Any) -> list[Path | Location]:
    """Return the corpus's files and addresses. A string names one of those here, and is never the text."""
    items = (
        given if isinstance(given, Iterable) and not isinstance(given, str | bytes | Location) else [given]
    )
    return [
        Location(item)
        if isinstance(item, str)
        else item
        if isinstance(item, Location)
        else as_path(name, item)
        for item in ([] if given is None else items)
    ]


def _collect_files(
    run_dirs: Sequence[str | os.PathLike],
    out_dir: Path,
    data_path: str | os.PathLike | None,
    fields: dict[str, str | None],
    verify: Callable[[Dataset], Accounting],
) -> dict[str, bytes]:
    """Return the record's files by name. `fields` are the entrant's own words for submission.json."""
    for key, text in fields.items():
        check_type(key, text, str | None, "text")
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise InputError(f"{out_dir}: it is there already, and not an empty folder. Name a new one.")
    runs = _load_runs(as_paths("run_dirs", run_dirs))
    summaries = list(runs.values())
    first_folder, first = next(iter(runs.items()))
    submission = {
        "author": fields["author"] or _author_from_git(),
        "github_id": fields["github_id"],
        "name": fields["name"] or re.sub(r"^\d{4}-\d\d-\d\d_", "", out_dir.resolve().name),
        "blurb": fields["blurb"] or _describe_model(first),
        "date": datetime.date.today().isoformat(),
        "track": _choose_track(out_dir, summaries).removeprefix("track_"),
        **_summarize_results(summaries),
    }
    files = collect_code(first_folder, first)
    tokenizer = first_folder / first.tokenizer_file if first.tokenizer_file else None
    if tokenizer and first.tokenizer_sha256 and file_sha256(tokenizer) != first.tokenizer_sha256:
        raise InputError(f"{tokenizer}: it is not the tokenizer that this run was trained with. Restore it.")
    dataset = open_run_shards(
        summaries, tokenizer, as_path("data_path", data_path or first.settings["data_path"])
    )
    accounting = verify(dataset)
    submission |= {"val_source_bytes": accounting.source_bytes, "leaks": accounting.leaks}
    if tokenizer:
        # The file's name can say which split or transform to load it with. Older runs' copies lack that.
        summaries[0] = dataclasses.replace(first, tokenizer_file=dataset.tokenizer_copy_name)
        files[dataset.tokenizer_copy_name] = read_file(tokenizer, "tokenizer")
    files[SUBMISSION_NAME] = _write_json(submission)
    files["README.md"] = write_readme(submission, summaries, accounting, SOURCE_NAME in files).encode()
    return files | {
        f"train_seed{run.settings['seed']}.log": _read_log(folder, run) for folder, run in runs.items()
    }


def _load_runs(folders: list[Path]) -> dict[Path, RunSummary]:
    """Load each run, and refuse runs that differ in more than their seed."""
    if not folders:
        raise InputError("there is no run to pack. Give one folder for each seed.")
    runs: dict[Path, RunSummary] = {}
    first_recipe: dict[str, Any] = {}
    for folder in folders:
        run, script = load_run_summary(folder), read_file(folder / SCRIPT_NAME, "script")
        if len(script) != run.code_bytes:
            raise InputError(
                f"{folder / SCRIPT_NAME}: it was changed after the run. Restore it, or train again."
            )
        recipe = {name.upper(): value for name, value in run.recipe.items()}
        recipe["the code"] = script
        first_recipe = first_recipe or recipe
        differing = [key for key in recipe | first_recipe if recipe.get(key) != first_recipe.get(key)]
        if not all(same_data(run.data_fingerprint, other.data_fingerprint) for other in runs.values()):
            differing.append("the data")
        if differing:
            raise InputError(
                f"{folder}: it differs from {folders[0]} in {', '.join(differing)}. "
                "Pack only runs that differ in their seed."
            )
        if any(run.settings["seed"] == other.settings["seed"] for other in runs.values()):
            raise InputError(f"{folder}: seed {run.settings['seed']} is given twice. Give each seed once.")
        runs[folder] = run
    return runs


def _read_log(folder: Path, run: RunSummary) -> bytes:
    """Return the run's log, with each path cut to its last name. Others need not see a home folder."""
    log = read_file(folder / LOG_NAME, "log")
    for path in sorted(map(str, run.settings.values()), key=len, reverse=True):
        log = log.replace(os.fsencode(path), os.fsencode(without_folder(path)))
    return log


def _author_from_git() -> str:
    try:
        answer = subprocess.run(["git", "config", "user.name"], capture_output=True, check=False).stdout
    except OSError:
        answer = b""
    if not answer.strip():
        raise InputError("the record needs an author, and git has no user.name. Give --author NAME.")
    return answer.decode(errors="replace").strip()


def _write_json(submission: dict[str, Any]) -> bytes:
    """Keep accents readable, unless a field holds a character that a terminal could act on."""
    is_plain = all(value.isprintable() for value in submission.values() if isinstance(value, str))
    return json.dumps(submission, indent=2, ensure_ascii=not is_plain).encode() + b"\n"


def _describe_model(run: RunSummary) -> str:
    if run.model_file:
        return (
            f"A model of {run.parameters:,} parameters over {run.settings['vocab_size']:,} ids, {run.codec}."
        )
    shape = f"{run.settings['num_layers']} layers of width {run.settings['model_dim']}"
    shape += f" over {run.settings['vocab_size']:,} ids"
    return f"A GPT of {shape}: {run.parameters:,} parameters, {run.codec}."


def _choose_track(out_dir: Path, runs: list[RunSummary]) -> str:
    """Return the track whose folder the record goes in, or else the one that its runs qualify for."""
    starts_trained = bool(runs[0].settings.get("init_from"))
    if starts_trained and out_dir.resolve().parent.name == RECORD_TRACK:
        raise InputError(
            f"{out_dir}: the runs started from INIT_FROM, so their clock leaves out earlier training. "
            f"Pack them into {NON_RECORD_TRACK}."
        )
    if out_dir.resolve().parent.name in (RECORD_TRACK, NON_RECORD_TRACK):
        return out_dir.resolve().parent.name
    qualifies = all(
        run.ranks == RECORD_GPUS
        and OFFICIAL_SET.has_bytes(run.score.bytes)
        and "H100" in run.hardware
        and 0 < run.settings["max_wallclock_seconds"] <= TIME_CAP_SECONDS
        for run in runs
    )
    return RECORD_TRACK if qualifies and not starts_trained else NON_RECORD_TRACK


def _summarize_results(runs: list[RunSummary]) -> dict[str, Any]:
    scores = [run.score.val_bpb for run in runs]
    return {
        "val_loss": round(fmean(run.score.val_loss for run in runs), 8),
        "val_bpb": round(fmean(scores), 8),
        "val_bpb_std": round(stdev(scores), 8) if len(runs) > 1 else None,
        "score_label": runs[0].label,
        "bytes_total": max(run.artifact_bytes + run.code_bytes for run in runs),
        "bytes_code": runs[0].code_bytes,
        "seeds": [run.settings["seed"] for run in runs],
        "seed_results": {
            str(run.settings["seed"]): {
                "val_loss": round(run.score.val_loss, 8),
                "val_bpb": round(run.score.val_bpb, 8),
                "artifact_bytes": run.artifact_bytes,
                "steps": run.steps,
            }
            for run in runs
        },
        "hardware": "; ".join(dict.fromkeys(run.hardware for run in runs)),
    }


def _write_folder(folder: Path, files: dict[str, bytes]) -> None:
    """Write the files so that the folder appears whole or not at all."""
    unfinished = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
    try:
        unfinished.mkdir(parents=True)
        for name, content in files.items():
            write_atomically(unfinished / name, content)
        sync_folder(unfinished)
        unfinished.replace(folder)
        sync_folder(folder.parent)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write the record: {error.strerror}. Name another folder."
        ) from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
