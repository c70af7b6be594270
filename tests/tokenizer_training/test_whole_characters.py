import itertools
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bese
from bpe_fast import reference
from tests.support import corpora

pytestmark = pytest.mark.filterwarnings("ignore:stopped early")


def learn_plainly(pieces, merges):
    """Build the commonest character or join the commonest pair, a character first on a tie."""
    sequences = [
        [c.encode(errors="surrogateescape") for c in piece.decode(errors="surrogateescape")]
        for piece in pieces
    ]
    unbuilt = Counter(text for sequence in sequences for text in sequence if len(text) > 1)
    order = [*(bytes([byte]) for byte in range(1, 128)), *sorted(unbuilt)]  # it settles ties between pairs
    tokens = []
    while len(tokens) < merges:
        pairs = Counter(pair for row in sequences for pair in itertools.pairwise(row) if {*pair} <= {*order})
        best = min(pairs, key=lambda pair: (-pairs[pair], *map(order.index, pair)), default=None)
        character = min(unbuilt, key=lambda text: (-unbuilt[text], text), default=None)
        if character and unbuilt[character] >= pairs[best]:
            del unbuilt[character]
            tokens += [
                character[:end] for end in range(2, len(character) + 1) if character[:end] not in tokens
            ]
        elif best:
            tokens.append(b"".join(best))
            order.append(tokens[-1])
            sequences = [reference.replace(row, best, tokens[-1]) for row in sequences]
        else:
            break
    return tokens[:merges]


@pytest.mark.parametrize("split", ["none", "gpt2"])
@settings(max_examples=40)
@given(texts=corpora, merges=st.integers(12, 40), threads=st.integers(1, 3))
def test_it_equals_a_plain_version(split, texts, merges, threads):
    assume(any(texts))
    ours = bese.train(texts, 260 + merges, split=split, threads=threads, whole_characters=True)
    pieces = [piece for text in texts for piece in reference.split(text, split)]
    assert [ours.decode_bytes([token]) for token in range(260, ours.vocab_size)] == learn_plainly(
        pieces, merges
    )


@pytest.mark.parametrize("cross_words_after", [None, 262])
def test_a_character_that_is_not_built_stays_single_bytes(cross_words_after):
    ours = bese.train(
        ["語 語 語 語", "a誰 a誰 a誰"],
        262 + 3 * bool(cross_words_after),
        whole_characters=True,
        cross_words_after=cross_words_after,
    )
    assert ours.encode("語誰") == [261, *(byte + 4 for byte in "誰".encode())]
    assert all("\\x" not in piece for piece in ours.vocab[261:])
