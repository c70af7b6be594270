"""This module reads Mistral's tekken.json, whose ranked tokens follow a block of ids for special tokens."""

from typing import Any

import numpy as np

from bese.formats.files import typed_field
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import foreign_bpe
from bese.tokenizers.published.rank_file import parse_rank_lines, ranked_bpe
from bese.tokenizers.specials import Specials, check_special_texts
from bpe_fast.model import MAX_TOKENS
from bpe_fast.split.table import split_with_pattern

# Files up to version 7 need not list their special tokens. These are the names in Mistral's mistral-common.
UNLISTED_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip


def is_tekken(record: dict[str, Any]) -> bool:
    return isinstance(record.get("config"), dict) and "vocab" in record


def parse_tekken(record: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer, or raise ValueError. The sections on images and audio do not affect text."""
    config = record["config"]
    split = split_with_pattern(typed_field(config, "pattern", str))
    if split is None:
        raise ValueError(f"its pattern {config['pattern']} is not supported")
    size = typed_field(config, "default_vocab_size", int)
    reserved = typed_field(config, "default_num_special_tokens", int)
    if not 0 < reserved < size <= MAX_TOKENS:
        raise ValueError(f"it cannot have {size:,} ids of which {reserved:,} are special")
    try:
        lines = [f"{row['token_bytes']} {row['rank']}" for row in record["vocab"][: size - reserved]]
        tokens, ranks = parse_rank_lines("\n".join(lines).encode())
    except (KeyError, TypeError, ValueError):
        raise ValueError('each entry of "vocab" needs a rank and base64 token_bytes') from None
    if not np.array_equal(ranks, np.arange(size - reserved)):
        raise ValueError(f'"vocab" must list the ranks from 0 to {size - reserved - 1:,} in order')
    return Tokenizer(foreign_bpe(ranked_bpe(tokens, ranks + reserved, split), _specials(record, reserved)))


def _specials(record: dict[str, Any], count: int) -> Specials:
    names = dict(enumerate(UNLISTED_SPECIALS[:count]))
    if record.get("special_tokens") is not None:
        rows = typed_field(record, "special_tokens", list)
        names = {typed_field(row, "rank", int): typed_field(row, "token_str", str) for row in rows}
    ids = {names.get(token, f"<SPECIAL_{token}>"): token for token in range(count)}
    if len(ids) < count or not names.keys() <= set(range(count)) or "<s>" not in ids:
        raise ValueError(f"its special tokens must be distinct, have ids below {count:,}, and include <s>")
    check_special_texts(list(ids.keys() - {"<unk>", "<pad>"}))
    return Specials.published(ids, {}, ids["<s>"], ids.get("</s>"), ids.get("<pad>"))
