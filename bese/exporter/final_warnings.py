"""Warn about anything in a finished export that its user should know before training on it."""

import logging
from pathlib import Path

from bese.corpus.chunks import CHUNK_BYTES
from bese.display import count_of
from bese.errors import warn
from bese.exporter.plan import BYTE_TABLE_NAME, Plan
from bese.shards.folder import ShardFolder
from bese.shards.manifest import Manifest
from bese.shards.tokenizer import specials_strip_space

logger = logging.getLogger(__name__)


def warn_about_export(path: Path, manifest: Manifest, plan: Plan) -> None:
    if plan.layout.has_sidecars:
        logger.info(
            "a score must use the byte sidecars, since this tokenizer's table would count too many bytes"
        )
    elif miscount := plan.tokenizer.model.challenge_miscount or _missed_first_spaces(path, plan):
        warn(f"the challenge's script would miscount this model: {miscount}. Score with {BYTE_TABLE_NAME}.")
    if manifest.dropped_bytes:
        _warn_about_dropped_bytes(manifest.dropped_bytes, plan)
    if manifest.unknown_tokens:
        warn(f"{manifest.unknown_tokens:,} tokens are <unk>, so text that is outside the vocabulary is lost.")


def _warn_about_dropped_bytes(dropped: int, plan: Plan) -> None:
    causes = []
    if missing := plan.tokenizer.missing_bytes:
        causes.append(f"The vocabulary cannot spell the byte values {missing.hex(' ')}.")
    if plan.special_text == "token" and specials_strip_space(plan.tokenizer):
        causes.append("A special token swallows the white space beside it.")
    warn(
        f"the tokenizer dropped {count_of(dropped, 'byte')} of the corpus, as its own library would. "
        f"{' '.join(causes)}"
    )


def _missed_first_spaces(path: Path, plan: Plan) -> str:
    """Describe the spaces after BOS that this model keeps and the challenge's script does not count."""
    tokenizer, bos = plan.tokenizer, plan.layout.marks.bos
    table = tokenizer.model.challenge_table()
    if table is None or bos is None:
        return ""
    if not tokenizer.lossless and tokenizer.byte_table().is_boundary_token[bos]:
        return ""
    stream, missed = ShardFolder.open(path).stream("val"), 0
    for start in range(0, stream.tokens, CHUNK_BYTES):
        tokens = stream.read(start, start + CHUNK_BYTES + 1)
        missed += int(table.has_leading_space[tokens[1:][tokens[:-1] == bos]].sum())
    return f"it misses the space that begins {count_of(missed, 'validation document')}" if missed else ""
