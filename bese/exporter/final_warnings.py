"""Warn about anything in a finished export that its user should know before training on it."""

import logging
import math
from pathlib import Path

from bese.corpus.chunks import CHUNK_BYTES
from bese.corpus.shards.folder import ShardFolder
from bese.corpus.shards.tokenizer import specials_strip_space
from bese.display import count_of
from bese.errors import warn
from bese.exporter.plan import BYTE_TABLE_NAME, Plan
from bese.formats.manifest import Manifest
from bese.formats.shard import DEFAULT_SHARD_TOKENS
from bese.formats.shard_formats.base import Cut

SMALL_SHARD_SHARE = 8  # If shards are smaller than a usual batch, we assume batches of an eighth of a shard.

logger = logging.getLogger(__name__)


def warn_about_export(path: Path, manifest: Manifest, plan: Plan) -> None:
    val, train, shard_format = manifest.splits["val"], manifest.splits["train"], plan.layout.format
    if val.documents < plan.val_docs:
        warn(f"the corpus has only {val.documents:,} documents, so all are validation. Lower --val-docs.")
    if not manifest.whole_corpus and not train.documents:
        warn("not even the first training document fits the token budget. Raise --max-tokens.")
    if shard_format.cut is Cut.NOWHERE and plan.shard_tokens != DEFAULT_SHARD_TOKENS:
        warn(f"--shard-tokens has no effect, since {shard_format.name} keeps each split in one file.")
    _warn_about_small_shards(manifest, plan)
    if plan.tokenizer.loss.defect:
        warn(f"scores on these shards will be wrong: {plan.tokenizer.loss.defect}.")
    elif plan.layout.has_sidecars:
        logger.info("a score must use the byte sidecars, since any table counts the CaseOps markers as text")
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


def _warn_about_small_shards(manifest: Manifest, plan: Plan) -> None:
    shard_format = plan.layout.format
    totals = [split.tokens for split in manifest.splits.values()]
    for name, split in manifest.splits.items():
        if _has_short_tail(split.tokens, plan.shard_tokens, shard_format.usual_batch):
            size = _size_with_no_short_tail(totals, split.tokens, plan.shard_tokens, shard_format.usual_batch)
            remedy = f"Export again with --shard-tokens {size} --overwrite, which evens out the shards."
        elif 0 < split.tokens < shard_format.smallest_batch:
            remedy = "Raise --val-docs." if name == "val" else "Export more text."
        else:
            continue
        last = split.shards[-1]
        warn(
            f"the last {name} shard, {last.file}, holds only {count_of(last.tokens, 'token')}. That is too "
            "small for a trainer that takes each batch from one shard, as llm.c and modded-nanogpt do. "
            f"{remedy}"
        )


def _has_short_tail(tokens: int, shard_tokens: int, usual_batch: int) -> bool:
    batch = usual_batch if shard_tokens >= usual_batch else max(shard_tokens // SMALL_SHARD_SHARE, 2)
    return tokens > shard_tokens and 0 < tokens % shard_tokens < batch


def _size_with_no_short_tail(totals: list[int], tokens: int, shard_tokens: int, usual_batch: int) -> int:
    """Spread `tokens` evenly over fewer shards, until neither split is left with a short last one."""
    for shards in range(tokens // shard_tokens, 0, -1):
        size = math.ceil(tokens / shards)
        if not any(_has_short_tail(total, size, usual_batch) for total in totals):
            return size
    return max(totals)
