"""A split named `regex:PATTERN` runs in the `regex` library, since it has no kernel.

A text is cut at both ends of each match. So the text between two matches is a piece too, and nothing is lost.
"""

import functools
import math
import time

import numpy as np
import regex

from bpe_fast.batch import Batch
from bpe_fast.split import PatternError

CUT = "\ud800"  # No decoded text holds this character.
MAX_REPEATS = 1_000_000  # The library writes out each counted repeat, so nested ones could fill the memory.
# A pattern has this much processor time for a batch. GPT-4o's needs less than a fifth of it.
SECONDS, SECONDS_PER_TEXT, SECONDS_PER_BYTE = 1.0, 20e-6, 3e-6
TRIAL_BYTES = 1 << 18  # The start of a longer text is tried first, so that a refusal comes soon.


@functools.lru_cache(maxsize=16)
def compile_pattern(pattern: str) -> regex.Pattern:
    """Raise ValueError with the cause if the pattern cannot be used."""
    if not pattern:
        raise ValueError("the split's pattern is empty")
    try:
        pattern.encode()
        of_groups = math.prod(int(count) or 1 for count in regex.findall(r"\)\s*\{(\d+)", pattern))
        of_characters = max(map(int, regex.findall(r"(?<!\)\s*)\{(\d+)", pattern)), default=1)
        if of_groups * (of_characters or 1) > MAX_REPEATS:
            raise OverflowError(f"its counted repeats multiply to more than {MAX_REPEATS:,}")
        return regex.compile(pattern)
    except Exception as error:  # Its parser also raises KeyError, RecursionError and others.
        raise ValueError(f"the split's pattern {pattern!r:.80} is not valid: {error}") from None


def cut(batch: Batch, pattern: str) -> Batch:
    """Return the same bytes with an offset for each piece.

    >>> cut(Batch.of([b"in 2024!", b"7"]), r"\\d\\d?").to_list()
    [b'in ', b'20', b'24', b'!', b'7']
    """
    texts = batch.to_list()
    for text in texts:
        if len(text) > 4 * TRIAL_BYTES:
            _mark([text[:TRIAL_BYTES]], pattern)
    points = np.frombuffer(CUT.join(_mark(texts, pattern)).encode("utf-32-le", "surrogatepass"), "<u4")
    sizes = 1 + (points >= 0x80).view(np.uint8) + (points >= 0x800) + (points >= 0x10000)
    sizes[points >> 8 == 0xDC] = 1  # This stands for a byte that is not UTF-8.
    sizes[is_cut := points == ord(CUT)] = 0
    ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)[is_cut], [batch.size]])
    if sizes.sum() != batch.size:  # With \K in a lookaround, matches can overlap.
        raise PatternError(f"the matches of the split's pattern {pattern!r:.80} overlap. Simplify it")
    return Batch(batch.data, ends[np.diff(ends, prepend=-1) > 0])


def _mark(texts: list[bytes], pattern: str) -> list[str]:
    """Return each text with a CUT at both ends of each match."""
    substitute, marked = compile_pattern(pattern).sub, []
    budget = SECONDS + SECONDS_PER_TEXT * len(texts) + SECONDS_PER_BYTE * sum(map(len, texts))
    deadline = time.thread_time() + budget
    try:
        for text in texts:
            # The library's clock counts all threads, so the GIL is kept while it runs.
            left = max(deadline - time.thread_time(), 1e-6)
            decoded = text.decode(errors="surrogateescape")
            marked.append(substitute(rf"{CUT}\g<0>{CUT}", decoded, concurrent=False, timeout=left))
    except (TimeoutError, MemoryError):
        raise PatternError(
            f"the split's pattern {pattern!r:.80} runs away on a text that starts with {text[:30]!r}. Remove "
            "repeats that can match the same text in several ways, or make them possessive"
        ) from None
    return marked
