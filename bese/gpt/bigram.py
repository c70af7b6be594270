"""Score a model that only counts which token follows which. Any working GPT should beat it."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bese.formats.shard import map_shard
from bese.gpt.score import score_from_nats
from bese.shards.dataset import open_dataset

PAIR_CHUNK = 1 << 24


def bigram_bpb(data_path: str | os.PathLike, tokenizer_path: str | os.PathLike | None = None) -> float:
    """Return the bits per byte on the validation shards, from the pairs counted in the training shards.

    P(b | a) = (count(a, b) + unigram(b) * w) / (count(a) + w), where the unigram is add-one smoothed and w is
    the number of different tokens seen after a, or 1 (Witten-Bell smoothing, which has nothing to tune).
    """
    dataset = open_dataset(Path(data_path), Path(tokenizer_path) if tokenizer_path else None)
    dataset.check_shards()
    size = dataset.table.vocab_size
    pairs, counts = _count_pairs(dataset.shards["train"], size)
    firsts, seconds = np.divmod(pairs, size)
    totals = np.bincount(firsts, counts, size)
    weights = np.maximum(1, np.bincount(firsts, minlength=size))
    unigram = (np.bincount(seconds, counts, size) + 1) / (counts.sum() + size)

    asked, times = _count_pairs(dataset.shards["val"], size)
    found = np.searchsorted(pairs, asked).clip(max=len(pairs) - 1)
    seen = np.where(pairs[found] == asked, counts[found], 0)
    first, second = np.divmod(asked, size)
    probabilities = (seen + weights[first] * unigram[second]) / (totals[first] + weights[first])
    text_bytes = dataset.validation_bytes
    return score_from_nats(float(-times @ np.log(probabilities)), int(times.sum()), text_bytes).val_bpb


def _count_pairs(shards: list[Path], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that occur, as sorted numbers `first * size + second`, and how often each does."""
    pairs = np.empty(0, np.int64)
    counts: np.ndarray = np.empty(0)
    for chunk in _overlapping_chunks(shards):
        new_pairs, new_counts = np.unique(chunk[:-1] * size + chunk[1:], return_counts=True)
        pairs, places = np.unique(np.concatenate((pairs, new_pairs)), return_inverse=True)
        counts = np.bincount(places, np.concatenate((counts, new_counts)))
    return pairs, counts


def _overlapping_chunks(shards: list[Path]) -> Iterator[np.ndarray]:
    chunk = np.empty(0, np.int64)
    for tokens in map(map_shard, shards):
        for start in range(0, len(tokens), PAIR_CHUNK):
            chunk = np.concatenate((chunk[-1:], tokens[start : start + PAIR_CHUNK]))
            yield chunk
