"""Hash each document to 64 bits, at memory speed. The hash is not cryptographic."""

import secrets

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.intrinsics import folded_multiply, get, load_word, put
from bpe_fast.jit import helper, kernel

Keys = tuple[int, int, int, int]

# These are digits of pi. Tokenizer files and manifests store the hashes, so the function must never change.
STORED_KEYS: Keys = (0x243F6A8885A308D3, 0x13198A2E03707344, 0x24093822299F31D0, 0x452821E638D01377)


def random_keys() -> Keys:
    """Return keys that the author of a file cannot know, and so cannot build a collision for."""
    return secrets.randbits(63), secrets.randbits(63), secrets.randbits(63), secrets.randbits(63)


def hash_documents(batch: Batch, keys: Keys = STORED_KEYS) -> np.ndarray:
    hashes = np.empty(batch.texts, np.int64)
    _hash(batch.data, batch.offsets[:-1], batch.offsets[1:], keys, hashes)
    return hashes.view(np.uint64)


def hash_trimmed(batch: Batch, wanted: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each document's hash and length, without the white space at its ends.

    If the sorted array of `wanted` lengths lacks a document's, that one is taken as empty, which saves time.
    """
    starts, stops, hashes = np.empty((3, batch.texts), np.int64)
    _trim(batch, starts, stops)
    if wanted is not None:
        is_wanted = wanted[np.searchsorted(wanted, stops - starts) % len(wanted)] == stops - starts
        stops = np.where(is_wanted, stops, starts)
    _hash(batch.data, starts, stops, STORED_KEYS, hashes)
    return hashes.view(np.uint64), stops - starts


@helper
def _is_space(word: int, size: int) -> bool:
    """Return True if the first `size` bytes are the UTF-8 of a character that `str.strip` removes."""
    code = word & (1 << 8 * size) - 1
    if size == 1:
        return 9 <= code <= 13 or 28 <= code <= 32
    if size == 2:
        return code in (0x85C2, 0xA0C2)
    is_typographic = code & 0xFFFF == 0x80E2 and 0x80 <= code >> 16 <= 0x8A
    return is_typographic or code in (0x809AE1, 0xA880E2, 0xA980E2, 0xAF80E2, 0x9F81E2, 0x8080E3)


@kernel
def _trim(batch: Batch, starts: np.ndarray, stops: np.ndarray) -> None:
    """Write where each text starts and stops, without the white space at its ends."""
    data, offsets = batch
    for text in range(len(offsets) - 1):
        start, stop, size = get(offsets, text), get(offsets, text + 1), 1
        while size <= min(3, stop - start):
            if _is_space(load_word(data, start), size):
                start, size = start + size, 1
            elif _is_space(load_word(data, stop - size), size):
                stop, size = stop - size, 1
            else:
                size += 1
        starts[text], stops[text] = start, stop


@kernel
def _hash(data: np.ndarray, starts: np.ndarray, stops: np.ndarray, keys: Keys, hashes: np.ndarray) -> None:
    """Write one hash for each document. `data` has padding, so a word may be read past a text's end."""
    for text in range(len(hashes)):
        at, stop = get(starts, text), get(stops, text)
        first, second = keys[0] ^ folded_multiply(stop - at, keys[3]), keys[1]
        while at + 32 <= stop:  # Two independent chains let the processor overlap the multiplications.
            first ^= folded_multiply(load_word(data, at) ^ keys[2], load_word(data, at + 8) ^ first)
            second ^= folded_multiply(load_word(data, at + 16) ^ keys[3], load_word(data, at + 24) ^ second)
            at += 32
        while at < stop:
            word = load_word(data, at) << 8 * max(at + 8 - stop, 0)  # The shift drops the next text.
            first ^= folded_multiply(word ^ keys[2], first ^ keys[1])
            at += 8
        put(hashes, text, folded_multiply(first ^ keys[3], second ^ keys[2]) ^ first)
