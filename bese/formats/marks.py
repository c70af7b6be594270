"""Marks are the ids that open and close each document, BOS and EOS. They stand for no text."""

from dataclasses import dataclass

import numpy as np

from bese.formats.byte_table import ByteTable

Documents = tuple[np.ndarray, np.ndarray]  # document i is `ids[offsets[i]:offsets[i + 1]]`


@dataclass(frozen=True)
class Marks:
    bos: int | None = None
    eos: int | None = None

    @property
    def ids(self) -> list[int]:
        return [mark for mark in (self.bos, self.eos) if mark is not None]

    def as_zeros(self) -> "Marks":
        """Return the same marks with 0 for their ids, to lay out byte counts as the tokens are laid out."""
        return Marks(None if self.bos is None else 0, None if self.eos is None else 0)

    def replace_bos(self, ids: np.ndarray, offsets: np.ndarray) -> Documents:
        """Take documents that each open with BOS, as a tokenizer writes them, and give them these marks.

        >>> Marks(eos=2).replace_bos(np.array([1, 7, 8, 1]), np.array([0, 3, 4]))
        (array([7, 8, 2, 2]), array([0, 3, 4]))
        """
        if self.eos is None:
            return ids, offsets
        if self.bos is not None:
            return np.insert(ids, offsets[1:], self.eos), offsets + np.arange(len(offsets))
        shifted = np.roll(ids, -1)
        shifted[offsets[1:] - 1] = self.eos
        return shifted, offsets

    def strip(self, ids: np.ndarray, offsets: np.ndarray) -> Documents:
        """Remove the marks from the documents that have them. A foreign mark may decode to text.

        >>> Marks(1, 2).strip(np.array([1, 7, 2, 8, 2]), np.array([0, 3, 5]))
        (array([7, 8]), array([0, 1, 2]))
        """
        keep, removed = np.ones(len(ids), bool), np.zeros(len(offsets), np.int64)
        for mark, places in (self.bos, offsets[:-1]), (self.eos, offsets[1:] - 1):
            if mark is not None:
                documents = np.flatnonzero(np.diff(offsets) > removed[1:])
                documents = documents[ids[places[documents]] == mark]
                keep[places[documents]] = False
                removed[documents + 1] += 1
        return ids[keep], offsets - np.cumsum(removed)

    def adapt_table(self, table: ByteTable, tokenizers_bos: int) -> ByteTable:
        """Return the table in which EOS, like BOS, counts no bytes."""
        if self.eos is None or self.eos >= table.vocab_size:
            return table
        adapted = ByteTable(
            table.base_bytes.copy(), table.has_leading_space.copy(), table.is_boundary_token.copy()
        )
        adapted.base_bytes[self.eos], adapted.has_leading_space[self.eos] = 0, False
        # Where EOS comes right before a document, it decides as BOS would whether a first space counts.
        adapted.is_boundary_token[self.eos] = self.bos is not None or table.is_boundary_token[tokenizers_bos]
        return adapted
