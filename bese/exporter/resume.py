"""Recognize earlier work by its content. Finished documents are read and hashed again, but not encoded."""

import dataclasses
import hashlib
import logging

from bese.corpus.chunks import Notes
from bese.corpus.hashing import hash_documents
from bese.corpus.reading import CorpusPass
from bese.corpus.shards.tokenizer import transform_of
from bese.exporter.plan import IMPLIED_SETTINGS, Plan, choose_layout
from bese.formats.manifest import Manifest
from bese.tokenizers.parsing import as_recorded
from bpe_fast import Batch

logger = logging.getLogger(__name__)


class AnotherExport(Exception):
    """The folder's export is not the one asked for. The message says how it differs."""


def as_begun(plan: Plan, earlier: Manifest) -> Plan:
    """Adapt the plan to an export for which the first release read the same tokenizer file otherwise."""
    tokenizer = as_recorded(plan.tokenizer, earlier.tokenizer)
    if tokenizer is not plan.tokenizer:  # It gave some published files other special ids.
        layout = choose_layout(tokenizer, plan.layout.format, plan.settings["eos"])
        return dataclasses.replace(
            plan, tokenizer=tokenizer, tokenizer_name=earlier.tokenizer.file, layout=layout
        )
    wanted = plan.empty_manifest
    if (
        earlier.tokenizer.sha256 == wanted.tokenizer.sha256
        and transform_of(earlier) == transform_of(wanted) == "none"
    ):
        return dataclasses.replace(
            plan, tokenizer_name=earlier.tokenizer.file
        )  # Its name noted no transform.
    return plan


def check_same_plan(earlier: Manifest, plan: Plan) -> None:
    wanted = plan.empty_manifest
    transforms = transform_of(earlier), transform_of(wanted)
    if earlier.tokenizer.sha256 == wanted.tokenizer.sha256 and transforms[0] != transforms[1]:
        raise AnotherExport(f"made with --transform {transforms[0]} instead of {transforms[1]}")
    if _tokenizer_identity(earlier) != _tokenizer_identity(wanted):
        raise AnotherExport("made with a different tokenizer")
    settings = IMPLIED_SETTINGS | earlier.settings | {"prefix": earlier.prefix}
    for name, value in (plan.settings | {"prefix": plan.prefix}).items():
        flag, before = f"--{name.replace('_', '-')}", settings.get(name)
        if before != value and isinstance(value, bool):
            raise AnotherExport(f"made {'with' if before else 'without'} {flag}")
        if before != value:
            raise AnotherExport(f"made with {flag} {before} instead of {value}")
    if earlier.layout != wanted.layout or not _has_planned_names(earlier, plan):
        raise AnotherExport("whose files are laid out differently")


def _tokenizer_identity(manifest: Manifest) -> tuple[str, str, int]:
    """The copy's name holds the choices that its file cannot, and a release may have corrected its BOS."""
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
        raise AnotherExport("made from a corpus that differs from this one")
    if not complete:
        logger.info(f"resuming after {finished:,} documents")
    return rest
