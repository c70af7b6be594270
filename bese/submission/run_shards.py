"""Verify the shards that a record's runs used, and find the export flags that write them again."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import bese
from bese.errors import AccountingError, InputError
from bese.formats.identity import same_data
from bese.formats.run import RunSummary
from bese.shards.dataset import Dataset, open_dataset
from bese.shards.manifest import Manifest, find_manifest

# A README gives these settings of the export, unless they have these values.
EXPORT_DEFAULTS = {
    "prefix": "fineweb",
    "shard_format": "golf",
    "eos": False,
    "shard_tokens": 100_000_000,
    "max_tokens": 0,
    "special_text": "text",
}


class Accounting(NamedTuple):
    """What a record's README and JSON say about its shards."""

    markdown: str  # the report of `bese verify`
    export_options: dict[str, Any] | None  # With these, `bese export` writes the same tokens again.
    source_bytes: int | None  # the validation text's size, or None if no corpus was given
    leaks: str  # "none", "published" for the challenge's own overlap, or "unchecked"


def open_run_shards(runs: list[RunSummary], tokenizer: Path | None, shards: Path) -> Dataset:
    if not shards.is_dir():
        raise InputError(f"{shards}: the runs' shards are gone. Say where they are now with --data.")
    settings = runs[0].settings
    dataset = open_dataset(
        shards, tokenizer, vocab_size=settings["vocab_size"], bos_id=settings.get("bos_id", -1)
    )
    if not all(same_data(run.data_fingerprint, dataset.fingerprint()) for run in runs):
        raise InputError(f"{shards}: these are not the shards that the runs used. Name those with --data.")
    return dataset


def verify_shards(dataset: Dataset, corpus: list[Any], val_corpus: list[Any]) -> Accounting:
    """Raise AccountingError if the shards miscount their bytes, or train on their validation text."""
    shards, manifest = dataset.folder, find_manifest(dataset.folder)
    options: dict[str, Any] = {"val_corpus": val_corpus or None}
    if not manifest:  # An export's manifest says these itself.
        has_bos = dataset.bos_id is not None and (dataset.validation_tokens() == dataset.bos_id).any()
        options |= {"tokenizer": dataset.tokenizer_file, "bos_id": dataset.bos_id if has_bos else "none"}
    report = bese.verify(shards, corpus or None, **options)
    if not report.ok:
        errors = {problem.code: problem.message for problem in report.problems if problem.severity == "error"}
        fault = (
            "validation text was trained on"
            if "validation_in_training" in errors
            else "the byte accounting fails"
        )
        causes = " ".join(f"{code}: {message}" for code, message in errors.items())
        raise AccountingError(f"{shards}: {fault}, so nothing was packed. {causes}")
    validation, export_options = report.splits["val"], None
    if manifest:
        export_options = _options_of_export(manifest)
    elif corpus and dataset.tokenizer_file and validation.documents:
        export_options = {"val_corpus": "VALIDATION"} if val_corpus else {"val_docs": validation.documents}
    leaks = {None: "unchecked", 0: "none"}.get(report.validation_in_training, "published")
    report.differences.clear()  # Their excerpts would put corpus text into the record.
    return Accounting(report.to_markdown(), export_options, validation.source_bytes, leaks)


def _options_of_export(manifest: Manifest) -> dict[str, Any]:
    selection, settings = manifest.selection, manifest.settings | {"prefix": manifest.prefix}
    options: dict[str, Any] = {"val_corpus": "VALIDATION"} if selection.validation == "given" else {}
    for name, value in re.findall(r"--(\S+)(?: ([^-]\S*))?", " ".join(selection.flags())):
        options[name] = value or True
    if selection.leaks == "unchecked":  # It has just been checked, so there is nothing to keep.
        del options["leaks"]
    options |= {
        name: settings[name] for name, usual in EXPORT_DEFAULTS.items() if settings.get(name, usual) != usual
    }
    return options | {name: value for name, value in manifest.reader.items() if name != "legacy"}
