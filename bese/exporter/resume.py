"""Recognising earlier work. The finished documents are read and hashed again, but not encoded."""

import hashlib
import logging

from bese.corpus.chunks import Notes
from bese.corpus.hashing import hash_documents
from bese.corpus.reading import Pass
from bese.exporter.plan import Plan
from bese.formats.manifest import Manifest
from bpe_fast import Batch

logger = logging.getLogger(__name__)


class AnotherExport(Exception):
    """The folder's export is not the one asked for. The message says how it differs."""


def check_same_plan(earlier: Manifest, plan: Plan) -> None:
    wanted = plan.empty_manifest
    if (earlier.tokenizer.file, earlier.tokenizer.sha256) != (wanted.tokenizer.file, wanted.tokenizer.sha256):
        raise AnotherExport("made with a different tokenizer")
    for name, value in (wanted.settings | {"prefix": plan.prefix}).items():
        if (before := earlier.settings.get(name, earlier.prefix)) != value:
            raise AnotherExport(f"made with --{name.replace('_', '-')} {before} instead of {value}")


def skip_finished(reading: Pass, earlier: Manifest, digest: "hashlib._Hash", complete: bool) -> Batch | None:
    """Read past the finished documents, adding them to `digest`. Returns what follows in the last batch."""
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
