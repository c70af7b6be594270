"""Find the training documents that leak validation text, so that `train` and `export` can drop them.

A leak equals a validation document, apart from white space at its ends. If both have MIN_DOCUMENT bytes, a
leak also is one that shares half of the shorter's text with it, in runs of at least MIN_RUN bytes.

Runs are found without looking at every byte. A run of 64 bytes has 33 grams of 32 bytes. So a scan tests only
every 33rd gram of a document, against a Bloom filter of all the validation text's grams. Around a hit it
looks up every gram, in a table of every 33rd of the validation text's. A match is followed both ways to the
ends of its run. A large validation set has a sparser filter and a denser scan, with steps that have no common
factor and so still meet in every run, as in Grabowski and Bieniecki's copMEM (2019).

The verifier finds leaks by other code, in `bese/verifier/leaks.py`.
"""

from typing import NamedTuple

import numpy as np

from bese.corpus.hashing import hash_trimmed
from bpe_fast import Batch
from bpe_fast.intrinsics import folded_multiply, get, load_word, prefetch, put, shift_right
from bpe_fast.jit import helper, kernel

MIN_DOCUMENT, MIN_RUN, GRAM = 200, 64, 32  # bytes
REACH = MIN_RUN - GRAM  # A shortest run goes at most this far beyond a gram in it.
STEPS = (1, 33), (2, 15), (5, 6), (11, 3), (33, 1)  # Each pair is the filter's step and the scan's.
MAX_ENTRIES = 32_000_000  # of the filter, at two bytes each
# Boilerplate must not make a scan quadratic, so a gram is indexed this often, in the shortest documents.
MAX_PLACES = 32
AHEAD = 24  # The filter's word is asked for this many steps early, so that it has arrived in time.
PLACE_BITS = 32
UNKNOWN = -1


class Index(NamedTuple):
    text: Batch  # the validation documents
    slots: np.ndarray  # a hash table, with part of a gram's hash above PLACE_BITS and its place + 1 below
    screen: np.ndarray  # a Bloom filter over the grams, which fits the cache where the table does not
    repeated: np.ndarray  # for each document, its bytes in runs that it has twice, or UNKNOWN
    screen_step: int
    scan_step: int


class Overlap(NamedTuple):
    """For each validation document, this holds what it shares with the document being scanned."""

    owner: np.ndarray  # the number + 1 of the scanned document that the other entries are for
    began: np.ndarray  # where the last stretch of runs began in that document
    reached: np.ndarray  # and where it ended
    scanned_bytes: np.ndarray  # of that document, in runs
    validation_bytes: np.ndarray  # of the validation document, in runs
    is_in_doubt: np.ndarray  # Only its repeats can settle whether it is leaked.
    is_shared: np.ndarray  # for each byte of the validation text


class LeakFinder:
    """Any thread may call a finder on a batch.

    >>> LeakFinder(Batch.of([b"held out", b""]))(Batch.of([b"held out\\n", b"held", b""])).tolist()
    [True, False, False]
    """

    def __init__(self, validation: Batch) -> None:
        hashes, lengths = hash_trimmed(validation)
        self._hashes, self._lengths = np.sort(hashes[lengths > 0]), np.sort(lengths[lengths > 0])
        lengths = np.diff(validation.offsets)
        shortest_first = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths < MIN_DOCUMENT) :]
        size = int(lengths[shortest_first].sum())
        steps = next((pair for pair in STEPS if size <= pair[0] * MAX_ENTRIES), STEPS[-1])
        slots = np.zeros(2 * (size // (REACH + 1) + len(shortest_first)) + 1, np.int64)
        screen = np.zeros(size // steps[0] // 4 + 1, np.int64)
        self._index = Index(validation, slots, screen, np.full(validation.texts, UNKNOWN), *steps)
        if size:
            _build_index(self._index, shortest_first)
        self._has_runs = size > 0

    def __call__(self, batch: Batch) -> np.ndarray:
        """Return which of the documents are leaks."""
        if len(self._hashes) == 0:
            return np.zeros(batch.texts, bool)
        hashes, _ = hash_trimmed(batch, self._lengths)
        is_leak = self._hashes[np.searchsorted(self._hashes, hashes) % len(self._hashes)] == hashes
        text, must_scan = self._index.text, self._has_runs
        while must_scan:
            overlap = Overlap._make([*np.zeros((6, text.texts), np.int64), np.empty(text.size, np.uint8)])
            _scan(
                self._index,
                batch,
                overlap,
                np.empty(batch.size // self._index.scan_step + 1, np.int64),
                is_leak,
            )
            for document in np.flatnonzero(overlap.is_in_doubt).tolist():
                self._index.repeated[document] = _count_repeated(text.text(document))
            must_scan = bool(overlap.is_in_doubt.any())
        return is_leak


def _count_repeated(text: bytes) -> int:
    """Count the bytes in runs that a text has more than once. The scan may find only one place of each."""
    runs = np.fromiter((hash(text[at : at + MIN_RUN]) for at in range(len(text) - MIN_RUN + 1)), np.int64)
    _, which, counts = np.unique(runs, return_inverse=True, return_counts=True)
    return int(np.minimum(np.diff(np.flatnonzero(counts[which] > 1), prepend=-MIN_RUN), MIN_RUN).sum())


@helper
def _hash_ends(data: np.ndarray, at: int) -> int:
    """Hash a gram's first and last word, which is enough for the filter."""
    return folded_multiply(
        load_word(data, at) ^ 0x243F6A8885A308D3, load_word(data, at + 24) ^ 0x13198A2E03707344
    )


@helper
def _hash_gram(data: np.ndarray, at: int) -> int:
    return folded_multiply(
        _hash_ends(data, at) ^ load_word(data, at + 8), load_word(data, at + 16) ^ 0x452821E638D01377
    )


@helper
def _place_in(table: np.ndarray, code: int) -> int:
    """Scale the hash's low half to an index of the table."""
    return shift_right((code & 0x7FFFFFFF) * len(table), 31)


@helper
def _screen_bits(code: int) -> int:
    return 1 << shift_right(code, 58) | 1 << (code >> 52 & 63) | 1 << (code >> 46 & 63)


@helper
def _may_have(screen: np.ndarray, data: np.ndarray, at: int) -> bool:
    code = _hash_ends(data, at)
    return ~get(screen, _place_in(screen, code)) & _screen_bits(code) == 0


@helper
def _fetch_word(screen: np.ndarray, data: np.ndarray, at: int) -> None:
    prefetch(screen, _place_in(screen, _hash_ends(data, at)))


@helper
def _agree(first: np.ndarray, at: int, second: np.ndarray, other: int, most: int, direction: int) -> int:
    """Count the equal bytes from these two places on, in one direction, up to `most`."""
    done = 0
    while done < most and get(first, at + direction * done) == get(second, other + direction * done):
        done += 1
    return done


@kernel
def _build_index(index: Index, documents: np.ndarray) -> None:
    """Enter these documents' grams into the filter, and into the table by linear probing."""
    (data, offsets), slots, screen = index.text, index.slots, index.screen
    for document in documents:
        start, stop = get(offsets, document), get(offsets, document + 1)
        for at in range(start, stop - GRAM + 1, index.screen_step):
            _fetch_word(screen, data, min(at + AHEAD * index.screen_step, stop))
            code = _hash_ends(data, at)
            put(screen, _place_in(screen, code), get(screen, _place_in(screen, code)) | _screen_bits(code))
        for at in range(start, stop - GRAM + 1, REACH + 1):
            code = _hash_gram(data, at)
            slot, places, is_repeat = _place_in(slots, code), 0, False
            while get(slots, slot):
                entry = get(slots, slot)
                if (entry ^ code) >> PLACE_BITS == 0:
                    places, earlier = places + 1, (entry & 0xFFFFFFFF) - 1
                    if start + REACH <= earlier < at:  # With equal surroundings, it finds the same runs.
                        most = min(MIN_RUN + REACH, stop - at + REACH)
                        is_repeat |= _agree(data, at - REACH, data, earlier - REACH, most, 1) == most
                slot = slot + 1 if slot + 1 < len(slots) else 0
            if places < MAX_PLACES and not is_repeat:
                put(slots, slot, code >> PLACE_BITS << PLACE_BITS | at + 1)


@kernel
def _scan(index: Index, batch: Batch, overlap: Overlap, hits: np.ndarray, is_leak: np.ndarray) -> None:
    """Set `is_leak` for each document of the batch that shares enough runs with one validation document."""
    (data, offsets), slots, screen = batch, index.slots, index.screen
    count, size = 0, get(offsets, len(is_leak))
    for at in range(0, size, index.scan_step):
        _fetch_word(screen, data, min(at + AHEAD * index.scan_step, size))
        put(hits, count, at)
        count += _may_have(screen, data, at)
    # A run that has a gram also has the one this far before it, or the one this far after it.
    aside, document, looked_up = REACH // 2 // index.screen_step * index.screen_step, 0, 0
    for number in range(count):
        hit = get(hits, number)
        if not (_may_have(screen, data, max(hit - aside, 0)) or _may_have(screen, data, hit + aside)):
            continue
        while get(offsets, document + 1) <= hit:
            document += 1
        start, stop = get(offsets, document), get(offsets, document + 1)
        if stop - start < MIN_DOCUMENT or is_leak[document]:
            continue
        for at in range(max(hit - REACH, start, looked_up), min(hit + REACH, stop - GRAM) + 1):
            code, looked_up = _hash_gram(data, at), at + 1
            slot = _place_in(slots, code)
            while get(slots, slot):
                entry = get(slots, slot)
                if (entry ^ code) >> PLACE_BITS == 0:
                    place = (entry & 0xFFFFFFFF) - 1
                    is_leak[document] |= _add_run(index, overlap, batch, document, at, place)
                slot = slot + 1 if slot + 1 < len(slots) else 0


@helper
def _add_run(index: Index, overlap: Overlap, batch: Batch, document: int, at: int, place: int) -> bool:
    """Count the run through `at` and the validation text's `place`. Return True if that makes a leak."""
    text, start, stop = index.text, get(batch.offsets, document), get(batch.offsets, document + 1)
    other, above = 0, len(text.offsets) - 1
    while above - other > 1:
        middle = (other + above) >> 1
        other, above = (middle, above) if get(text.offsets, middle) <= place else (other, middle)
    other_start, other_stop = get(text.offsets, other), get(text.offsets, other + 1)
    is_new = overlap.owner[other] != document + 1
    began, reached = (start, start) if is_new else (overlap.began[other], overlap.reached[other])
    is_inside = at + MIN_RUN <= reached  # If this run goes further, a later gram finds it too.
    if is_inside and at - REACH >= began:
        return False
    floor, ceiling = max(start, min(reached, at) - MIN_RUN), at + MIN_RUN if is_inside else stop
    back = _agree(batch.data, at - 1, text.data, place - 1, min(at - floor, place - other_start), -1)
    ahead = _agree(batch.data, at, text.data, place, min(ceiling - at, other_stop - place), 1)
    if back + ahead < MIN_RUN:
        return False
    length = min(other_stop - other_start, stop - start)
    is_other_shorter = other_stop - other_start == length
    if is_new:
        overlap.owner[other], overlap.scanned_bytes[other], overlap.validation_bytes[other] = (
            document + 1,
            0,
            0,
        )
    overlap.scanned_bytes[other] += max(began - at + back, 0) + max(at + ahead - max(at - back, reached), 0)
    overlap.began[other] = at - back if at - back > reached else min(at - back, began)
    overlap.reached[other] = max(at + ahead, reached)
    if not is_other_shorter:
        return 2 * overlap.scanned_bytes[other] >= length
    # A line that the document has many times, such as a rule of dashes, is still only one line of the other.
    for byte in range(other_start, other_stop if is_new else other_start):
        put(overlap.is_shared, byte, 0)
    for byte in range(place - back, place + ahead):
        overlap.validation_bytes[other] += 1 - get(overlap.is_shared, byte)
        put(overlap.is_shared, byte, 1)
    if 2 * overlap.scanned_bytes[other] < length:
        return False
    is_leak = 2 * (overlap.validation_bytes[other] + max(index.repeated[other], 0)) >= length
    overlap.is_in_doubt[other] |= not is_leak and index.repeated[other] == UNKNOWN
    return is_leak
