"""Byte-pair encoding as plainly as it can be written. The fast code must give exactly these results.

>>> merges = train([list(b"aaabdaaabac")], base_size=256, vocab_size=259)
>>> [bytes(symbols) for symbols in vocab(merges, base_size=256)[256:]]
[b'aa', b'ab', b'aaab']
>>> encode(list(b"aaabac"), merges, base_size=256)
[258, 97, 99]
>>> bytes(decode([258, 97, 99], merges, base_size=256))
b'aaabac'
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bpe_fast.unicode_classes import LETTER, NUMBER, WHITE, character_classes

Pair = tuple[int, int]

# tiktoken's patterns, with {L}, {N} and {W} for the letters, numbers and white space.
SPLIT_PATTERNS = {
    "none": r"(?s:.+)",
    "gpt2": r"'(?:[sdmt]|ll|ve|re)| ?[{L}]+| ?[{N}]+| ?[^{W}{L}{N}]+|[{W}]+(?![^{W}])|[{W}]",
    "cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n{L}{N}]?[{L}]+|[{N}]{{1,3}}| ?[^{W}{L}{N}]+[\r\n]*"
    r"|[{W}]+\Z|[{W}]*[\r\n]|[{W}]+(?![^{W}])|[{W}]",
}


def train(pieces: Iterable[Sequence[int]], base_size: int, vocab_size: int) -> list[Pair]:
    """Learn merges from pieces of symbols below `base_size`. Merge i makes token `base_size + i`."""
    sequences = [list(piece) for piece in pieces]
    merges = []
    for token in range(base_size, vocab_size):
        counts = Counter(pair for sequence in sequences for pair in itertools.pairwise(sequence))
        if not counts:
            break
        best = min(counts, key=lambda pair: (-counts[pair], pair))
        merges.append(best)
        sequences = [replace(sequence, best, token) for sequence in sequences]
    return merges


def replace(sequence: Sequence[int], pair: Pair, token: int) -> list[int]:
    """Put `token` in the place of each `pair`, from left to right."""
    result: list[int] = []
    for item in sequence:
        if result and (result[-1], item) == pair:
            result[-1] = token
        else:
            result.append(item)
    return result


def encode(piece: Sequence[int], merges: Sequence[Pair], base_size: int) -> list[int]:
    tokens = list(piece)
    for token, pair in enumerate(merges, base_size):
        tokens = replace(tokens, pair, token)
    return tokens


def vocab(merges: Sequence[Pair], base_size: int) -> list[list[int]]:
    """The symbols of each token."""
    spellings = [[symbol] for symbol in range(base_size)]
    for left, right in merges:
        spellings.append(spellings[left] + spellings[right])
    return spellings


def decode(tokens: Iterable[int], merges: Sequence[Pair], base_size: int) -> list[int]:
    spellings = vocab(merges, base_size)
    return [symbol for token in tokens for symbol in spellings[token]]


def split(text: bytes, name: str) -> list[bytes]:
    """Cut a text into the pieces that no merge may cross. A byte that is not UTF-8 is punctuation."""
    pieces = _compile_split(name).findall(text.decode(errors="surrogateescape"))
    return [piece.encode(errors="surrogateescape") for piece in pieces]


@functools.cache
def _compile_split(name: str) -> re.Pattern[str]:
    def ranges(kind: int) -> str:
        runs = re.finditer(bytes([kind]) + b"+", character_classes())
        return "".join(f"{chr(run.start())}-{chr(run.end() - 1)}" for run in runs)

    return re.compile(SPLIT_PATTERNS[name].format(L=ranges(LETTER), N=ranges(NUMBER), W=ranges(WHITE)))
