"""Find the validation documents that a training text leaks, by other means than the exporter's.

A leak equals a validation document, apart from white space at its ends. If both have MIN_DOCUMENT bytes, a
leak also is one that shares half of the shorter's text with it, in runs of at least MIN_RUN bytes.

Every such run holds one of the validation text's samples, so matching samples bound what two documents can
share. The few pairs that might share enough are then compared run by run, so there is no false alarm.
"""

import numpy as np

from bese.corpus.hashing import hash_trimmed
from bpe_fast import Batch
from bpe_fast.intrinsics import folded_multiply, get, load_word, put
from bpe_fast.jit import helper, kernel

MIN_DOCUMENT, MIN_RUN = 200, 64  # bytes
SAMPLE, STEP = 48, 16  # A sample of this many bytes begins at every STEPth place.
MAX_HOLDERS = 8  # Boilerplate is matched with only this many of the documents that hold it, the shortest.
PIECE = 1 << 18  # the bytes that are screened at a time


class ValidationText:
    def __init__(self, texts: Batch) -> None:
        self._texts, self._lengths = texts, np.diff(texts.offsets)
        hashes, trimmed_lengths = hash_trimmed(texts)
        filled = np.flatnonzero(trimmed_lengths)
        self._whole, first, copies = np.unique(hashes[filled], return_index=True, return_counts=True)
        self._first = filled[first]  # Of equal documents, the first stands for all.
        self._copies = np.zeros(texts.texts, np.int64)
        self._copies[self._first] = copies

        sampled = self._first[self._lengths[self._first] >= MIN_DOCUMENT]
        self._holders = sampled[np.argsort(self._lengths[sampled], kind="stable")]
        self._rank_bits = len(sampled).bit_length()
        # An entry is a sample's hash, with the rank of the document that holds it for its lowest bits.
        counts = (self._lengths[self._holders] - SAMPLE) // STEP + 1
        entries = np.empty(counts.sum(), np.int64)
        self._screen = np.zeros(1 << (len(entries) // 2).bit_length(), np.int64)
        _sample(texts, self._holders, self._rank_bits, entries, self._screen)
        entries.sort()
        self._entries = entries[np.append(True, entries[1:] != entries[:-1])[: len(entries)]]

    def count(self, leaked: set[int]) -> int:
        """Return how many validation documents are equal to these, which `find_leaks` gave."""
        return int(self._copies[list(leaked)].sum())

    def find_leaks(self, batch: Batch) -> np.ndarray:
        """Return a row for each leak: its number in the batch, and that of the validation document."""
        if len(self._whole) == 0:
            return np.zeros((0, 2), np.int64)
        hashes, _ = hash_trimmed(batch)
        nearest = np.searchsorted(self._whole, hashes) % len(self._whole)
        equal = np.flatnonzero(self._whole[nearest] == hashes)
        leaks = dict(
            zip(equal.tolist(), ([first] for first in self._first[nearest[equal]].tolist()), strict=True)
        )
        for document, other in self._suspects(batch):
            found = leaks.setdefault(document, [])
            # A copy leaks its original, which settles the matter however many others are like it.
            is_copy = bool(found) and self._whole[nearest[document]] == hashes[document]
            if not is_copy and shares_half(
                batch.section(document, document + 1), self._texts.section(other, other + 1)
            ):
                found.append(other)
        pairs = [(document, other) for document, found in leaks.items() for other in found]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def _suspects(self, batch: Batch) -> list[tuple[int, int]]:
        """Return the pairs of documents whose matching samples leave room for a leak."""
        if len(self._entries) == 0:
            return []
        lengths, covered = np.diff(batch.offsets), []
        places, codes = np.empty((2, min(batch.size, PIECE)), np.int64)
        for start in range(0, batch.size - SAMPLE + 1, PIECE):
            stop = min(start + PIECE, batch.size - SAMPLE + 1)
            count = _screen(batch.data, start, stop, self._screen, places, codes)
            at, ranks = self._look_up(places[:count], codes[:count])
            pairs = (np.searchsorted(batch.offsets, at, "right") - 1) << self._rank_bits | ranks
            order = np.lexsort((at, pairs))
            at, pairs = at[order], pairs[order]
            # A run ends less than STEP bytes beyond its outermost samples.
            reach = SAMPLE + 2 * STEP
            is_first = np.diff(pairs, prepend=-1) != 0
            gained = np.where(is_first, reach, np.minimum(np.diff(at, prepend=0), reach))
            if len(pairs):
                covered.append([pairs[is_first], np.add.reduceat(gained, np.flatnonzero(is_first))])
        if not covered:
            return []
        pairs, gained = np.concatenate(covered, axis=1)
        pairs, which = np.unique(pairs, return_inverse=True)
        documents, others = pairs >> self._rank_bits, self._holders[pairs & (1 << self._rank_bits) - 1]
        shorter = np.minimum(lengths[documents], self._lengths[others])
        is_suspect = (2 * np.bincount(which, gained) >= shorter) & (shorter >= MIN_DOCUMENT)
        return list(zip(documents[is_suspect].tolist(), others[is_suspect].tolist(), strict=True))

    def _look_up(self, places: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each place once for each document that holds its sample, and those documents' ranks."""
        low_bits = (1 << self._rank_bits) - 1
        first = np.searchsorted(self._entries, codes & ~low_bits)
        counts = np.minimum(np.searchsorted(self._entries, codes | low_bits, "right") - first, MAX_HOLDERS)
        entries = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return np.repeat(places, counts), self._entries[entries] & low_bits


def shares_half(first: Batch, second: Batch) -> bool:
    """Return True if each of two texts has half of the shorter's length in runs that the other has too."""
    shorter, longer = sorted((first, second), key=lambda text: text.size)
    runs = _hash_runs(shorter, 0, shorter.size)
    known, which = np.unique(runs, return_inverse=True)
    is_shared, places = np.zeros(len(known), bool), []
    for start in range(0, longer.size - MIN_RUN + 1, PIECE):
        others = _hash_runs(longer, start, min(start + PIECE + MIN_RUN - 1, longer.size))
        nearest = np.searchsorted(known, others) % len(known)
        matches = np.flatnonzero(known[nearest] == others)
        is_shared[nearest[matches]] = True
        places.append(start + matches)
    sides = np.flatnonzero(is_shared[which]), np.concatenate(places)
    shared = min(np.minimum(np.diff(side, prepend=-MIN_RUN), MIN_RUN).sum() for side in sides)
    return bool(2 * shared >= shorter.size)


def _hash_runs(text: Batch, start: int, stop: int) -> np.ndarray:
    codes = np.empty(stop - start - MIN_RUN + 1, np.int64)
    _hash_every_run(text.data, start, codes)
    return codes


@helper
def _hash_words(data: np.ndarray, at: int, size: int) -> int:
    code = 0x24093822299F31D0
    for word in range(0, size, 8):
        code = folded_multiply(code ^ load_word(data, at + word), 0x3F84D5B5B5470917)
    return code


@helper
def _screen_place(data: np.ndarray, at: int) -> int:
    """Hash only the sample's two ends, since this is done at every byte."""
    return folded_multiply(
        load_word(data, at) ^ 0x2FFD72DBD01ADFB7, load_word(data, at + SAMPLE - 8) ^ 0x3A7C9045F12C7F99
    )


@helper
def _screen_bits(code: int) -> int:
    return 1 << (code >> 32 & 63) | 1 << (code >> 38 & 63)


@kernel
def _hash_every_run(data: np.ndarray, start: int, codes: np.ndarray) -> None:
    for run in range(len(codes)):
        put(codes, run, _hash_words(data, start + run, MIN_RUN))


@kernel
def _sample(
    texts: Batch, holders: np.ndarray, rank_bits: int, entries: np.ndarray, screen: np.ndarray
) -> None:
    """Write an entry for each sample of these documents, and set its bits in the screen, a Bloom filter."""
    (data, offsets), count = texts, 0
    for rank in range(len(holders)):
        for at in range(offsets[holders[rank]], offsets[holders[rank] + 1] - SAMPLE + 1, STEP):
            put(entries, count, _hash_words(data, at, SAMPLE) >> rank_bits << rank_bits | rank)
            code, count = _screen_place(data, at), count + 1
            screen[code & len(screen) - 1] |= _screen_bits(code)


@kernel
def _screen(
    data: np.ndarray, start: int, stop: int, screen: np.ndarray, places: np.ndarray, codes: np.ndarray
) -> int:
    """Write the places that may begin a sample, with their hashes. Return how many there are."""
    count = 0
    for at in range(start, stop):
        code = _screen_place(data, at)
        if ~get(screen, code & len(screen) - 1) & _screen_bits(code) == 0:
            put(places, count, at)
            put(codes, count, _hash_words(data, at, SAMPLE))
            count += 1
    return count
