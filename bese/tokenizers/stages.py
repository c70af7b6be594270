"""These two base classes say what a transform and a model must provide.

source bytes -> transforms -> splitter -> model -> ids
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from bese.formats.byte_table import ByteTable
from bese.tokenizers.added_tokens import NO_TOKEN, AddedToken
from bese.tokenizers.loss import Loss
from bese.tokenizers.offsets import TokenForms
from bese.tokenizers.specials import Encoded, Specials
from bpe_fast.batch import Batch, Scratch
from bpe_fast.chain import CannotChain, Chain
from bpe_fast.threads import lazy

# A model's part of a chain fills ids and offsets. Or it leaves a text, with a function that encodes it.
ChainedIds = tuple[np.ndarray, np.ndarray, Callable[[bytes], list[int]] | None]


class Transform(ABC):
    """A transform rewrites each text before it is split."""

    name = ""  # `--transform` and tokenizer files use this name.
    loss = Loss.NONE
    normalizes = False  # If True, it runs before the search for added tokens that are marked `normalized`.
    markers: tuple[str, ...] = ()  # It inserts these characters.
    table_counts_source = True  # A byte table works only if each marker is one byte that is never text.

    @abstractmethod
    def apply(self, batch: Batch, scratch: Scratch) -> Batch:
        """Return the rewritten texts, which may live in `scratch`."""

    @abstractmethod
    def invert(self, batch: Batch) -> Batch:
        """Undo `apply`, as far as `loss` allows. The texts may be any bytes, such as a model's samples."""

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        """Append what `apply` does for one short text. This is optional, and only saves time."""
        raise CannotChain

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        raise CannotChain


class TokenModel(ABC):
    """A model turns the pieces of transformed texts into ids, and ids back into such texts."""

    description: str
    vocab_size: int
    specials: Specials
    split = "none"  # The model was trained on the pieces of this splitter.
    loss = Loss.NONE
    challenge_miscount = ""  # This says how the challenge's script would miscount its bytes, if it would.
    missing_bytes = b""  # The model drops these byte values, because it has no token for them.
    added: tuple[AddedToken, ...] | None = None  # Only Hugging Face's files list added tokens.
    offset_trimming: dict[str, Any] | None = None  # the post-processor that has `trim_offsets`, if any

    @abstractmethod
    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        """Return each text's ids, after `bos` if given. `pieces` has the same bytes, cut by the splitter."""

    @abstractmethod
    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """Return the transformed texts. The caller must have checked that the ids are in range."""

    @abstractmethod
    def byte_table(self, markers: bytes = b"") -> ByteTable:
        """Return the bytes that each id stands for. A byte of `markers` counts for nothing."""

    @abstractmethod
    def readable_tokens(self) -> list[str]:
        """Return a text for each id that people can read."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return the model's own fields in a tokenizer file."""

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        """Append the split and `encode` for one short text. This is optional, and only saves time."""
        raise CannotChain

    def chain_decoding(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        raise CannotChain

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
        allowed_ids = set(allowed.values())
        return [
            token._replace(id=NO_TOKEN) if token.special and token.id not in allowed_ids else token
            for token in self.added
        ]

    def allowing(self, allowed: Mapping[str, int]) -> Self:
        """Return the model to use with these special texts. Only one that matches them itself changes."""
        return self

    def keep(self, batch: Batch) -> Batch:
        """Return what is left of each text after the loss that the model declares."""
        return batch

    def token_lengths(self, batch: Batch, ids: np.ndarray) -> np.ndarray:
        """Return how many bytes of `batch` each of its ids covers. Each text's ids start with BOS."""
        return self._length_of_id.take(ids)

    def ends_inside_byte(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each id ends with the first symbols of a byte, which the next id counts."""
        return np.zeros(len(ids), bool)

    def token_forms(self) -> TokenForms:
        ids = np.arange(self.vocab_size)
        texts = self.decode(ids, np.arange(len(ids) + 1)).to_list()
        for token in self.added or ():
            texts[token.id] = token.text.encode()
        return TokenForms(texts, self.specials.unk)

    def normalize(self, texts: list[str]) -> list[str]:
        """Apply any normalizer that the model runs itself, and drop what it has no token for."""
        return texts

    @lazy
    def _length_of_id(self) -> np.ndarray:
        return self.byte_table().base_bytes

    def true_lengths(self, ids: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Correct the byte counts that the table has `counted` for each id after the first."""
        return counted

    def challenge_table(self) -> ByteTable | None:
        """Return the table that the challenge's script would derive from the model, if it can read it."""
        return None
