"""`Normalizer` runs SentencePiece's normalizer as a transform.

It reads the text in steps. A step copies the longest user-defined symbol, or else replaces the longest key of
the character map, or else copies one character. Most ASCII needs no step, and is copied in blocks.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bese.errors import InputError
from bese.formats.byte_table import SENTENCEPIECE_SPACE
from bese.tokenizers.alignment import NO_ORIGINS, AlignedTransform, has_room, record_block_origins
from bese.tokenizers.capitals import empty_like
from bese.tokenizers.loss import Loss
from bpe_fast.batch import PADDING, Batch, Scratch
from bpe_fast.chain import CannotChain, Chain, one_text
from bpe_fast.intrinsics import bytes_between, copy_bytes, get, load_word, lowest_bit, put, shift_right
from bpe_fast.jit import helper, kernel
from bpe_fast.trie import Trie, longest_match, make_trie
from bpe_fast.utf8 import decode_character

# A model's `precompiled_charsmap` is a double-array trie that maps source bytes to their replacements.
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
    return CharacterMap(units, replacements, _offset(int(units[0])) if content else 0)


def short_keys(table: CharacterMap) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each byte is a key, and whether each two bytes start one."""
    labels = np.arange(256)

    def children(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = nodes[..., None] ^ labels
        units = table.units.take(places, mode="clip").astype(np.int64)  # The last unit is only padding.
        return places ^ _offset(units), np.where(units & LABEL == labels, units, -1)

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


SPACE = ord(" ")
SPACE_SIGN = int.from_bytes(SENTENCEPIECE_SPACE.encode(), "little")
DONE, NO_ROOM = -1, -2  # The kernel returns one of these, or the place of a byte that is not UTF-8.


class _Rules(NamedTuple):
    character_map: CharacterMap
    symbols: Trie  # the user-defined ones
    starts_symbol: np.ndarray  # uint8 [256]
    adds_prefix: bool
    adds_suffix: bool
    removes_spaces: bool
    escapes: bool
    plain: tuple[int, int]  # a range of ASCII that stays as it is, unless a byte of `combining` follows
    combining: tuple[int, int]
    space_is_plain: bool
    markers: tuple[int, int, int, int]  # see `_marker_bytes`


class Normalizer(AlignedTransform):
    def __init__(self, spec: Any, symbols: Sequence[bytes], space_as_suffix: bool) -> None:
        """`spec` is the model's NormalizerSpec. Raise ValueError with the cause if it is damaged."""
        character_map = parse_character_map(spec.precompiled_charsmap)
        starts_symbol = np.isin(np.arange(256), [text[0] for text in symbols])
        is_key, starts_key = short_keys(character_map)
        plain = ~(is_key | starts_symbol | starts_key[:, :128].any(axis=1))[:128]
        combining = np.flatnonzero(starts_key[:128][plain].any(axis=0))
        self._rules = _Rules(
            character_map,
            make_trie(symbols, range(len(symbols))),
            starts_symbol.view(np.uint8),
            adds_prefix=spec.add_dummy_prefix and not space_as_suffix,
            adds_suffix=spec.add_dummy_prefix and space_as_suffix,
            removes_spaces=spec.remove_extra_whitespaces,
            escapes=spec.escape_whitespaces,
            plain=_longest_run(plain & (np.arange(128) != SPACE)),
            combining=(int(combining.min(initial=255)), int(combining.max()) if len(combining) else 255),
            space_is_plain=bool(plain[SPACE]),
            markers=_marker_bytes(symbols),
        )
        strips_all = spec.remove_extra_whitespaces and spec.escape_whitespaces
        self._most_stripped = sys.maxsize if strips_all else int(self._rules.adds_prefix)
        changes = spec.add_dummy_prefix or spec.remove_extra_whitespaces or spec.escape_whitespaces
        self.loss = Loss.NORMALIZES if changes or spec.precompiled_charsmap else Loss.NONE

    def rewrite(self, batch: Batch, out: Batch, origins: np.ndarray) -> bool:
        outcome = _normalize(self._rules, batch, out, origins)
        if outcome >= 0:
            start = batch.offsets[np.searchsorted(batch.offsets, outcome, "right") - 1]
            raise InputError(
                f"a text is not UTF-8 at byte {outcome - start}, which this SentencePiece model needs. "
                "Use a BPE."
            )
        return outcome == DONE

    def invert(self, batch: Batch) -> Batch:
        """Remove the leading spaces that the library removes when it decodes."""
        if not self._most_stripped:
            return batch
        out = empty_like(batch)
        _strip_spaces(batch, self._most_stripped, out)
        return out

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(len(batch.data) + 256)
        chain.add(_normalize, self._rules, batch, out, NO_ORIGINS, low=DONE, high=DONE)
        return out

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        out = one_text(len(batch.data))
        chain.add(_strip_spaces, batch, self._most_stripped, out)
        return out


class Denormalizer(Normalizer):
    """A model may have a second map, which the library applies to what it decodes."""

    def align(self, batch: Batch, scratch: Scratch, with_origins: bool = True) -> tuple[Batch, np.ndarray]:
        return batch, np.arange(batch.size + batch.texts, dtype=np.uint32) if with_origins else NO_ORIGINS

    def invert(self, batch: Batch) -> Batch:
        texts = Batch.of([text.decode(errors="replace").encode() for text in batch.to_list()])
        return super().align(texts, Scratch(), with_origins=False)[0]

    def chain(self, chain: Chain, batch: Batch) -> Batch:
        return batch

    def chain_inverse(self, chain: Chain, batch: Batch) -> Batch:
        raise CannotChain


def _longest_run(flags: np.ndarray) -> tuple[int, int]:
    """Return the first and last index of the longest run of True, or 0xFF, which UTF-8 never uses."""
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    first, stop = max(runs, key=lambda run: run[1] - run[0], default=(0xFF, 0x100))
    return first, stop - 1


def _marker_bytes(symbols: Sequence[bytes]) -> tuple[int, int, int, int]:
    """Describe symbols like CaseOps's markers, which are so common that they must be copied in blocks too.

    If the symbols are consecutive three-byte characters, return their first two bytes and the range of the
    third. Otherwise return bytes that UTF-8 never uses.
    """
    points = sorted(ord(text) if len(text) == 1 else 0 for text in map(bytes.decode, symbols))
    if points and points[0] and points == [*range(points[0], points[0] + len(points))]:
        first, last = min(symbols), max(symbols)
        if len(first) == 3 and first[:2] == last[:2] and ord(SENTENCEPIECE_SPACE) not in points:
            return first[0], first[1], first[2], last[2]
    return 0xFF, 0xFF, 0xFF, 0xFF


@helper
def _step(rules: _Rules, data: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """Return the end of the step at `at`, and the place of its replacement or -1.

    At a byte that is not UTF-8, the end is `at` itself.
    """
    if get(rules.starts_symbol, get(data, at)):
        symbol, end = longest_match(rules.symbols, data, at, stop)
        if symbol >= 0:
            return end, -1
    end, place = longest_key(rules.character_map, data, at, stop)
    if end > at:
        return end, place
    if get(data, at) < 0x80:
        return at + 1, -1
    end = at + decode_character(load_word(data, at))[1]
    return end if at + 1 < end <= stop else at, -1


@helper
def _skip_leading_spaces(rules: _Rules, data: np.ndarray, at: int, stop: int) -> int:
    while at < stop:
        end, place = _step(rules, data, at, stop)
        if place < 0 and (end != at + 1 or get(data, at) != SPACE):
            break
        if place >= 0 and load_word(rules.character_map.replacements, place) & 0xFFFF != SPACE:
            break
        at = end
    return at


@helper
def _plain_bytes(rules: _Rules, data: np.ndarray, at: int, stop: int, after_space: bool) -> tuple[int, int]:
    """Return how many of the next 64 bytes can be copied, and how many spaces after those can be dropped."""
    alone = ~bytes_between(data, at + 1, rules.combining[0], rules.combining[1])
    spaces = bytes_between(data, at, SPACE, SPACE) & alone if rules.space_is_plain else 0
    extra = spaces & (spaces << 1 | after_space) if rules.removes_spaces else 0
    plain = bytes_between(data, at, rules.plain[0], rules.plain[1]) & alone | spaces
    first, second, low, high = rules.markers
    if first < 0xFF and stop - at >= 64:
        markers = bytes_between(data, at, first, first)
        markers &= shift_right(bytes_between(data, at, second, second), 1)
        markers &= shift_right(bytes_between(data, at, low, high), 2)
        plain |= markers | markers << 1 | markers << 2
    copied = lowest_bit(~plain | extra)
    return copied, lowest_bit(~extra & -1 << copied) - copied if copied < 64 else 0


@kernel
def _normalize(rules: _Rules, batch: Batch, out: Batch, origins: np.ndarray) -> int:
    """Write the normalized texts to `out`. Return DONE, NO_ROOM or the place of a bad byte.

    The origin of each byte is the start of the step that wrote it.
    """
    data, replacements, size = batch.data, rules.character_map.replacements, 0
    for text in range(len(batch.offsets) - 1):
        at, stop, first = batch.offsets[text], batch.offsets[text + 1], size
        if rules.removes_spaces:
            at = _skip_leading_spaces(rules, data, at, stop)
        if not has_room(out, size):
            return NO_ROOM
        is_empty, after_space = at == stop, rules.removes_spaces
        if rules.adds_prefix and not is_empty:
            size = _write(out, origins, size, text, SPACE, at)
        while at < stop:
            if not has_room(out, size + 64):
                return NO_ROOM
            if get(data, at) < 0x80:
                copied, dropped = _plain_bytes(rules, data, at, stop, after_space)
                copied = min(copied, stop - at)
                copy_bytes(out.data, size, data, at, 64)
                record_block_origins(origins, size + text, at + text)
                if copied:
                    after_space = rules.removes_spaces & (get(data, at + copied - 1) == SPACE)
                at, size = min(at + copied + dropped, stop), size + copied
                if copied == 64 or dropped or at == stop:
                    continue
            end, place = _step(rules, data, at, stop)
            if end == at:
                return at
            source, read, last = data, at, end
            if place >= 0:
                source, read, last = replacements, place, place
                while get(replacements, last):
                    last += 1
            if not has_room(out, size + last - read):
                return NO_ROOM
            while after_space and read < last and get(source, read) == SPACE:
                read += 1
            if read < last:
                after_space = rules.removes_spaces & (get(source, last - 1) == SPACE)
            while read < last:
                is_sign = rules.escapes & (load_word(source, read) & 0xFFFFFF == SPACE_SIGN)
                size = _write(out, origins, size, text, SPACE if is_sign else get(source, read), at)
                read += 3 if is_sign else 1
            at = end
        while rules.removes_spaces and size > first and get(out.data, size - 1) == SPACE:
            size -= 1
            at = get(origins, size + text) - text if len(origins) else at
        if rules.adds_suffix and not is_empty:
            size = _write(out, origins, size, text, SPACE, at)
        out.offsets[text + 1] = size
        if len(origins):
            origins[size + text] = at + text
    return DONE


@kernel
def _strip_spaces(batch: Batch, most: int, out: Batch) -> None:
    """Copy each text without its leading spaces, of which `most` at most are dropped."""
    size = 0
    for text in range(len(batch.offsets) - 1):
        at, stop = batch.offsets[text], batch.offsets[text + 1]
        while at < stop and at - batch.offsets[text] < most and get(batch.data, at) == SPACE:
            at += 1
        for step in range(0, stop - at, 64):
            copy_bytes(out.data, size + step, batch.data, at + step, 64)
        size += stop - at
        out.offsets[text + 1] = size


@helper
def _write(out: Batch, origins: np.ndarray, size: int, text: int, byte: int, origin: int) -> int:
    put(out.data, size, byte)
    if len(origins):
        put(origins, size + text, origin + text)
    return size + 1
