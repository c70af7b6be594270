"""Added tokens: texts that become one id each, before the rest of the text is split.

The leftmost token matches first, and the longest of those that start there.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, lowest_bit, put
from bpe_fast.jit import helper, kernel
from bpe_fast.split.unicode_classes import UNICODE_16, read_classes
from bpe_fast.trie import Trie, longest_match, make_trie
from bpe_fast.utf8 import character_at, character_before

WORD, WHITE = 1, 2
NO_TOKEN = -1
ID, LSTRIP, RSTRIP, SINGLE_WORD = range(4)


class AddedToken(NamedTuple):
    text: str
    id: int  # with NO_TOKEN the text stays text, but no other token matches inside it
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False  # it swallows the white space after it
    single_word: bool = False  # it matches only with no word character beside it
    normalized: bool = False  # it is looked for after the normalizer, not before
    special: bool = False  # it matches only if special text is to become tokens


class Stretches(NamedTuple):
    """Texts with their tokens cut out. Each text has one stretch more than it had tokens."""

    texts: Batch
    leaders: np.ndarray  # int64 [stretches]: the id before the stretch, or NO_TOKEN at the start of a text
    firsts: np.ndarray  # int64 [original texts + 1]: each text's first stretch

    def weave(self, ids: np.ndarray, offsets: np.ndarray, bos: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Given the ids of the stretches, return the ids of the texts, each after `bos` if that is given."""
        out, out_offsets = np.empty(len(ids) + len(self.leaders), ids.dtype), np.zeros_like(self.firsts)
        _weave(self.leaders, self.firsts, NO_TOKEN if bos is None else bos, ids, offsets, out, out_offsets)
        return out[: out_offsets[-1]], out_offsets

    def join(self, texts: Batch, literals: Mapping[int, bytes]) -> Batch:
        """Given a text for each stretch, return the whole texts, with the `literals` of their tokens."""
        parts = zip(self.leaders.tolist(), texts.to_list(), strict=True)
        joined = Batch.of([text if leader == NO_TOKEN else literals[leader] + text for leader, text in parts])
        return Batch(joined.data, joined.offsets[self.firsts])


class _Tables(NamedTuple):
    trie: Trie  # its values are rows of `rows`
    rows: np.ndarray  # int64 [tokens, 4]: ID, LSTRIP, RSTRIP and SINGLE_WORD
    openings: np.ndarray  # uint8 [n, 3]: a first byte, and the lowest and highest byte that can follow it
    classes: np.ndarray  # uint8 [code points]: WORD, WHITE or 0


class TokenMatcher:
    """It finds added tokens in a batch, and cuts them out.

    >>> matcher = TokenMatcher([AddedToken("<mask>", 7, lstrip=True)])
    >>> stretches = matcher.cut(Batch.of([b"to <mask> be", b"or"]), Scratch())
    >>> stretches.texts.to_list(), stretches.leaders.tolist(), stretches.firsts.tolist()
    ([b'to', b' be', b'or'], [-1, 7, -1], [0, 2, 3])
    """

    def __init__(self, tokens: Sequence[AddedToken]) -> None:
        texts = [token.text.encode() for token in tokens]
        seconds: dict[int, set[int]] = {}
        for text in texts:
            seconds.setdefault(text[0], set()).update(text[1:2] or (0, 255))
        self._tables = _Tables(
            make_trie(texts, range(len(texts))),
            np.array([token[1:5] for token in tokens], np.int64).reshape(-1, 4),
            np.array([(first, min(some), max(some)) for first, some in seconds.items()], np.uint8).reshape(
                -1, 3
            ),
            _classes(),
        )

    def cut(self, batch: Batch, scratch: Scratch) -> Stretches | None:
        """Return None if no token matches."""
        matches = scratch.array("matches", 3 * batch.size, np.int64)
        count = _find_matches(self._tables, batch, matches)
        if count == 0:
            return None
        texts = Batch(np.empty(batch.size + PADDING, np.uint8), np.zeros(batch.texts + count + 1, np.int64))
        stretches = Stretches(texts, np.full(texts.texts, NO_TOKEN), np.zeros_like(batch.offsets))
        _cut_out(batch, matches[: 3 * count], stretches)
        return stretches


@functools.cache
def _classes() -> np.ndarray:
    return np.frombuffer(read_classes(UNICODE_16, dict.fromkeys("LUXMNC", WORD) | {"W": WHITE}), np.uint8)


@helper
def _candidates(openings: np.ndarray, data: np.ndarray, at: int) -> int:
    """Return a mask of the 64 bytes from `at` on, with a bit wherever two bytes could open a token."""
    mask = 0
    for row in range(len(openings)):
        first = bytes_between(data, at, openings[row, 0], openings[row, 0])
        mask |= first & bytes_between(data, at + 1, openings[row, 1], openings[row, 2])
    return mask


@helper
def _touches_word(classes: np.ndarray, data: np.ndarray, start: int, first: int, end: int, stop: int) -> bool:
    if first > start and get(classes, character_before(data, start, first)[0]) == WORD:
        return True
    return end < stop and get(classes, character_at(data, end, stop)[0]) == WORD


@kernel
def _find_matches(tables: _Tables, batch: Batch, matches: np.ndarray) -> int:
    """Write each match's start, end and id, and return their number. The last one ended at `free`."""
    (data, offsets), classes, count = batch, tables.classes, 0
    for text in range(len(offsets) - 1):
        at = free = start = offsets[text]
        stop = offsets[text + 1]
        while at < stop:
            skipped = lowest_bit(_candidates(tables.openings, data, at))
            first, at = at + skipped, at + min(skipped + 1, 64)
            if skipped == 64:
                continue
            row, end = longest_match(tables.trie, data, first, stop)
            if row < 0 or tables.rows[row, ID] == NO_TOKEN:
                at = end
                continue
            if tables.rows[row, SINGLE_WORD] and _touches_word(classes, data, start, first, end, stop):
                continue
            while tables.rows[row, LSTRIP] and first > free:
                point, length = character_before(data, free, first)
                if get(classes, point) != WHITE:
                    break
                first -= length
            while tables.rows[row, RSTRIP] and end < stop:
                point, length = character_at(data, end, stop)
                if get(classes, point) != WHITE:
                    break
                end += length
            put(matches, 3 * count, first)
            put(matches, 3 * count + 1, end)
            put(matches, 3 * count + 2, tables.rows[row, ID])
            at, free, count = end, end, count + 1
    return count


@kernel
def _cut_out(batch: Batch, matches: np.ndarray, result: Stretches) -> None:
    match = stretch = written = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while True:
            has_match = match < len(matches) and get(matches, match) < stop
            size = (get(matches, match) if has_match else stop) - at
            for step in range(0, size, 64):
                copy_bytes(result.texts.data, written + step, batch.data, at + step, 64)
            stretch, written = stretch + 1, written + size
            put(result.texts.offsets, stretch, written)
            if not has_match:
                break
            put(result.leaders, stretch, get(matches, match + 2))
            at, match = get(matches, match + 1), match + 3
        result.firsts[text + 1] = stretch


@kernel
def _weave(
    leaders: np.ndarray,
    firsts: np.ndarray,
    bos: int,
    ids: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> None:
    written = 0
    for text in range(len(firsts) - 1):
        for stretch in range(firsts[text], firsts[text + 1]):
            leader = bos if stretch == firsts[text] else get(leaders, stretch)
            if leader != NO_TOKEN:
                put(out, written, leader)
                written += 1
            for at in range(get(offsets, stretch), get(offsets, stretch + 1)):
                put(out, written, get(ids, at))
                written += 1
        out_offsets[text + 1] = written
