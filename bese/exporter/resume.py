"""Recognize earlier work by its content. Finished documents are read and hashed again, but not encoded."""

import dataclasses
import hashlib
import logging

from bese.corpus.chunks import Notes
from bese.corpus.hashing import hash_documents
from bese.corpus.reading import CorpusPass
from bese.exporter.plan import IMPLIED_SETTINGS, Plan, choose_layout
from bese.formats.manifest import Manifest
from bese.legacy.tokenizer import as_recorded
from bpe_fast import Batch

logger = logging.getLogger(__name__)


class ExportMismatch(Exception):
    """The folder's export is not the one asked for. The message says how it differs."""


def adapt_to_earlier_export(plan: Plan, earlier: Manifest) -> Plan:
    """Change the plan to match an export of an earlier release, which kept the tokenizer differently."""
    tokenizer = as_recorded(plan.tokenizer, earlier)
    if tokenizer is not plan.tokenizer:
        layout = choose_layout(tokenizer, plan.layout.format, plan.settings["eos"])
        return dataclasses.replace(
            plan, tokenizer=tokenizer, tokenizer_name=earlier.tokenizer.file, layout=layout
        )
    return plan


def check_same_plan(earlier: Manifest, plan: Plan) -> None:
    """Raise ExportMismatch at the first setting in which the earlier export differs from the plan."""
    wanted = plan.empty_manifest
    if _tokenizer_identity(earlier) != _tokenizer_identity(wanted):
        raise ExportMismatch("made with a different tokenizer, --split or --transform")
    settings = IMPLIED_SETTINGS | earlier.settings | {"prefix": earlier.prefix}
    for name, value in (plan.settings | {"prefix": plan.prefix}).items():
        flag, before = f"--{name.replace('_', '-')}", settings.get(name)
        if before != value and isinstance(value, bool):
            raise ExportMismatch(f"made {'with' if before else 'without'} {flag}")
        if before != value:
            raise ExportMismatch(f"made with {flag} {before} instead of {value}")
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


def skip_finished(
    reading: CorpusPass, earlier: Manifest, digest: "hashlib._Hash", complete: bool
) -> Batch | None:
    """Read past the finished documents, adding them to `digest`. Return what follows in the last batch."""
    left = finished = sum(split.documents for split in earlier.splits.values())
    rest = None
    for chunk, hashes in reading.map(hash_documents):
        digest.update(hashes[:left].data)
        if len(hashes) > left:
            rest, left = chunk.load(Notes()).section(left, len(hashes)), 0
            break
        left -= len(hashes)
    has_grown = complete and earlier.whole_corpus and rest is not None
    if left or has_grown or digest.hexdigest() != earlier.source_digest:
        raise ExportMismatch("made from a corpus that differs from this one")
    if not complete:
        logger.info(f"resuming after {finished:,} documents")
    return rest
