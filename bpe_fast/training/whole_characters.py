"""Training a BPE of bytes whose tokens are whole UTF-8 characters, as SentencePiece's are.

A character of several bytes is built from left to right, in steps that are merges like any other. Nothing
else ever joins a step or a byte that is not ASCII. Merges are learned as if every character were built. Then
each character gets its steps before the first merge that is no commoner than it.
"""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import get, load_word
from bpe_fast.jit import kernel
from bpe_fast.model import Model
from bpe_fast.spelling import Spelling
from bpe_fast.training.trainer import Pair, Progress, continue_merges, encode_all
from bpe_fast.utf8 import decode_character

SPARE_MERGES = 256  # are learned beyond the vocabulary, to take the places of those that are not allowed


def learn_whole_characters(
    pieces: Sequence[Batch],
    counts: np.ndarray | None,
    spelling: Spelling,
    vocab_size: int,
    threads: int,
    progress: Progress,
    allowed: Callable[[bytes], bool],
) -> list[Pair]:
    """Learn merges as `learn_merges` does.

    No token is made that is not `allowed`, nor any that would hold it.
    """
    characters = _count_characters(pieces, counts)
    commonest = sorted(filter(allowed, characters), key=lambda text: (-characters[text], text))[:vocab_size]
    trial = _Vocabulary(spelling)
    for character in sorted(commonest):
        trial.build(character)
    given = Model(trial.merges, spelling)
    size = given.size + vocab_size - spelling.size + SPARE_MERGES
    frozen = partial_tokens(trial.texts) | ~np.array([allowed(text) for text in trial.texts])
    learned = continue_merges(encode_all(given, pieces, threads), counts, frozen, size, threads, progress)

    vocabulary, unbuilt, texts = _Vocabulary(spelling), commonest[::-1], trial.texts
    for left, right, count in learned.tolist():
        while unbuilt and characters[unbuilt[-1]] >= count:
            vocabulary.build(unbuilt.pop())
        is_made = texts[left] in vocabulary.ids and texts[right] in vocabulary.ids
        texts.append(texts[left] + texts[right] if is_made else b"")
        if is_made and allowed(texts[-1]):
            vocabulary.join(texts[left], texts[right])
    while unbuilt:
        vocabulary.build(unbuilt.pop())
    return vocabulary.merges[: vocab_size - spelling.size]


def partial_tokens(texts: Sequence[bytes]) -> np.ndarray:
    """Return for each token whether it holds part of a character."""
    return np.array([text.decode(errors="ignore").encode() != text for text in texts])


class _Vocabulary:
    """Merges that are written down by their tokens' bytes."""

    def __init__(self, spelling: Spelling) -> None:
        self.ids = {bytes([byte]): code[0] for byte, code in enumerate(spelling.codes)}
        self.texts = [b""] * spelling.size
        for text, token in self.ids.items():
            self.texts[token] = text
        self.merges: list[Pair] = []

    def join(self, left: bytes, right: bytes) -> None:
        if left + right not in self.ids:
            self.merges.append((self.ids[left], self.ids[right]))
            self.ids[left + right] = len(self.texts)
            self.texts.append(left + right)

    def build(self, character: bytes) -> None:
        for length in range(1, len(character)):
            self.join(character[:length], character[length : length + 1])


def _count_characters(pieces: Sequence[Batch], counts: np.ndarray | None) -> dict[bytes, int]:
    """Return how often each character of several bytes occurs."""
    totals, first = np.zeros(sys.maxunicode + 1, np.int64), 0
    for batch in pieces:
        _add_characters(batch, np.ones(batch.texts, np.int64) if counts is None else counts[first:], totals)
        first += batch.texts
    return {chr(point).encode(): int(totals[point]) for point in np.flatnonzero(totals).tolist()}


@kernel
def _add_characters(pieces: Batch, counts: np.ndarray, totals: np.ndarray) -> None:
    for piece in range(len(pieces.offsets) - 1):
        stop = pieces.offsets[piece + 1]
        for at in range(pieces.offsets[piece], stop):
            if get(pieces.data, at) >= 0xC2:
                point, length = decode_character(load_word(pieces.data, at))
                totals[point] += counts[piece] * (at + 1 < at + length <= stop)
