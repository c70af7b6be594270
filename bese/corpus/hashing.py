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
    _hash(batch, keys, hashes)
    return hashes.view(np.uint64)


def hash_trimmed(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return each document's hash and length, without the white space at its ends."""
    bounds = np.zeros(2 * batch.texts + 1, np.int64)  # The stretches between documents count as texts too.
    _trim(batch, bounds[1:])
    return hash_documents(Batch(batch.data, bounds))[1::2], np.diff(bounds)[1::2]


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
def _trim(batch: Batch, bounds: np.ndarray) -> None:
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
        bounds[2 * text], bounds[2 * text + 1] = start, stop


@kernel
def _hash(batch: Batch, keys: Keys, hashes: np.ndarray) -> None:
    """Write one hash for each document. `batch.data` has padding, so a word may be read past a text's end."""
    data, offsets = batch
    for text in range(len(hashes)):
        at, stop = get(offsets, text), get(offsets, text + 1)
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
