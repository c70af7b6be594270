"""With byte fallback, a token that the vocabulary lacks is written as several ids, or as one unknown id."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bpe_fast.chain import Chain
from bpe_fast.intrinsics import copy_bytes, get, item_size
from bpe_fast.jit import kernel

ROW_BYTES = 16  # room for the four bytes of a character, as ids of either width


class Fallback:
    """Token t is written as `ids[t]`, or as `spellings[t]` if it has one.

    A run of `unknown` ids becomes one.
    """

    def __init__(self, ids: np.ndarray, spellings: Mapping[int, Sequence[int]], unknown: int = -1) -> None:
        self._rows = np.zeros((len(ids), ROW_BYTES // ids.itemsize), ids.dtype)
        self._rows[:, 0] = ids
        self._counts = np.ones(len(ids), np.uint8)
        self._unknown = unknown
        for token, spelling in spellings.items():
            self._rows[token, : len(spelling)] = spelling
            self._counts[token] = len(spelling)

    def apply(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and offsets of the texts that `tokens` and `offsets` hold."""
        arguments = self._arguments(tokens, offsets)
        _write_ids(*arguments)
        ids, id_offsets = arguments[-2:]
        return ids[: id_offsets[-1]], id_offsets

    def chain(self, chain: Chain, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arguments = self._arguments(tokens, offsets)
        chain.add(_write_ids, *arguments)
        return arguments[-2:]

    def _arguments(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[Any, ...]:
        ids = np.empty(len(tokens) * int(self._counts.max()) + ROW_BYTES, self._rows.dtype)
        return self._rows.ravel(), self._counts, self._unknown, tokens, offsets, ids, np.zeros_like(offsets)


@kernel
def _write_ids(
    rows: np.ndarray,
    counts: np.ndarray,
    unknown: int,
    tokens: np.ndarray,
    offsets: np.ndarray,
    ids: np.ndarray,
    id_offsets: np.ndarray,
) -> None:
    written = 0
    for text in range(len(offsets) - 1):
        after_unknown = False
        for at in range(offsets[text], offsets[text + 1]):
            token = get(tokens, at)
            row = token * (ROW_BYTES // item_size(rows))
            copy_bytes(ids, written, rows, row, ROW_BYTES)
            written += get(counts, token)
            if unknown >= 0:
                written -= after_unknown & (get(rows, row) == unknown)
                after_unknown = get(rows, row) == unknown
        id_offsets[text + 1] = written
