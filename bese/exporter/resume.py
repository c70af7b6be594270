"""Recognize earlier work that was made with the same tokenizer and settings."""

import dataclasses

from bese.exporter.plan import Plan, choose_layout
from bese.formats.manifest import Manifest
from bese.formats.shard_formats.layout import Layout
from bese.legacy.tokenizer import as_recorded


class ExportMismatch(Exception):
    """The folder's export is not the one asked for. The message says how it differs."""


def adapt_to_earlier_export(plan: Plan, earlier: Manifest) -> Plan:
    """Change the plan to match an earlier export, whose release may have kept the tokenizer differently."""
    tokenizer = as_recorded(plan.tokenizer, earlier)
    if tokenizer is not plan.tokenizer:
        layout = choose_layout(tokenizer, plan.layout.format, plan.settings["eos"])
        plan = dataclasses.replace(
            plan, tokenizer=tokenizer, tokenizer_name=earlier.tokenizer.file, layout=layout
        )
    has_sidecars = Layout.of(earlier).has_sidecars or not tokenizer.table_counts_source
    return dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, has_sidecars=has_sidecars))


def check_same_plan(earlier: Manifest, plan: Plan) -> None:
    """Raise ExportMismatch at the first setting in which the earlier export differs from the plan."""
    wanted = plan.empty_manifest
    if _tokenizer_identity(earlier) != _tokenizer_identity(wanted):
        raise ExportMismatch("made with a different tokenizer, --split or --transform")
    settings = earlier.settings | {"prefix": earlier.prefix}
    for name, value in (plan.settings | {"prefix": plan.prefix}).items():
        flag, before = f"--{name.replace('_', '-')}", settings.get(name)
        if before != value and isinstance(value, bool):
            raise ExportMismatch(f"made {'with' if before else 'without'} {flag}")
        if before != value:
            raise ExportMismatch(f"made with {flag} {before} instead of {value}")
    if earlier.selection != wanted.selection:
        raise ExportMismatch("whose documents were selected otherwise")
    if earlier.layout != wanted.layout or not _has_planned_names(earlier, plan):
        raise ExportMismatch("whose files are laid out differently")


def _tokenizer_identity(manifest: Manifest) -> tuple[str, str, int]:
    """Return what identifies a tokenizer."""
    return manifest.tokenizer.file, manifest.tokenizer.sha256, manifest.tokenizer.bos_id


def _has_planned_names(manifest: Manifest, plan: Plan) -> bool:
    return all(
        shard.file_names() == plan.layout.file_names(plan.prefix, name, number)
        for name, split in manifest.splits.items()
        for number, shard in enumerate(split.shards)
    )
