"""This module trains a BPE of bytes whose tokens are whole UTF-8 characters, as SentencePiece's are.

A character of several bytes is built from left to right, in steps that are merges like any other. No other
merge joins part of a character. Training has two passes. The first learns merges as if every character were
already built. The second puts each character's steps before the first merge that is no commoner than it.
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

SPARE_MERGES = 256  # so many more are learned, to take the places of merges that are not allowed


def learn_whole_characters(
    pieces: Sequence[Batch],
    counts: np.ndarray | None,
    spelling: Spelling,
    vocab_size: int,
    threads: int,
    progress: Progress,
    allowed: Callable[[bytes], bool],
) -> list[Pair]:
    """Learn merges as `learn_merges` does, but make no token that is not `allowed`, or that contains one."""
    characters = _count_characters(pieces, counts)
    commonest = sorted(filter(allowed, characters), key=lambda text: (-characters[text], text))[:vocab_size]
    all_built = _Vocabulary(spelling)
    for character in sorted(commonest):
        all_built.build(character)
    model = Model(all_built.merges, spelling)
    size = model.size + vocab_size - spelling.size + SPARE_MERGES
    frozen = np.array([_holds_part_of_a_character(text) or not allowed(text) for text in all_built.texts])
    learned = continue_merges(encode_all(model, pieces, threads), counts, frozen, size, threads, progress)

    vocabulary = _Vocabulary(spelling)
    unbuilt = commonest[::-1]  # the commonest is last, where `pop` takes it
    texts = all_built.texts  # the bytes of each token of the first pass, or none if it was left out
    for left, right, count in learned.tolist():
        while unbuilt and characters[unbuilt[-1]] >= count:
            vocabulary.build(unbuilt.pop())
        has_both_halves = texts[left] in vocabulary.ids and texts[right] in vocabulary.ids
        texts.append(texts[left] + texts[right] if has_both_halves else b"")
        if has_both_halves and allowed(texts[-1]):
            vocabulary.join(texts[left], texts[right])
    while unbuilt:
        vocabulary.build(unbuilt.pop())
    return vocabulary.merges[: vocab_size - spelling.size]


def _holds_part_of_a_character(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() != text


class _Vocabulary:
    """A vocabulary collects merges that are given as the bytes of their two halves."""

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
        """Add the merges that make a character, one byte at a time."""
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
                if length > 1 and at + length <= stop:
                    totals[point] += counts[piece]
