import random
from unittest import mock

import numpy as np
import pytest
import rustbpe
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.alphabets import ALPHABETS
from bpe_fast import Batch, Spelling, reference, train
from bpe_fast.split import SPLITS
from bpe_fast.training import trainer
from tests.support import ALPHABET_NAMES, SPLIT_NAMES, corpora


def test_a_hand_worked_example():
    # aa occurs 4 times. Then (aa, a) and ab tie at 2, and the smaller pair wins. Then aa and ab join.
    expected = [(97, 97), (97, 98), (256, 257)]
    assert reference.train([b"aaabdaaabac"], 256, 259) == train([Batch.of([b"aaabdaaabac"])], 259) == expected


@pytest.mark.parametrize("split", SPLIT_NAMES)
@pytest.mark.parametrize("alphabet", ALPHABET_NAMES)
@settings(max_examples=40)
@given(
    texts=corpora, merges=st.integers(0, 40), threads=st.integers(1, 4), margin=st.sampled_from([0.05, 512])
)
def test_merges_equal_the_reference(alphabet, split, texts, merges, threads, margin):
    spelling = ALPHABETS[alphabet].spelling
    pieces = [spelling.spell(piece) for text in texts for piece in reference.split(text, split)]
    expected = reference.train(pieces, spelling.size, spelling.size + merges)
    # So that even these small texts share merges among threads, and leave rare pairs unrecorded.
    with mock.patch.multiple(trainer, POSITIONS_PER_PART=2, RARE_PAIR_FACTOR=margin):
        batches = [Batch.of(texts[::-1][:3]), Batch.of(texts[::-1][3:])]
        assert train(batches, spelling.size + merges, spelling, split, threads) == expected


@pytest.mark.parametrize("letters", ["a", "ab", "ACGT"])
def test_long_runs_equal_the_reference(letters):
    text = "".join(random.Random(1).choices(letters, k=3000)).encode()
    with mock.patch.object(trainer, "POSITIONS_PER_PART", 50):
        assert train([Batch.of([text])], 400, threads=3) == reference.train([text], 256, 400)


def test_counts_have_64_bits():
    merges = trainer.learn_merges(
        [Batch.of([b"cd", b"ab"])], np.array([9, 2**32 + 1]), Spelling.identity(), 257
    )
    assert merges == [(ord("a"), ord("b"))]


def test_a_symbol_outside_the_alphabet_is_refused():
    with pytest.raises(ValueError, match="outside this alphabet"):
        train([Batch.of([b"\0\5"])], 8, Spelling.identity(4))


@pytest.mark.parametrize("split", ["gpt2", "cl100k"])
def test_merges_equal_rustbpes(split, web):
    peer = rustbpe.Tokenizer()
    peer.train_from_iterator(iter(web), 4092, pattern=SPLITS[split].pattern)
    expected = [bytes(token) for token, _ in sorted(peer.get_mergeable_ranks(), key=lambda entry: entry[1])]
    ours = bese.train(web, 4096, split=split)
    assert [ours.decode_bytes([token]) for token in range(4, 4096)] == expected
