"""A model's `precompiled_charsmap` is a double-array trie that maps source bytes to their replacements."""

from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING
from bpe_fast.intrinsics import get
from bpe_fast.jit import helper

LABEL, ENDS_KEY, PLACE = 0x800000FF, 0x100, 0x7FFFFFFF  # These masks select the parts of a unit.
BLOCK = 256  # The children of a node lie within one block of this many units.
LONGEST_KEY = 1024  # A key's bytes need a limit, because a damaged trie may have a loop.


class CharacterMap(NamedTuple):
    units: np.ndarray  # uint32
    replacements: np.ndarray  # uint8: strings that end with NUL
    root: int


def parse_character_map(content: bytes) -> CharacterMap:
    """Return the map, which has no keys if `content` is empty. Raise ValueError if it is cut short."""
    size = int.from_bytes(content[:4], "little")
    if content and (size % 4 or not 0 < size <= len(content) - 4):
        raise ValueError("its character map is damaged")
    units = np.frombuffer(content[4 : 4 + size], "<u4").astype(np.uint32)
    units = np.pad(units, (0, BLOCK - len(units) % BLOCK), constant_values=LABEL)
    replacements = np.frombuffer(bytearray(content[4 + size :] + bytes(PADDING)), np.uint8)
    return CharacterMap(units, replacements, _offset.py_func(int(units[0])) if content else 0)  # type: ignore[attr-defined]


def short_keys(table: CharacterMap) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each byte is a key, and whether each two bytes start one."""
    labels = np.arange(256)

    def children(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = nodes[..., None] ^ labels
        units = table.units.take(places, mode="clip").astype(np.int64)  # The last unit is only padding.
        return places ^ _offset.py_func(units), np.where(units & LABEL == labels, units, -1)  # type: ignore[attr-defined]

    nodes, units = children(np.array(table.root))
    return (units >= 0) & (units & ENDS_KEY > 0), (units[:, None] >= 0) & (children(nodes)[1] >= 0)


@helper
def _offset(unit: int) -> int:
    """Return the number that leads, by XOR, from a unit's place to its children's block."""
    return unit >> 10 << (unit >> 6 & 8)


@helper
def longest_key(table: CharacterMap, data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the end of the longest key at `start`, and the place of its replacement.

    If no key matches, the end is `start`.
    """
    units, node, end, place = table.units, table.root, start, 0
    for at in range(start, min(stop, start + LONGEST_KEY)):
        node ^= get(data, at)
        if node >= len(units) or get(units, node) & LABEL != get(data, at):
            break
        unit = get(units, node)
        node ^= _offset(unit)
        if unit & ENDS_KEY and node < len(units):
            end, place = at + 1, min(get(units, node) & PLACE, len(table.replacements) - PADDING)
    return end, place
