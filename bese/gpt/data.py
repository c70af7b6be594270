"""Open a run's shards, and read its batches. A batch depends only on its step, so resuming needs no state."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.identity import file_sha256
from bese.formats.shard import count_shard_tokens, map_shard
from bese.gpt.config import Config
from bese.gpt.model import UNSCORED
from bese.gpt.runtime import Runtime
from bese.gpt.token_tree import canonical_mask
from bese.shards.dataset import Dataset, open_dataset

MAX_OPEN_SHARDS = 128  # Each mapped shard holds a file descriptor, and a process often has only 1,024.
CALIBRATION_PASS_TOKENS = 1 << 15
STARVATION_EPOCHS = 4
CHECKED_TOKENS = 1 << 18


def open_configured_dataset(config: Config) -> tuple[Config, Dataset]:
    """Open the shards, and return the config with their vocabulary size and BOS id filled in."""
    tokenizer_file = Path(config.tokenizer_path) if config.tokenizer_path else None
    dataset = open_dataset(
        Path(config.data_path), tokenizer_file, vocab_size=config.vocab_size, bos_id=config.bos_id
    )
    size, bos_id = dataset.table.vocab_size, -1 if dataset.bos_id is None else dataset.bos_id
    remedy = "Give the shards that INIT_FROM was trained on." if config.init_from else "Leave it unset."
    if config.vocab_size not in (0, size):
        raise InputError(
            f"VOCAB_SIZE={config.vocab_size}, but {dataset.tokenizer_file} has {size} ids. {remedy}"
        )
    if config.bos_id not in (-1, bos_id):
        raise InputError(
            f"BOS_ID={config.bos_id}, but {dataset.tokenizer_file} has {dataset.bos_id}. {remedy}"
        )
    return replace(config, vocab_size=size, bos_id=bos_id), dataset


def add_token_tree(config: Config, dataset: Dataset, token_tree: str) -> Config:
    """Give the config the tokenizer's merges, if its model uses them."""
    if not (config.canonical_mask or config.tree_embedding):
        return config
    tree = json.loads(token_tree or "{}")
    sha256 = file_sha256(dataset.tokenizer_file) if dataset.tokenizer_file else ""
    if tree.get("tokenizer_sha256") != sha256 or (config.canonical_mask and "needs" not in tree):
        raise InputError(
            "CANONICAL_MASK and TREE_EMBEDDING need the tokenizer's merges, which this script does not hold, "
            "so they would go uncounted. Start `bese train-gpt`, which packs them in."
        )
    return config.with_token_tree(token_tree)


def refuse_masked_pairs(tokens: np.ndarray, config: Config, place: object) -> None:
    """Refuse ids to which CANONICAL_MASK gives no probability. Another program's encoder may write them."""
    for start in range(0, len(tokens) if config.canonical_mask else 0, CHECKED_TOKENS):
        chunk = tokens[start : start + CHECKED_TOKENS + 1].astype(np.int64)
        masked = canonical_mask(config.token_tree).take(chunk[:-1] * config.vocab_size + chunk[1:])
        if masked.any():
            at = int(masked.argmax())
            raise InputError(
                f"{place}: at token {start + at + 1:,}, id {chunk[at + 1]} follows id {chunk[at]}. The "
                "tokenizer never writes that, so CANONICAL_MASK rules it out. Encode the text with bese, or "
                "use no mask."
            )


def describe_epochs(config: Config, train_tokens: int) -> list[str]:
    planned = config.iterations * config.train_batch_tokens
    epochs = planned / train_tokens
    cap = " (fewer if the wall-clock cap comes first)" if config.max_wallclock_seconds else ""
    lines = [f"planned_epochs:{epochs:.2f} planned_tokens:{planned} train_tokens:{train_tokens}{cap}"]
    if epochs > STARVATION_EPOCHS:
        lines.append(
            f"WARNING: DATA STARVATION. This run reads its training tokens up to {epochs:,.1f} times, so the "
            "model may memorize them and score badly. Export more text, or lower ITERATIONS: one epoch is "
            f"{train_tokens / config.train_batch_tokens:,.1f} steps."
        )
    return lines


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


def split_batch(config: Config, ranks: int, length: int) -> tuple[int, int]:
    """Return how many forward passes a rank makes in a step, and the sequences of `length` in each."""
    share = -(-config.train_batch_tokens // length // ranks)
    passes = -(-share // (config.micro_batch_tokens // length))
    return passes, -(-share // passes)


class TrainingBatches:
    """Every step covers the same tokens, whatever the number of ranks and the length of the sequences.

    Where they do not divide evenly, the spare rows have unscored targets, so all passes have one shape.
    """

    def __init__(self, shards: list[Path], config: Config, runtime: Runtime) -> None:
        self.ring, self.config, self.runtime = TokenRing(shards), config, runtime
        # SHUFFLE moves blocks of this many tokens, which every context of the run divides.
        self.block = math.lcm(*(length for length, _ in config.seq_lens))
        self.shuffled_epoch, self.order = -1, np.arange(0)
        self.reader = ThreadPoolExecutor(1)
        self.upcoming: dict[tuple[int, int], Future[Tensor]] = {}

    def batch(self, step: int, length: int) -> Tensor:
        """Return this rank's part of a step on the device, while a thread reads the next step's."""
        ready = self.upcoming.get((step, length)) or self.reader.submit(self._read, step, length)
        self.upcoming = {(step + 1, length): self.reader.submit(self._read, step + 1, length)}
        return ready.result().to(self.runtime.device, non_blocking=True)

    def calibration_batches(self, sequences: int) -> Iterator[Tensor]:
        """Yield this rank's share of that many random training sequences, as (sequences, time)."""
        config, runtime, length = self.config, self.runtime, self.config.train_seq_len
        starts = np.random.default_rng(config.seed).integers(self.ring.size, size=sequences)
        mine = starts[runtime.rank :: runtime.ranks]
        pass_tokens = min(CALIBRATION_PASS_TOKENS, config.micro_batch_tokens, config.train_batch_tokens)
        rows = max(1, pass_tokens // length)
        for at in range(0, len(mine), rows):
            ids = np.array([self.ring.read(start, length) for start in mine[at : at + rows]], np.int64)
            yield torch.from_numpy(ids).to(runtime.device)

    def _read(self, step: int, length: int) -> Tensor:
        """Return (passes, inputs then targets, sequences, time)."""
        tokens, (passes, rows) = (
            self.config.train_batch_tokens,
            split_batch(self.config, self.runtime.ranks, length),
        )
        batch = np.zeros((passes, 2, rows, length), np.int64)
        batch[:, 1] = UNSCORED
        mine = range(step * tokens, (step + 1) * tokens, length)[self.runtime.rank :: self.runtime.ranks]
        for slot, start in enumerate(mine):
            sequence = self.ring.read(self._shuffled(start) if self.config.shuffle else start, length + 1)
            batch[slot // rows, :, slot % rows] = sequence[:-1], sequence[1:]
        return self.runtime.pinned(torch.from_numpy(batch))

    def _shuffled(self, start: int) -> int:
        blocks = max(1, self.ring.size // self.block)
        epoch, index = divmod(start // self.block, blocks)
        if epoch != self.shuffled_epoch:
            self.order = np.random.default_rng((self.config.seed, epoch)).permutation(blocks)
            self.shuffled_epoch = epoch
        return (epoch * blocks + int(self.order[index])) * self.block + start % self.block
