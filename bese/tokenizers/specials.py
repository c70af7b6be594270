"""Control and special tokens, and what becomes of text that spells one."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bese.errors import InputError
from bpe_fast import Batch

CONTROL_NAMES = ("<pad>", "<bos>", "<eos>", "<unk>")
SPECIAL_POLICIES = ("text", "token", "error")
MAX_SPECIAL_BYTES = 1024

Encoded = tuple[np.ndarray, np.ndarray]  # ids, offsets


@dataclass(frozen=True)
class Specials:
    """A control token decodes to nothing, and a special token to its text. Each maps its text to its id."""

    bos: int
    eos: int | None = None
    pad: int | None = None
    unk: int | None = None
    controls: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)

    @classmethod
    def standard(cls, control_ids: Sequence[int], texts: Sequence[str] = (), first_id: int = 0) -> "Specials":
        check_special_texts(texts)
        pad, bos, eos, unk = control_ids
        tokens = dict(zip(texts, itertools.count(first_id)))
        return cls(bos, eos, pad, unk, dict(zip(CONTROL_NAMES, control_ids, strict=True)), tokens)

    @property
    def ids(self) -> dict[str, int]:
        return self.controls | self.tokens

    @property
    def counted(self) -> dict[str, int]:
        """The tokens that stand for their text within a document. BOS never does: it only parts documents."""
        return {text: token for text, token in self.tokens.items() if token != self.bos}

    @property
    def literals(self) -> dict[int, bytes]:
        return {token: text.encode() for text, token in self.tokens.items()}


def check_special_texts(texts: Sequence[object]) -> None:
    """Raises ValueError with the cause."""
    for text in texts:
        if not isinstance(text, str) or not 0 < len(text.encode()) <= MAX_SPECIAL_BYTES:
            raise ValueError(
                f"a special token must be text of 1 to {MAX_SPECIAL_BYTES:,} bytes, not {text!r:.60}"
            )
        if text in CONTROL_NAMES:
            raise ValueError(f"{text} is already a control token")
    if len(set(texts)) < len(texts):
        raise ValueError("a special token is given twice")


def special_pattern(texts: Iterable[str]) -> re.Pattern[bytes]:
    """Its `split` gives stretches of ordinary text, with the special texts between them."""
    longest_first = sorted((text.encode() for text in texts), key=len, reverse=True)
    return re.compile(b"(" + b"|".join(map(re.escape, longest_first)) + b")")


def encode_around(
    tokens: Mapping[str, int], policy: str, batch: Batch, bos: int | None, encode: Callable[[Batch], Encoded]
) -> Encoded:
    """Encode the stretches between the texts of `tokens`, and put their ids in between."""
    ids_by_text = {text.encode(): token for text, token in tokens.items()}
    pattern = special_pattern(tokens)
    stretches: list[bytes] = []
    leaders: list[int | None] = []  # the id that goes before each stretch
    firsts = [0]  # each text's first stretch
    for text in batch.to_list():
        parts = pattern.split(text)
        if len(parts) > 1 and policy == "error":
            raise InputError(
                f"the text holds the special token {parts[1].decode()!r} at byte {len(parts[0])}. "
                "Remove it, or allow it with --special-text text or token."
            )
        stretches += parts[::2]
        leaders += [bos, *(ids_by_text[part] for part in parts[1::2])]
        firsts.append(len(stretches))
    ids, offsets = encode(Batch.of(stretches))
    led = np.array([leader is not None for leader in leaders], bool)
    ids = np.insert(ids, offsets[:-1][led], [leader for leader in leaders if leader is not None])
    return ids, (offsets + np.concatenate(([0], np.cumsum(led))))[firsts]


def with_bos(ids: np.ndarray, offsets: np.ndarray, bos: int | None) -> Encoded:
    if bos is None:
        return ids, offsets
    return np.insert(ids, offsets[:-1], bos), offsets + np.arange(len(offsets))
