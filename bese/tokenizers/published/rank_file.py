"""This module reads tiktoken's files, which give each token a rank. A token's rank is also its id.

A piece that is a token becomes that token. In any other piece, the neighbours whose joined bytes have the
lowest rank join first.
"""

import hashlib
import re
import string
from typing import NamedTuple

import numpy as np

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import foreign_bpe
from bese.tokenizers.published.token_index import TokenIndex
from bese.tokenizers.specials import CONTROL_NAMES, Specials
from bpe_fast import Batch, Model
from bpe_fast.batch import PADDING
from bpe_fast.encoding.ranked import model_from_ranks
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper, kernel
from bpe_fast.model import MAX_TOKENS

# A rank file names neither its split nor its special tokens, so published ones are known by content.
# The facts come from tiktoken's `openai_public.py` and from Meta's llama-models.


class KnownRanks(NamedTuple):
    name: str
    split: str
    special_ids: dict[str, int]  # The keys are names, and a token's text is `<|name|>`.
    bos: str = "endoftext"
    eos: str = "endoftext"


def _numbered(first_id: int, *names: str) -> dict[str, int]:
    return {name: token for token, name in enumerate(names, first_id)}


def _reserved(kind: str, start: int, stop: int) -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(start, stop)]


_FIM = ("fim_prefix", "fim_middle", "fim_suffix")
_META_MARKS = ("begin_of_text", "end_of_text")
_LLAMA_3_NAMES = (
    *_META_MARKS, *_reserved("", 0, 2), "finetune_right_pad_id", "step_id", "start_header_id",
    "end_header_id", "eom_id", "eot_id", "python_tag", "image", *_reserved("", 2, 246),
)  # fmt: skip
_LLAMA_4_NAMES = (
    *_META_MARKS, *_FIM, "header_start", "header_end", "eom", "eot", "step",
    *_reserved("text_post_train_", 0, 6), "python_start", "python_end", "finetune_right_pad",
    *_reserved("text_post_train_", 8, 69), "image_start", "image_end", *_reserved("vision_", 0, 2),
    "tile_x_separator", "tile_y_separator", *_reserved("vision_", 2, 6), "image", *_reserved("vision_", 6, 7),
    "patch", *_reserved("vision_", 7, 1048), *_reserved("reasoning_", 0, 8),
    "reasoning_thinking_start", "reasoning_thinking_end", *_reserved("", 0, 904),
)  # fmt: skip

# Each key is the first 12 digits of the file's SHA-256.
KNOWN_RANKS = {
    "306cd27f03c1": KnownRanks("r50k", "gpt2", {"endoftext": 50256}),
    "94b5ca7dff4d": KnownRanks("p50k", "gpt2", {"endoftext": 50256}),
    "223921b76ee9": KnownRanks(
        "cl100k", "cl100k", _numbered(100257, "endoftext", *_FIM) | {"endofprompt": 100276}
    ),
    "446a9538cb6c": KnownRanks("o200k", "o200k", {"endoftext": 199999, "endofprompt": 200018}),
    "82e9d31979e9": KnownRanks("Llama 3", "llama3", _numbered(128000, *_LLAMA_3_NAMES), *_META_MARKS),
    "d0bdbaf59b07": KnownRanks("Llama 4", "o200k", _numbered(200000, *_LLAMA_4_NAMES), *_META_MARKS),
}


def recognise(content: bytes) -> KnownRanks | None:
    """Return the facts of a published file, or None. Line ends and spacing are ignored, as editors vary."""
    if known := _look_up(content):
        return known
    words = content.split()
    return _look_up(b"\n".join(map(b" ".join, zip(words[::2], words[1::2], strict=False))) + b"\n")


def _look_up(content: bytes) -> KnownRanks | None:
    return KNOWN_RANKS.get(hashlib.sha256(content).hexdigest()[:12])


MAX_TOKEN_BYTES = 2048


def parse_rank_file(content: bytes, split: str, known: KnownRanks | None) -> Tokenizer:
    """Return the tokenizer, or raise ValueError. An unknown file gets our control tokens in its free ids."""
    tokens, ranks = parse_rank_lines(content)
    bpe = _build_bpe(tokens, ranks, split) if known else ranked_bpe(tokens, ranks, split)
    if known:
        ids = {f"<|{name}|>": token for name, token in known.special_ids.items()}
        specials = Specials.published(ids, {}, known.special_ids[known.bos], known.special_ids[known.eos])
    else:
        free_ids = np.setdiff1d(np.arange(len(ranks) + len(CONTROL_NAMES)), ranks)
        specials = Specials.standard(free_ids[: len(CONTROL_NAMES)].tolist())
    return Tokenizer(foreign_bpe(bpe, specials))


def ranked_bpe(tokens: Batch, ids: np.ndarray, split: str) -> Model:
    """Check the tokens, and return the model in which the token with the lower id joins first."""
    lengths = np.diff(tokens.offsets)
    if lengths.max() > MAX_TOKEN_BYTES:
        raise ValueError(
            f"token {ids[lengths.argmax()]} is longer than the limit of {MAX_TOKEN_BYTES:,} bytes"
        )
    if ids.max() >= MAX_TOKENS:
        raise ValueError(f"it has the id {ids.max():,}, and the limit is {MAX_TOKENS - 1:,}")
    if (counts := np.bincount(ids)).max() > 1:
        raise ValueError(f"two lines have the rank {counts.argmax()}")
    first_ids = ids[TokenIndex(tokens).firsts]
    if (first_ids != ids).any():
        line = (first_ids != ids).argmax()
        raise ValueError(f"ranks {first_ids[line]} and {ids[line]} have the same token")
    return _build_bpe(tokens, ids, split)


def _build_bpe(tokens: Batch, ids: np.ndarray, split: str) -> Model:
    """Return the model without checking the tokens. A file that is known by its hash needs no check."""
    lengths = np.diff(tokens.offsets)
    is_byte, is_merged = lengths == 1, lengths > 1
    byte_ids = np.full(256, -1)
    byte_ids[tokens.data[tokens.offsets[:-1][is_byte]]] = ids[is_byte]
    if (byte_ids < 0).any():
        raise ValueError(f"it lacks {(byte_ids < 0).sum()} of the 256 bytes")
    data = np.pad(tokens.data[: tokens.size][np.repeat(is_merged, lengths)], (0, PADDING))
    merged = Batch(data, np.pad(np.cumsum(lengths[is_merged]), (1, 0)))
    return model_from_ranks(merged, ids[is_merged], ids[is_merged], byte_ids, split, whole_pieces=True)


# ---- Each line has a token's bytes in base64, then its rank. A kernel parses them for speed. ----

LINE = re.compile(rb"([A-Za-z0-9+/]+={0,2})[ \t]+(\d{1,9})\s")
BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
SIXTETS = np.array([BASE64.find(byte) for byte in range(256)], np.int8)  # -1 for any other byte
RANK_DIGITS = 9


def parse_rank_lines(content: bytes) -> tuple[Batch, np.ndarray]:
    """Return the tokens and their ranks, in the file's order. Raise ValueError for a malformed line.

    >>> tokens, ranks = parse_rank_lines(b"IQ== 0\\naGk= 7\\n")
    >>> tokens.to_list(), ranks.tolist()
    ([b'!', b'hi'], [0, 7])
    """
    most = len(content) // 4 + 1
    tokens = Batch(np.empty(len(content) + PADDING, np.uint8), np.zeros(most + 1, np.int64))
    ranks = np.empty(most, np.int64)
    count, stop = _parse(np.frombuffer(content + b"\n", np.uint8), SIXTETS, tokens, ranks)
    if stop <= len(content):
        raise ValueError(f"line {len((content[:stop] + b'.').splitlines())} is not base64 and a rank")
    return Batch(tokens.data, tokens.offsets[: count + 1]), ranks[:count]


@helper
def _skip_blanks(content: np.ndarray, at: int) -> int:
    while get(content, at) == ord(" ") or get(content, at) == ord("\t"):
        at += 1
    return at


@helper
def _ends_line(content: np.ndarray, at: int) -> bool:
    return get(content, at) == ord("\n") or get(content, at) == ord("\r")


@kernel
def _parse(content: np.ndarray, sixtets: np.ndarray, tokens: Batch, ranks: np.ndarray) -> tuple[int, int]:
    """Return the number of tokens, and where reading stopped. `content` ends with a newline."""
    at = count = written = 0
    while at < len(content):
        start = at = _skip_blanks(content, at)
        if not _ends_line(content, at):
            bits = held = 0
            while get(sixtets, get(content, at)) >= 0:
                bits, held = (bits << 6 | get(sixtets, get(content, at))) & 0xFFFF, held + 6
                if held >= 8:
                    held -= 8
                    put(tokens.data, written, bits >> held)
                    written += 1
                at += 1
            padding = at
            while get(content, at) == ord("="):
                at += 1
            is_empty = padding == start and at == start + 1  # Whisper's file ends with such a token.
            if not is_empty and ((at - start) % 4 or at - padding > 2):
                return count, start

            gap, rank = at, 0
            digits = at = _skip_blanks(content, at)
            while ord("0") <= get(content, at) <= ord("9") and at < digits + RANK_DIGITS:
                at, rank = at + 1, 10 * rank + get(content, at) - ord("0")
            if gap == digits or digits == at or not _ends_line(content, _skip_blanks(content, at)):
                return count, start
            at, ranks[count], tokens.offsets[count + 1] = _skip_blanks(content, at), rank, written
            count += 1
        at += 1
    return count, at
