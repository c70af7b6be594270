"""Each line of a rank file has a token's bytes in base64, then its rank. A kernel parses them for speed."""

import re
import string

import numpy as np

from bpe_fast.batch import PADDING, Batch
from bpe_fast.intrinsics import get, put
from bpe_fast.jit import helper, kernel

LINE = re.compile(rb"([A-Za-z0-9+/]+={0,2})[ \t]+(\d{1,9})\s")
BASE64 = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
SIXTETS = np.array([BASE64.find(byte) for byte in range(256)], np.int8)  # -1 for any other byte
RANK_DIGITS = 9


def parse_rank_lines(content: bytes) -> tuple[Batch, np.ndarray]:
    """Return the tokens and their ranks, in the file's order. Raise ValueError for a malformed line.

    >>> tokens, ranks = parse_rank_lines(b"IQ== 0\\naGk= 7\\n")
    >>> tokens.to_list(), ranks.tolist()
    ([b'!', b'hi'], [0, 7])
    """
    most = len(content) // 4 + 1
    tokens = Batch(np.empty(len(content) + PADDING, np.uint8), np.zeros(most + 1, np.int64))
    ranks = np.empty(most, np.int64)
    count, stop = _parse(np.frombuffer(content + b"\n", np.uint8), SIXTETS, tokens, ranks)
    if stop <= len(content):
        raise ValueError(f"line {len((content[:stop] + b'.').splitlines())} is not base64 and a rank")
    return Batch(tokens.data, tokens.offsets[: count + 1]), ranks[:count]


@helper
def _skip_blanks(content: np.ndarray, at: int) -> int:
    while get(content, at) == ord(" ") or get(content, at) == ord("\t"):
        at += 1
    return at


@helper
def _ends_line(content: np.ndarray, at: int) -> bool:
    return get(content, at) == ord("\n") or get(content, at) == ord("\r")


@kernel
def _parse(content: np.ndarray, sixtets: np.ndarray, tokens: Batch, ranks: np.ndarray) -> tuple[int, int]:
    """Return the number of tokens, and where reading stopped. `content` ends with a newline."""
    at = count = written = 0
    while at < len(content):
        start = at = _skip_blanks(content, at)
        if not _ends_line(content, at):
            bits = held = 0
            while get(sixtets, get(content, at)) >= 0:
                bits, held = (bits << 6 | get(sixtets, get(content, at))) & 0xFFFF, held + 6
                if held >= 8:
                    held -= 8
                    put(tokens.data, written, bits >> held)
                    written += 1
                at += 1
            padding = at
            while get(content, at) == ord("="):
                at += 1
            is_empty = padding == start and at == start + 1  # Whisper's file ends with such a token.
            if not is_empty and ((at - start) % 4 or at - padding > 2):
                return count, start

            gap, rank = at, 0
            digits = at = _skip_blanks(content, at)
            while ord("0") <= get(content, at) <= ord("9") and at < digits + RANK_DIGITS:
                at, rank = at + 1, 10 * rank + get(content, at) - ord("0")
            if gap == digits or digits == at or not _ends_line(content, _skip_blanks(content, at)):
                return count, start
            at, ranks[count], tokens.offsets[count + 1] = _skip_blanks(content, at), rank, written
            count += 1
        at += 1
    return count, at
