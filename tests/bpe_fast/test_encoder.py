import itertools
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bese.alphabets import ALPHABETS
from bpe_fast import Batch, Decoder, Encoder, Model, Spelling, reference, train
from bpe_fast.batch import Scratch
from bpe_fast.encoding import automaton, encoder
from bpe_fast.encoding.automaton import build_automaton
from bpe_fast.encoding.automaton_walk import run_automaton
from bpe_fast.encoding.ranked import model_from_ranks
from tests.support import ALPHABET_NAMES, SPLIT_NAMES, corpora, prose, unpack


def expected_ids(model, text):
    merges, spelling = [tuple(merge) for merge in model.merges.tolist()], model.spelling
    pieces = map(spelling.spell, reference.split(text, model.split))
    return [
        int(model.ids[token]) for piece in pieces for token in reference.encode(piece, merges, spelling.size)
    ]


def check_both_encoders(model, texts):
    expected = [expected_ids(model, text) for text in texts]
    check_encoder(model, texts, expected)
    if model.split == "none" and model.id_count < 999 and (whole := build_automaton(model)):
        assert unpack(*run_automaton(whole, Batch.of(texts), -1, Scratch())) == expected
    if model.split == "none":  # the automaton applies the first half of the merges, from the first byte on
        with (
            mock.patch.object(automaton, "MAX_MERGES", len(model.merges) // 2),
            mock.patch.multiple(
                encoder,
                SMALLEST_AUTOMATON_BATCH=0,
                SHORT_FRAGMENT_BYTES=0,
                bytes_that_repay_building=lambda model: 0,
            ),
        ):
            check_encoder(model, texts, expected)


def check_encoder(model, texts, expected):
    """The cache is so small that it must forget pieces, and it grows between the two calls."""
    with mock.patch.object(encoder, "CACHE_BYTES_AFTER", {0: 4096, sum(map(len, texts)) + 1: 16384}):
        coder, bos = Encoder(model, model.id_count + 1), model.id_count
        assert unpack(*coder.encode(Batch.of(texts))) == expected
        assert unpack(*coder.encode(Batch.of(texts), bos)) == [[bos, *ids] for ids in expected]


def join_by_rank(piece, ranks):
    """The rule of tiktoken and SentencePiece."""
    parts = [bytes([byte]) for byte in piece]
    while found := [
        (ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks
    ]:
        at = min(found)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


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


def words(least, most):
    return st.lists(st.sampled_from(b"aab "), min_size=least, max_size=most).map(bytes)


@settings(max_examples=200)
@given(
    ranks=st.dictionaries(words(2, 4) | words(2, 20), st.integers(0, 12), max_size=25),
    texts=st.lists(words(0, 10) | words(30, 90), max_size=6),
    split=st.sampled_from(["none", "gpt2"]),
    whole=st.booleans(),
    first_id=st.sampled_from([256, 70_000]),
)
def test_ranks_may_tie_and_come_in_any_order(ranks, texts, split, whole, first_id):
    ids = {bytes([byte]): byte for byte in range(256)} | dict(zip(ranks, itertools.count(first_id)))
    numbers = list(ranks.values()), [ids[token] for token in ranks]
    model = model_from_ranks(Batch.of(list(ranks)), *numbers, range(256), split, whole)
    texts = [*texts, *ranks, *(token + b"c" * 20 for token in ranks)]
    expected = [
        [
            ids[part]
            for piece in reference.split(text, split)
            for part in ([piece] if whole and piece in ids else join_by_rank(piece, ranks))
        ]
        for text in texts
    ]
    check_encoder(model, texts, expected)
    assert Decoder(model).decode(*Encoder(model).encode(Batch.of(texts))).to_list() == texts


def test_a_small_model_may_have_a_bos_of_32_bits():
    ids, _ = Encoder(Model([(97, 98)]), 70_001).encode(Batch.of([b"ab" * 10**6]), 70_000)
    assert (ids[:2].tolist(), len(ids)) == ([70_000, 256], 10**6 + 1)


def test_a_ranked_token_may_be_longer_than_a_lane():
    ranks = {b"a" * 2**power: -power for power in range(1, 8)}
    model = model_from_ranks(Batch.of(list(ranks)), list(ranks.values()), range(256, 263), range(256), "none")
    check_encoder(model, [b"a" * 1500], [[262] * 11 + [261, 259, 258, 257]])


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
