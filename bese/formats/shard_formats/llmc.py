"""llm.c and modded-nanogpt use the challenge's format, with uint32 ids for a large vocabulary."""

from pathlib import Path

import numpy as np

from bese.formats.shard import MAX_VOCAB_SIZE, TOKEN_DTYPE, WIDE_TOKEN_DTYPE
from bese.formats.shard_formats.base import ShardFormat
from bese.formats.shard_formats.golf import GolfFormat


class LlmcFormat(GolfFormat):
    name = "llmc"
    usual_batch = 2**19 + 1  # The last input token needs a target.

    def id_type(self, vocab_size: int) -> np.dtype:
        return TOKEN_DTYPE if vocab_size <= MAX_VOCAB_SIZE else WIDE_TOKEN_DTYPE

    def recognizes(self, path: Path) -> bool:
        return True

    def sidecar_name(self, shard: str) -> str:
        """These trainers would read the challenge's sidecars as tokens, since `*_val_*.bin` matches them."""
        return ShardFormat.sidecar_name(self, shard)
