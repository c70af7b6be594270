"""A `Model` is a trained BPE. The encoder and the decoder derive all their tables from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bpe_fast.jit import kernel
from bpe_fast.spelling import Spelling
from bpe_fast.split import check_split
from bpe_fast.threads import lazy

ID_BITS = 21  # three ids share one int64 of the merge table
MAX_TOKENS = 2**ID_BITS - 1
LENGTH_CAP = 2**40  # merges can double a length each time; no text is this long


def id_dtype(id_count: int) -> np.dtype:
    return np.dtype(np.uint16 if id_count <= 2**16 else np.uint32)


class Model:
    """Merge i joins two earlier tokens into token `spelling.size + i`.

    `ids[token]`, if given, is the number by which callers know the token: foreign vocabularies keep theirs.

    Encoding applies the earliest merge first. With `ranks`, it applies the merge of lowest `ranks[i]` first,
    and the leftmost on a tie. A piece that is in `whole_pieces` becomes that id, without merging. Tokens from
    `cross_words_after` on may join tokens of neighbouring pieces.
    """

    def __init__(
        self,
        merges: Sequence[tuple[int, int]] | np.ndarray,
        spelling: Spelling | None = None,
        split: str = "none",
        ids: Sequence[int] | np.ndarray | None = None,
        *,
        ranks: Sequence[int] | np.ndarray | None = None,
        whole_pieces: Mapping[bytes, int] | None = None,
        cross_words_after: int | None = None,
    ) -> None:
        check_split(split)
        self.spelling, self.split = spelling or Spelling.identity(), split
        self.merges = _integers(merges, "merges").reshape(len(merges), 2)
        self.size = self.spelling.size + len(self.merges)
        if self.size > MAX_TOKENS:
            raise ValueError(f"{self.size:,} tokens are more than the limit of {MAX_TOKENS:,}")
        merged_tokens = np.arange(self.spelling.size, self.size)
        wrong = ((self.merges < 0) | (self.merges >= merged_tokens[:, None])).any(axis=1)
        if wrong.any():
            first = wrong.argmax()
            left, right = self.merges[first]
            raise ValueError(
                f"token {merged_tokens[first]} joins {left} and {right}, which are not earlier tokens"
            )
        self.ids = np.arange(self.size) if ids is None else _integers(ids, "ids")
        if self.ids.shape != (self.size,) or self.ids.min() < 0 or self.ids.max() >= MAX_TOKENS:
            raise ValueError(f"each of the {self.size:,} tokens needs one id from 0 to {MAX_TOKENS - 1:,}")
        if np.bincount(self.ids).max() > 1:
            raise ValueError(f"two tokens share the id {np.bincount(self.ids).argmax()}")
        self.ranks = None if ranks is None else _integers(ranks, "ranks")
        self.whole_pieces = dict(whole_pieces or {})
        self.cross_words_after = cross_words_after
        self._check_options()

    @property
    def id_count(self) -> int:
        return max(int(self.ids.max()), max(self.whole_pieces.values(), default=0)) + 1

    def first_tokens(self, size: int) -> "Model":
        """Return the model of the first `size` tokens alone. Its ids are those tokens' numbers."""
        return Model(self.merges[: size - self.spelling.size], self.spelling, self.split)

    def totals(self, symbol_values: Any) -> np.ndarray:
        """Return for each token the sum of its symbols' values, capped at LENGTH_CAP.

        So `totals(1)` gives the length of each token in symbols.
        """
        totals = np.zeros(self.size, np.int64)
        totals[: self.spelling.size] = symbol_values
        _add_up(self.merges, totals)
        return totals

    @lazy
    def joinable_bytes(self) -> np.ndarray:
        """Return for each two bytes whether a merge joins them. If none does, a text can be cut there."""
        by_symbol = np.zeros((self.spelling.size, self.spelling.size), np.bool_)
        ends = np.repeat(np.arange(self.size), 2).reshape(-1, 2)
        _find_joins(self.merges, ends, by_symbol)
        codes = self.spelling.codes
        last_symbols, first_symbols = [code[-1] for code in codes], [code[0] for code in codes]
        by_byte = np.zeros((256, 256), np.bool_)
        by_byte[: len(codes), : len(codes)] = by_symbol[np.ix_(last_symbols, first_symbols)]
        return by_byte

    def _check_options(self) -> None:
        if self.ranks is not None and (
            self.ranks.shape != (len(self.merges),) or ((self.ranks < 0) | (self.ranks >= MAX_TOKENS)).any()
        ):
            raise ValueError(f"each merge needs one rank from 0 to {MAX_TOKENS - 1:,}")
        if not all(piece and 0 <= token < MAX_TOKENS for piece, token in self.whole_pieces.items()):
            raise ValueError(f"each whole piece needs some bytes, and an id from 0 to {MAX_TOKENS - 1:,}")
        if self.whole_pieces and self.spelling != Spelling.identity():
            raise ValueError("whole pieces need the raw bytes as their alphabet")
        if self.cross_words_after is not None:
            if not self.spelling.size <= self.cross_words_after <= self.size:
                raise ValueError(f"merges can cross words after {self.spelling.size} to {self.size} tokens")
            if self.ranks is not None or self.whole_pieces:
                raise ValueError("merges that cross words take neither ranks nor whole pieces")


def _integers(values: Any, name: str) -> np.ndarray:
    array = np.array(values)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be whole numbers from 0 to {MAX_TOKENS - 1:,}")
    return np.ascontiguousarray(array, np.int64)


@kernel
def _add_up(merges: np.ndarray, totals: np.ndarray) -> None:
    base_size = len(totals) - len(merges)
    for merge in range(len(merges)):
        totals[base_size + merge] = min(totals[merges[merge, 0]] + totals[merges[merge, 1]], LENGTH_CAP)


@kernel
def _find_joins(merges: np.ndarray, ends: np.ndarray, joinable: np.ndarray) -> None:
    """Mark the two symbols that meet in each merge. `ends[token]` becomes its first and last symbol."""
    for merge in range(len(merges)):
        token, left, right = len(joinable) + merge, merges[merge, 0], merges[merge, 1]
        ends[token, 0], ends[token, 1] = ends[left, 0], ends[right, 1]
        joinable[ends[left, 1], ends[right, 0]] = True
