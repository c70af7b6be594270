"""Verify the shards that a record's runs used, and find the export options that write them again."""

from pathlib import Path
from typing import Any, NamedTuple

import bese
from bese.errors import AccountingError, InputError
from bese.formats.dataset import Dataset, open_dataset
from bese.formats.identity import same_data
from bese.formats.manifest import find_manifest
from bese.formats.run import RunSummary

# A README leaves out the export's settings that have these values.
EXPORT_DEFAULTS = {"prefix": "fineweb", "shard_tokens": 100_000_000, "max_tokens": 0, "special_text": "text"}


class Accounting(NamedTuple):
    """What a record's README and JSON say about its shards."""

    markdown: str  # the report of `bese verify`
    export_options: dict[str, Any]  # the options with which `bese export` writes the same tokens again
    source_bytes: int | None  # the validation text's size, or None if no corpus was given


def open_run_shards(runs: list[RunSummary], tokenizer: Path, shards: Path) -> Dataset:
    if not shards.is_dir():
        raise InputError(f"{shards}: the runs' shards are gone. Say where they are now with --data.")
    dataset = open_dataset(shards, tokenizer)
    if not all(same_data(run.data_fingerprint, dataset.fingerprint()) for run in runs):
        raise InputError(f"{shards}: these are not the shards that the runs used. Name those with --data.")
    return dataset


def verify_shards(dataset: Dataset, corpus: list[Path]) -> Accounting | None:
    """Verify the shards. Return None if there is neither a manifest nor a corpus to verify them against."""
    shards, manifest = dataset.folder, find_manifest(dataset.folder)
    if not manifest and not corpus:
        return None
    # An export's own copy of the tokenizer says in its name how it was loaded.
    report = bese.verify(shards, corpus or None, tokenizer=None if manifest else dataset.tokenizer_file)
    facts = report.to_dict()
    if not report.ok:
        causes = " ".join(problem["message"] for problem in facts["problems"])
        raise AccountingError(f"{shards}: the byte accounting fails, so nothing was packed. {causes}")
    validation = facts["splits"]["val"]
    options = {"val_docs": validation["documents"]}
    if manifest:
        settings = manifest.settings | {"prefix": manifest.prefix} | options
        options = {name: value for name, value in settings.items() if value != EXPORT_DEFAULTS.get(name)}
        options |= manifest.reader
    report.differences.clear()  # Their excerpts would put corpus text into the record.
    return Accounting(report.to_markdown(), options, validation["source_bytes"])
