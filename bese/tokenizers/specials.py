"""`Specials` holds the control tokens and the special tokens of a tokenizer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

CONTROL_NAMES = ("<pad>", "<bos>", "<eos>", "<unk>")
SPECIAL_POLICIES = ("text", "token", "error")
MAX_SPECIAL_BYTES = 1024

Encoded = tuple[np.ndarray, np.ndarray]  # ids, offsets


@dataclass(frozen=True)
class Specials:
    """A control token decodes to nothing, and a special token decodes to its text.

    `controls` and `tokens` map the texts of these two kinds to their ids.
    """

    bos: int
    eos: int | None = None
    pad: int | None = None
    unk: int | None = None
    controls: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)

    @classmethod
    def standard(cls, control_ids: Sequence[int], texts: Sequence[str] = (), first_id: int = 0) -> "Specials":
        """Return our four control tokens, and special tokens that are numbered from `first_id`."""
        check_special_texts(texts)
        pad, bos, eos, unk = control_ids
        tokens = dict(zip(texts, itertools.count(first_id)))
        return cls(bos, eos, pad, unk, dict(zip(CONTROL_NAMES, control_ids, strict=True)), tokens)

    @classmethod
    def published(
        cls,
        special_ids: dict[str, int],
        controls: dict[str, int],
        bos: int,
        eos: int | None = None,
        pad: int | None = None,
        unk: int | None = None,
    ) -> "Specials":
        """Return a published file's tokens. EOS, padding and <unk> stand for no text, so are controls."""
        marks = {
            text: token for text, token in special_ids.items() if token in (eos, pad, unk) and token != bos
        }
        tokens = {text: token for text, token in special_ids.items() if text not in marks}
        return cls(bos, eos, pad, unk, controls | marks, tokens)

    @property
    def ids(self) -> dict[str, int]:
        return self.controls | self.tokens

    @property
    def counted(self) -> dict[str, int]:
        """Return the special tokens whose text counts as bytes. BOS only separates documents."""
        return {text: token for text, token in self.tokens.items() if token != self.bos}

    @property
    def literals(self) -> dict[int, bytes]:
        """Return the bytes that each special token decodes to, by id."""
        return {token: text.encode() for text, token in self.tokens.items()}


def check_special_texts(texts: Sequence[object]) -> None:
    """Raise ValueError with the cause unless the texts can be special tokens."""
    for text in texts:
        if not isinstance(text, str) or not 0 < len(text.encode()) <= MAX_SPECIAL_BYTES:
            raise ValueError(
                f"a special token must be text of 1 to {MAX_SPECIAL_BYTES:,} bytes, not {text!r:.60}"
            )
        if text in CONTROL_NAMES:
            raise ValueError(f"{text} is already a control token")
    if len(set(texts)) < len(texts):
        raise ValueError("a special token is given twice")


def with_bos(ids: np.ndarray, offsets: np.ndarray, bos: int | None) -> Encoded:
    if bos is None:
        return ids, offsets
    return np.insert(ids, offsets[:-1], bos), offsets + np.arange(len(offsets))
