"""An added token is a text that becomes one id before the rest of the text is split.

The leftmost token matches first. Of the tokens that start at one place, the longest matches.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.chain import Chain
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, lowest_bit, put
from bpe_fast.jit import helper, kernel
from bpe_fast.split.unicode_classes import UNICODE_16, read_classes
from bpe_fast.trie import Trie, longest_match, make_trie
from bpe_fast.utf8 import character_at, character_before

WORD, WHITE = 1, 2
NO_TOKEN = -1
ID, LSTRIP, RSTRIP, SINGLE_WORD, AT_START = range(5)


class AddedToken(NamedTuple):
    text: str
    id: int  # With NO_TOKEN the text stays text, but no other token matches inside it.
    lstrip: bool = False  # It removes the white space before it.
    rstrip: bool = False  # It removes the white space after it.
    single_word: bool = False  # It matches only with no word character beside it.
    normalized: bool = False  # It is looked for after the normalizer, not before.
    special: bool = False  # It matches only if special text is to become tokens.
    at_start: bool = False  # It matches only at the start of a text.


class Segments(NamedTuple):
    """Segments are what remains of texts when their added tokens are cut out.

    A text with n added tokens has n + 1 segments, some of which may be empty.
    """

    texts: Batch
    tokens_before: np.ndarray  # int64 [segments]: the id before each, or NO_TOKEN at the start of a text
    first_segments: np.ndarray  # int64 [original texts + 1]: each text's first segment

    def insert_tokens(
        self, ids: np.ndarray, offsets: np.ndarray, bos: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Join the segments' ids with the added tokens' ids. Each text starts with `bos`, if given."""
        out, out_offsets = (
            np.empty(len(ids) + len(self.tokens_before), ids.dtype),
            np.zeros_like(self.first_segments),
        )
        _insert_tokens(
            self.tokens_before,
            self.first_segments,
            NO_TOKEN if bos is None else bos,
            ids,
            offsets,
            out,
            out_offsets,
        )
        return out[: out_offsets[-1]], out_offsets

    def join(self, texts: Batch, literals: Mapping[int, bytes]) -> Batch:
        """Join a text for each segment with the added tokens' `literals`, and return the whole texts."""
        parts = zip(self.tokens_before.tolist(), texts.to_list(), strict=True)
        joined = Batch.of([text if token == NO_TOKEN else literals[token] + text for token, text in parts])
        return Batch(joined.data, joined.offsets[self.first_segments])


class _MatcherTables(NamedTuple):
    trie: Trie  # its values are rows of `rows`
    rows: np.ndarray  # int64 [tokens, 5]: ID, LSTRIP, RSTRIP, SINGLE_WORD and AT_START
    prefixes: np.ndarray  # uint8 [n, 3]: a first byte, and the lowest and highest byte that can follow it
    classes: np.ndarray  # uint8 [code points]: WORD, WHITE or 0


class TokenMatcher:
    """A TokenMatcher finds added tokens in a batch, and cuts them out.

    >>> matcher = TokenMatcher([AddedToken("<mask>", 7, lstrip=True)])
    >>> segments = matcher.cut(Batch.of([b"to <mask> be", b"or"]), Scratch())
    >>> segments.texts.to_list(), segments.tokens_before.tolist(), segments.first_segments.tolist()
    ([b'to', b' be', b'or'], [-1, 7, -1], [0, 2, 3])
    """

    def __init__(self, tokens: Sequence[AddedToken]) -> None:
        texts = [token.text.encode() for token in tokens]
        second_bytes: dict[int, set[int]] = {}
        for text in texts:  # Any byte may follow a token of one byte.
            second_bytes.setdefault(text[0], set()).update(text[1:2] or (0, 255))
        prefixes = [(first, min(seconds), max(seconds)) for first, seconds in second_bytes.items()]
        rows = [(token.id, token.lstrip, token.rstrip, token.single_word, token.at_start) for token in tokens]
        self._tables = _MatcherTables(
            make_trie(texts, range(len(texts))),
            np.array(rows, np.int64).reshape(-1, 5),
            np.array(prefixes, np.uint8).reshape(-1, 3),
            _classes(),
        )

    def cut(self, batch: Batch, scratch: Scratch) -> Segments | None:
        """Return the segments between the tokens, or None if no token matches."""
        matches = scratch.array("matches", 3 * batch.size, np.int64)
        count = _find_matches(self._tables, batch, matches)
        if count == 0:
            return None
        texts = Batch(np.empty(batch.size + PADDING, np.uint8), np.zeros(batch.texts + count + 1, np.int64))
        segments = Segments(texts, np.full(texts.texts, NO_TOKEN), np.zeros_like(batch.offsets))
        _cut_out(batch, matches[: 3 * count], segments)
        return segments

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        """Make the chain stop at a text that holds a token."""
        chain.add(_find_matches, self._tables, batch, np.empty(3 * len(batch.data), np.int64), high=0)
        return batch


@functools.cache
def _classes() -> np.ndarray:
    return np.frombuffer(read_classes(UNICODE_16, dict.fromkeys("LUXMNC", WORD) | {"W": WHITE}), np.uint8)


@helper
def _candidates(prefixes: np.ndarray, data: np.ndarray, at: int) -> int:
    """Return a mask of the 64 bytes from `at` on, with a bit wherever two bytes could open a token."""
    mask = 0
    for row in range(len(prefixes)):
        first = bytes_between(data, at, prefixes[row, 0], prefixes[row, 0])
        mask |= first & bytes_between(data, at + 1, prefixes[row, 1], prefixes[row, 2])
    return mask


@helper
def _touches_word(classes: np.ndarray, data: np.ndarray, start: int, first: int, end: int, stop: int) -> bool:
    if first > start and get(classes, character_before(data, start, first)[0]) == WORD:
        return True
    return end < stop and get(classes, character_at(data, end, stop)[0]) == WORD


@kernel
def _find_matches(tables: _MatcherTables, batch: Batch, matches: np.ndarray) -> int:
    """Write each match's start, end and id to `matches`, and return the number of matches."""
    (data, offsets), classes, count = batch, tables.classes, 0
    for text in range(len(offsets) - 1):
        at = last_end = start = offsets[text]
        stop = offsets[text + 1]
        while at < stop:
            skipped = lowest_bit(_candidates(tables.prefixes, data, at))
            first, at = at + skipped, at + min(skipped + 1, 64)
            if skipped == 64:
                continue
            row, end = longest_match(tables.trie, data, first, stop)
            if row >= 0 and tables.rows[row, AT_START] and first > start:
                continue
            if row < 0 or tables.rows[row, ID] == NO_TOKEN:
                at = end
                continue
            if tables.rows[row, SINGLE_WORD] and _touches_word(classes, data, start, first, end, stop):
                continue
            while tables.rows[row, LSTRIP] and first > last_end:
                point, length = character_before(data, last_end, first)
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
            at, last_end, count = end, end, count + 1
    return count


@kernel
def _cut_out(batch: Batch, matches: np.ndarray, result: Segments) -> None:
    match = segment = written = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while True:
            has_match = match < len(matches) and get(matches, match) < stop
            size = (get(matches, match) if has_match else stop) - at
            for step in range(0, size, 64):
                copy_bytes(result.texts.data, written + step, batch.data, at + step, 64)
            segment, written = segment + 1, written + size
            put(result.texts.offsets, segment, written)
            if not has_match:
                break
            put(result.tokens_before, segment, get(matches, match + 2))
            at, match = get(matches, match + 1), match + 3
        result.first_segments[text + 1] = segment


@kernel
def _insert_tokens(
    tokens_before: np.ndarray,
    first_segments: np.ndarray,
    bos: int,
    ids: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> None:
    written = 0
    for text in range(len(first_segments) - 1):
        for segment in range(first_segments[text], first_segments[text + 1]):
            token = bos if segment == first_segments[text] else get(tokens_before, segment)
            if token != NO_TOKEN:
                put(out, written, token)
                written += 1
            for at in range(get(offsets, segment), get(offsets, segment + 1)):
                put(out, written, get(ids, at))
                written += 1
        out_offsets[text + 1] = written
