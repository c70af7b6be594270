"""This is byte-pair encoding in plain Python. The fast code must give exactly these results.

>>> merges = train([list(b"aaabdaaabac")], base_size=256, vocab_size=259)
>>> [bytes(symbols) for symbols in vocab(merges, base_size=256)[256:]]
[b'aa', b'ab', b'aaab']
>>> encode(list(b"aaabac"), merges, base_size=256)
[258, 97, 99]
>>> bytes(decode([258, 97, 99], merges, base_size=256))
b'aaabac'
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from bpe_fast.split.reference import split as split

Pair = tuple[int, int]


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


def train_across_words(
    texts: Sequence[Sequence[Sequence[int]]], base_size: int, cross_words_after: int, vocab_size: int
) -> tuple[list[Pair], list[Pair]]:
    """Learn from texts that are lists of pieces. Return the merges within pieces, and the later ones."""
    early = train([piece for text in texts for piece in text], base_size, cross_words_after)
    joined = [encode_across_words(text, early, [], base_size) for text in texts]
    return early, train(joined, base_size + len(early), vocab_size)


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
    """Apply each merge to the piece, in the order in which the merges were learned."""
    tokens = list(piece)
    for token, pair in enumerate(merges, base_size):
        tokens = replace(tokens, pair, token)
    return tokens


def encode_across_words(
    pieces: Iterable[Sequence[int]], early: Sequence[Pair], late: Sequence[Pair], base_size: int
) -> list[int]:
    """Apply the early merges to each piece of a text, and the late ones to the whole."""
    tokens = [token for piece in pieces for token in encode(piece, early, base_size)]
    return encode(tokens, late, base_size + len(early))


def vocab(merges: Sequence[Pair], base_size: int) -> list[list[int]]:
    """Return the symbols of each token."""
    spellings = [[symbol] for symbol in range(base_size)]
    for left, right in merges:
        spellings.append(spellings[left] + spellings[right])
    return spellings


def decode(tokens: Iterable[int], merges: Sequence[Pair], base_size: int) -> list[int]:
    """Return the symbols that the tokens stand for."""
    spellings = vocab(merges, base_size)
    return [symbol for token in tokens for symbol in spellings[token]]
