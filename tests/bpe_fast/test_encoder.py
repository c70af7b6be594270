import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bese.alphabets import ALPHABETS
from bpe_fast import Batch, Decoder, Encoder, Model, Spelling, reference, train
from bpe_fast.automaton import build_automaton
from bpe_fast.automaton_walk import run_automaton
from bpe_fast.batch import Scratch
from tests.support import ALPHABET_NAMES, SPLIT_NAMES, corpora, prose, unpack


def expected_ids(model, text):
    merges, spelling = [tuple(merge) for merge in model.merges.tolist()], model.spelling
    pieces = map(spelling.spell, reference.split(text, model.split))
    return [
        int(model.ids[token]) for piece in pieces for token in reference.encode(piece, merges, spelling.size)
    ]


def check_both_encoders(model, texts):
    expected, encoder = [expected_ids(model, text) for text in texts], Encoder(model)
    for _ in "cold cache", "warm cache":
        assert unpack(*encoder.encode(Batch.of(texts))) == expected
    if model.split == "none" and encoder.dtype == np.uint16 and (automaton := build_automaton(model)):
        assert unpack(*run_automaton(automaton, Batch.of(texts), -1, Scratch())) == expected
        assert unpack(*run_automaton(automaton, Batch.of(texts), 999, Scratch())) == [
            [999, *ids] for ids in expected
        ]


@st.composite
def any_merges(draw):
    """Also those that no training gives: repeated ones, and tokens that no text can reach."""
    count = draw(st.integers(0, 12))
    return [draw(st.tuples(*[st.integers(0, token - 1)] * 2)) for token in range(3, 3 + count)]


@pytest.mark.parametrize("split", SPLIT_NAMES)
@pytest.mark.parametrize("alphabet", ALPHABET_NAMES)
@settings(max_examples=30)
@given(seen=corpora, unseen=corpora, merges=st.integers(0, 40))
def test_ids_equal_the_reference(alphabet, split, seen, unseen, merges):
    spelling = ALPHABETS[alphabet].spelling
    model = Model(train([Batch.of(seen)], spelling.size + merges, spelling, split, 1), spelling, split)
    check_both_encoders(model, seen + unseen)


@settings(max_examples=200)
@given(any_merges(), st.lists(st.lists(st.integers(0, 2), max_size=80).map(bytes), max_size=5), st.booleans())
def test_any_merge_list_gives_the_references_ids(merges, texts, wide_ids):
    ids = np.arange(3 + len(merges))[::-1] + 70_000 * wide_ids
    model = Model(merges, Spelling.identity(3), ids=ids)
    check_both_encoders(model, texts)
    assert Decoder(model).decode(*Encoder(model).encode(Batch.of(texts))).to_list() == texts


@pytest.mark.parametrize(
    ("alphabet", "split"), [("bese-lossless", "none"), ("bytes", "none"), ("bytes", "gpt2")]
)
def test_texts_longer_than_any_block_or_section(alphabet, split):
    rng, spelling = random.Random(0), ALPHABETS[alphabet].spelling
    new_words = " ".join("".join(rng.choices("aeht", k=rng.randint(1, 18))) for _ in range(2000))
    texts = [text.encode() for text in ("".join(prose(200)), "", new_words, "e" * 5000, *prose(20))]
    check_both_encoders(
        Model(train([Batch.of(texts)], spelling.size + 30, spelling, split), spelling, split), texts
    )


@pytest.mark.parametrize("merges", [[(256, 1)], [(1, 257), (1, 1)], [(-1, 1)], [(1.5, 1)]])
def test_bad_merges_never_reach_a_kernel(merges):
    with pytest.raises(ValueError, match=r"earlier tokens|whole numbers"):
        Model(merges)


@pytest.mark.parametrize(
    ("ids", "offsets"), [([256], [0, 1]), ([-1], [0, 1]), ([1], [0, 2]), ([1, 1], [0, 2, 1])]
)
def test_bad_ids_never_reach_a_kernel(ids, offsets):
    with pytest.raises(ValueError, match=r"outside|offsets"):
        Decoder(Model([])).decode(np.array(ids), np.array(offsets))
