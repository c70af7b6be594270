"""Verify the shards that a record's runs used, and find the export options that write them again."""

from pathlib import Path
from typing import Any, NamedTuple

import bese
from bese.errors import InputError
from bese.formats.dataset import open_dataset
from bese.formats.identity import same_data
from bese.formats.manifest import find_manifest
from bese.formats.run import RunSummary

EXPORT_DEFAULTS = {"max_tokens": 0, "special_text": "text"}  # the settings that change the tokens


class AccountingError(RuntimeError):
    """The runs' shards fail verification, so their scores cannot be trusted."""


class Accounting(NamedTuple):
    markdown: str
    export_options: dict[str, Any]  # of `bese export`, to write the same tokens again
    source_bytes: int | None  # of the validation text; known only with the corpus


def verify_shards(
    runs: list[RunSummary], tokenizer: Path, shards: Path, corpus: list[Path]
) -> Accounting | None:
    """Return None for shards with no manifest, unless a corpus asks for their verification."""
    if not shards.is_dir():
        raise InputError(f"{shards}: the runs' shards are gone. Say where they are now with --data.")
    fingerprint = open_dataset(shards, tokenizer).fingerprint()
    if not all(same_data(run.data_fingerprint, fingerprint) for run in runs):
        raise InputError(f"{shards}: these are not the shards that the runs used. Name those with --data.")
    manifest = find_manifest(shards)
    if not manifest and not corpus:
        return None
    report = bese.verify(shards, corpus or None, tokenizer=tokenizer)
    facts = report.to_dict()
    if not report.ok:
        causes = " ".join(problem["message"] for problem in facts["problems"])
        raise AccountingError(f"{shards}: the byte accounting fails, so nothing was packed. {causes}")
    validation = facts["splits"]["val"]
    options = {"val_docs": validation["documents"]}
    if manifest:
        options |= manifest.reader
        for name, default in EXPORT_DEFAULTS.items():
            if manifest.settings.get(name, default) != default:
                options[name] = manifest.settings[name]
    report.differences.clear()  # Their excerpts would put corpus text into the record.
    return Accounting(report.to_markdown(), options, validation["source_bytes"])
