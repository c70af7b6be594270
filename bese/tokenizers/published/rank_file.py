"""This module reads tiktoken's files, which give each token a rank. A token's rank is also its id.

A piece that is a token becomes that token. In any other piece, the neighbours whose joined bytes have the
lowest rank join first.
"""

import numpy as np

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import foreign_bpe
from bese.tokenizers.published.known_ranks import KnownRanks
from bese.tokenizers.published.rank_lines import parse_rank_lines
from bese.tokenizers.published.token_index import TokenIndex
from bese.tokenizers.specials import CONTROL_NAMES, Specials
from bpe_fast import Batch, Model
from bpe_fast.batch import PADDING
from bpe_fast.encoding.ranked import model_from_ranks
from bpe_fast.model import MAX_TOKENS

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
