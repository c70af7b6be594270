"""What a transform and a model must provide.

source bytes -> transforms -> splitter -> model -> ids
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bese.formats.byte_table import ByteTable
from bese.tokenizers.added_tokens import NO_TOKEN, AddedToken
from bese.tokenizers.loss import Loss
from bese.tokenizers.specials import Encoded, Specials
from bpe_fast.batch import Batch, Scratch


class Transform(ABC):
    """A transform rewrites each text before it is split."""

    name = ""  # as `--transform` and tokenizer files know it
    loss = Loss.NONE
    normalizes = False  # True puts it before the added tokens that are looked for in normalized text
    markers: tuple[str, ...] = ()  # the characters that it inserts
    table_counts_source = True  # False unless each marker is one byte that never stands for text

    @abstractmethod
    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        """Return the rewritten texts, which may live in `scratch`."""

    @abstractmethod
    def invert(self, batch: Batch) -> Batch:
        """Undo `apply`, as far as `loss` allows. The texts may be any bytes, such as a model's samples."""


class TokenModel(ABC):
    """A model turns the pieces of transformed texts into ids, and ids back into such texts."""

    description: str
    vocab_size: int
    specials: Specials
    split = "none"  # the splitter that it was trained behind
    loss = Loss.NONE
    challenge_miscount = ""  # how the challenge's script would miscount its bytes
    missing_bytes = b""  # the byte values that it drops, because it has no token for them
    added: tuple[AddedToken, ...] | None = None  # a tokenizer.json lists the only texts that may be tokens

    @abstractmethod
    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        """Return each text's ids, after `bos` if given. `pieces` has the same bytes, cut by the splitter."""

    @abstractmethod
    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """Return the texts of ids that are in range."""

    @abstractmethod
    def byte_table(self, markers: bytes = b"") -> ByteTable:
        """Return the bytes that each id stands for. A byte of `markers` counts for nothing."""

    @abstractmethod
    def pieces(self) -> list[str]:
        """Return a readable piece for each id."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return the model's own fields in a tokenizer file."""

    @property
    def merges(self) -> list[tuple[int, int]]:
        return []

    def matchable(self, special_ids: dict[str, int]) -> dict[str, int]:
        """Return those of the special and control tokens that a text can spell."""
        if self.added is None:
            return special_ids
        return {token.text: token.id for token in self.added if token.special and token.text in special_ids}

    def tokens_to_cut(self, allowed: Mapping[str, int]) -> list[AddedToken]:
        """Return the tokens that are cut out of the text first, given the special texts that are allowed."""
        if self.added is None:
            return [AddedToken(text, token) for text, token in allowed.items()]
        return [
            token._replace(id=NO_TOKEN) if token.special and token.text not in allowed else token
            for token in self.added
        ]

    def allowing(self, allowed: Mapping[str, int]) -> Self:
        """A model that matches special texts by itself returns a copy that matches the allowed ones."""
        return self

    def keep(self, batch: Batch) -> Batch:
        """Return what the model declares that it keeps of each text."""
        return batch

    def token_lengths(self, batch: Batch, ids: np.ndarray) -> np.ndarray:
        """Return how many bytes of `batch` each of its ids covers. Each text's ids start with BOS."""
        return self.byte_table().base_bytes[ids]

    def true_lengths(self, ids: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Correct the bytes that the table has `counted` for each id but the first."""
        return counted

    def challenge_table(self) -> ByteTable | None:
        """Return the table that the challenge's script would derive from the model, if it can read it."""
        return None
