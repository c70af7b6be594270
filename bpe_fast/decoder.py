"""The decoder turns ids into bytes with one table lookup for each token.

Where a byte is spelled with several symbols, a token may end in the middle of a byte's code. The next token's
bytes then depend on the symbols that were left over. So the table has a row for each such prefix of a code,
and the row's number is the decoder's state. An alphabet of raw bytes has only state 0.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.chain import Chain, one_text
from bpe_fast.intrinsics import copy_bytes, get, put
from bpe_fast.jit import kernel
from bpe_fast.model import Model, id_dtype

REPLACEMENT = "\ufffd".encode()  # symbols that spell no byte decode to this
LONGEST_ENTRY = 128  # a token of more symbols has no entry, and is decoded through its two halves
STATE_BITS, LENGTH_BITS = 10, 20
Code = tuple[int, ...]
Entry = tuple[bytes, int]  # the bytes of an id, and the next state


class _Tables(NamedTuple):
    """The tables have one id more than the vocabulary. It stands for the end of a text."""

    entries: np.ndarray  # int64 [states * ids]: place in `text`, length and next state, or -1 for no entry
    text: np.ndarray  # uint8: the bytes of all entries
    halves: np.ndarray  # int64 [ids, 2]: the two ids that each merge joined


class Decoder:
    """A decoder turns a model's ids back into bytes.

    A code that several bytes share decodes to the lowest of them, unless `readings` gives its bytes.
    `literals` gives the bytes of ids that are not tokens of the model. All other ids decode to nothing.

    >>> Decoder(Model([(97, 97)])).decode(np.array([256, 98]), np.array([0, 2])).to_list()
    [b'aab']
    """

    def __init__(
        self,
        model: Model,
        id_count: int = 0,
        readings: Mapping[Code, bytes] | None = None,
        literals: Mapping[int, bytes] | None = None,
    ) -> None:
        literals = {token: piece for piece, token in model.whole_pieces.items()} | dict(literals or {})
        ids, codes = model.ids.tolist(), model.spelling.codes
        self.id_count = max(id_count, max(ids) + 1, max(literals, default=0) + 1)
        readings = {
            **{codes[byte]: bytes([byte]) for byte in reversed(range(len(codes)))},
            **(readings or {}),
        }
        prefixes = sorted({code[:length] for code in readings for length in range(len(code))})
        if not readings.keys().isdisjoint(prefixes):
            raise ValueError("one code starts with another, so ids cannot be read back")
        if any(len(text) + len(REPLACEMENT) >= 1 << LENGTH_BITS for text in literals.values()):
            raise ValueError(f"a special token is longer than {(1 << LENGTH_BITS) - 4:,} bytes")

        rows: list[list[Entry | None]] = []  # indexed by state, then by id
        for prefix in prefixes:
            unfinished = REPLACEMENT if prefix else b""
            rows.append([(unfinished, 0)] * (self.id_count + 1))
            for symbol in {symbol for code in codes for symbol in code}:
                text, rest = _read_symbol(readings, prefixes, prefix, symbol)
                rows[-1][ids[symbol]] = text, prefixes.index(rest)
            for literal_id, text in literals.items():
                rows[-1][literal_id] = unfinished + text, 0
        halves = np.zeros((self.id_count + 1, 2), np.int64)
        merged_ids = model.ids[model.spelling.size :]
        halves[merged_ids] = model.ids[model.merges]
        lengths = model.totals(1)[model.spelling.size :].tolist()
        for token, (left, right), length in zip(
            merged_ids.tolist(), halves[merged_ids].tolist(), lengths, strict=True
        ):
            for row in rows:
                row[token] = _join_entries(rows, row[left], right) if length <= LONGEST_ENTRY else None
        self._tables = _pack([entry for row in rows for entry in row], halves)
        self._stack_size = min(model.size, max(lengths, default=0)) + 2

    def decode(self, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """Return the texts. Text i is read from `ids[offsets[i]:offsets[i + 1]]`."""
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.id_count:
            wrong = ids[(ids < 0) | (ids >= self.id_count)][0]
            raise ValueError(f"id {wrong} is outside this vocabulary of {self.id_count}")
        offsets = np.array(offsets, np.int64)
        if offsets[0] < 0 or offsets[-1] > len(ids) or (np.diff(offsets) < 0).any():
            raise ValueError("offsets must rise from 0 to at most the number of ids")
        ids = np.require(ids, id_dtype(self.id_count), ["C", "W"])
        stack, room = np.empty(self._stack_size, np.int64), 5 * len(ids) + 1024
        while True:
            texts = Batch(np.empty(room + PADDING, np.uint8), np.zeros_like(offsets))
            if _decode(self._tables, ids, offsets, stack, texts):
                return texts
            room *= 4

    def chain(self, chain: Chain, ids: np.ndarray, offsets: np.ndarray) -> Batch:
        """Append the decoding of one text, whose ids an earlier call must have checked."""
        text = one_text(16 * len(ids))
        chain.add(_decode, self._tables, ids, offsets, np.empty(self._stack_size, np.int64), text, low=True)
        return text


def _read_symbol(
    readings: Mapping[Code, bytes], prefixes: list[Code], prefix: Code, symbol: int
) -> tuple[bytes, Code]:
    """Return the bytes that are complete after one more symbol, and the symbols left over."""
    code = (*prefix, symbol)
    if code in readings:
        return readings[code], ()
    if code in prefixes:
        return b"", code
    text, rest = _read_symbol(readings, prefixes, (), symbol) if prefix else (b"", ())
    return REPLACEMENT + text.removeprefix(REPLACEMENT), rest


def _join_entries(rows: list[list[Entry | None]], left: Entry | None, right_id: int) -> Entry | None:
    """Return a merged token's entry. Its right half is read in the state that its left half leads to."""
    if left is None:
        return None
    left_text, state = left
    right = rows[state][right_id]
    return None if right is None else (left_text + right[0], right[1])


def _pack(entries: list[Entry | None], halves: np.ndarray) -> _Tables:
    texts = Batch.of([entry[0] if entry else b"" for entry in entries])
    states = np.array([entry[1] if entry else -1 for entry in entries], np.int64)
    packed = (texts.offsets[:-1] << LENGTH_BITS | np.diff(texts.offsets)) << STATE_BITS | states
    return _Tables(packed, texts.data, halves)


@kernel
def _decode(tables: _Tables, ids: np.ndarray, offsets: np.ndarray, stack: np.ndarray, texts: Batch) -> bool:
    """Fill `texts`, and return False if its data is too short.

    `stack[:depth]` holds the right halves of long tokens, which wait until the left halves are written.
    """
    row_size, room, size = len(tables.halves), len(texts.data) - PADDING, 0
    end_of_text = row_size - 1
    for text in range(len(offsets) - 1):
        state, stop = 0, offsets[text + 1]
        for position in range(offsets[text], stop + 1):
            token = get(ids, position) if position < stop else end_of_text
            depth = 0
            while True:
                entry = get(tables.entries, state * row_size + token)
                if entry < 0:
                    put(stack, depth, tables.halves[token, 1])
                    token, depth = tables.halves[token, 0], depth + 1
                    continue
                state = entry & ((1 << STATE_BITS) - 1)
                length = (entry >> STATE_BITS) & ((1 << LENGTH_BITS) - 1)
                place = entry >> (STATE_BITS + LENGTH_BITS)
                if size + length > room:
                    return False
                copy_bytes(texts.data, size, tables.text, place, 32)
                if length > 32:
                    for step in range(32, length, 32):
                        copy_bytes(texts.data, size + step, tables.text, place + step, 32)
                size += length
                if depth == 0:
                    break
                depth -= 1
                token = get(stack, depth)
        texts.offsets[text + 1] = size
    return True
