"""nanoGPT reads `train.bin` and `val.bin`, which hold uint16 ids and nothing else."""

import re
from pathlib import Path

from bese.formats.shard import SPLITS
from bese.formats.shard_formats.base import Cut, FoundShard, ShardFormat


class NanoGptFormat(ShardFormat):
    name = "nanogpt"
    cut = Cut.NOWHERE
    own_names = re.compile(r"(train|val)\.bin")

    def shard_name(self, prefix: str, split: str, number: int) -> str:
        return f"{split}.bin"

    def find_shards(self, folder: Path) -> list[FoundShard]:
        return [FoundShard(f"{split}.bin", split) for split in SPLITS if (folder / f"{split}.bin").exists()]
