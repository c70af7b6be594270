"""Read the training batches. A batch depends only on its step, so resuming needs no loader state."""

from bisect import bisect_right
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate, count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bese.formats.shard import count_shard_tokens, map_shard
from bese.gpt.models.contract import UNSCORED
from bese.gpt.runtime import Runtime
from bese.gpt.settings.config import Config

MAX_OPEN_SHARDS = 128  # Each mapped shard holds a file descriptor, and a process often has only 1,024.


class TokenRing:
    """This reads the shards as one endless stream, in which the first follows the last."""

    def __init__(self, shards: list[Path]) -> None:
        self.shard = lru_cache(MAX_OPEN_SHARDS)(lambda number: map_shard(shards[number]).view(np.ndarray))
        self.starts = list(accumulate(map(count_shard_tokens, shards), initial=0))
        self.size = self.starts[-1]

    def read(self, start: int, length: int) -> np.ndarray:
        pieces = []
        while length:
            start %= self.size
            number = bisect_right(self.starts, start) - 1
            piece = self.shard(number)[start - self.starts[number] :][:length].copy()
            pieces.append(piece)
            start, length = start + len(piece), length - len(piece)
        return np.concatenate(pieces)


def split_batch(config: Config, ranks: int) -> tuple[int, int]:
    """Return how many forward passes a rank makes in a step, and the sequences in each."""
    share = -(-config.train_batch_tokens // config.train_seq_len // ranks)
    passes = -(-share // (config.micro_batch_tokens // config.train_seq_len))
    return passes, -(-share // passes)


class TrainingBatches:
    """Every step covers the same sequences whatever the number of ranks.

    Where they do not divide evenly, the spare rows have unscored targets, so all passes have one shape.
    """

    def __init__(self, shards: list[Path], config: Config, runtime: Runtime) -> None:
        self.ring, self.config, self.runtime = TokenRing(shards), config, runtime
        self.epoch_sequences = max(1, self.ring.size // config.train_seq_len)
        self.shuffled_epoch, self.order = -1, np.arange(0)

    def batch(self, step: int) -> Tensor:
        """Return this rank's part of a step: (passes, inputs then targets, sequences, time)."""
        length = self.config.train_seq_len
        sequences = self.config.train_batch_tokens // length
        passes, rows = split_batch(self.config, self.runtime.ranks)
        batch = np.zeros((passes, 2, rows, length), np.int64)
        batch[:, 1] = UNSCORED
        mine = range(step * sequences, (step + 1) * sequences)[self.runtime.rank :: self.runtime.ranks]
        for slot, sequence in enumerate(mine):
            tokens = self.ring.read(self._place_in_ring(sequence) * length, length + 1)
            batch[slot // rows, :, slot % rows] = tokens[:-1], tokens[1:]
        return self.runtime.pinned(torch.from_numpy(batch))

    def prefetched(self, first_step: int) -> Generator[Tensor]:
        """Yield each step's batch on the device, while a thread reads the next."""
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self.batch, first_step)
            for step in count(first_step + 1):
                ready, upcoming = upcoming.result(), reader.submit(self.batch, step)
                yield ready.to(self.runtime.device, non_blocking=True)

    def _place_in_ring(self, sequence: int) -> int:
        if not self.config.shuffle:
            return sequence
        epoch, index = divmod(sequence, self.epoch_sequences)
        if epoch != self.shuffled_epoch:
            self.order = np.random.default_rng((self.config.seed, epoch)).permutation(self.epoch_sequences)
            self.shuffled_epoch = epoch
        return epoch * self.epoch_sequences + int(self.order[index])
