import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.tokenizers.transforms.case import TRANSFORM
from bpe_fast import reference
from bpe_fast.batch import Batch, Scratch
from tests.support import FRAGMENTS, prose, unpack

PARTS = [*FRAGMENTS, b"C", b"U", b"AB", b"The", b"Z", b"@[`{", b"x" * 63, b"Q" * 70]
texts = st.lists(st.sampled_from(PARTS), max_size=30).map(b"".join)


def mark_capitals(text):
    """The transform, as plainly as it can be written."""

    def lower(match):
        space, word = match.groups()
        if len(word) > 1 and word.isupper():
            return b"U" + space + word.lower()
        return re.sub(rb"( ?)([A-Z])", lambda letter: b"C" + letter[1] + letter[2].lower(), space + word)

    return re.sub(rb"( ?)([A-Za-z]+)", lower, text)


def test_the_marker_goes_before_the_space():
    assert TRANSFORM.apply(Batch.of([b"I met  Al at NASA"]), Scratch()).to_list() == [b"Ci met C al atU nasa"]


@given(st.lists(texts | st.binary(), max_size=5))
def test_any_bytes_match_the_reference_and_come_back(given):
    marked = TRANSFORM.apply(Batch.of(given), Scratch())
    assert marked.to_list() == list(map(mark_capitals, given))
    assert TRANSFORM.invert(marked).to_list() == given


def test_a_sample_with_stray_markers_decodes():
    assert TRANSFORM.invert(Batch.of([b"C1 U", b"a CU bX"])).to_list() == [b"1 ", b"a  BX"]


@pytest.mark.filterwarnings("ignore:stopped early")
@pytest.mark.parametrize("alphabet", ["bytes", "bese-lossless"])
@settings(max_examples=25)
@given(seen=st.lists(texts.filter(bool), min_size=1, max_size=5), unseen=texts, early=st.integers(0, 12))
def test_it_composes_with_merges_across_words(alphabet, seen, unseen, early):
    base = 260 if alphabet == "bytes" else 40
    ours = bese.train(seen, base + 20, alphabet, transform="case", cross_words_after=base + early)
    spelling = ours.model.alphabet.spelling
    pieces = {
        text: [*map(spelling.spell, reference.split(mark_capitals(text), "gpt2"))] for text in [*seen, unseen]
    }
    within, across = reference.train_across_words(
        [pieces[text] for text in seen], base, base + early, base + 20
    )
    assert ours.merges == within + across
    for text in pieces:
        ids = ours.encode(text)
        assert ids == reference.encode_across_words(pieces[text], within, across, base)
        assert (ours.decode_bytes(ids), ours.byte_table().base_bytes[ids].sum()) == (text, len(text))


@pytest.mark.parametrize("transform", ["case", "caseops"])
@pytest.mark.parametrize("model", ["bpe", "chars", "wordpiece", "unigram", "sp-bpe"])
def test_a_special_token_keeps_its_capitals_and_its_bytes(model, transform):
    size = None if model == "chars" else 318
    ours = bese.train(prose(30), size, model=model, transform=transform, special_tokens=["us", "<CU>"])
    text = b"The UNus nation<CU><CU>a Union"
    batch = Batch.of([text, b"", b"<CU>"])
    ids, offsets = ours.encode_documents(batch, "token")
    assert ours.decode_documents(ids, offsets).to_list() == batch.to_list()
    if ours.table_counts_source:
        lengths = ours.byte_table().base_bytes[ids]
    else:
        *same, lengths = ours.encode_with_source_lengths(batch, "token")
        assert unpack(*same) == unpack(ids, offsets)
    assert np.add.reduceat(lengths, offsets[:-1]).tolist() == [len(text), 0, 4]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"alphabet": "bese", "transform": "case"}, "bese-lossless"),
        ({"model": "sp-bpe", "recipe": "challenge", "transform": "case"}, "Use caseops"),
        ({"split": "none", "cross_words_after": 300}, "every merge crosses"),
        ({"cross_words_after": 100}, "from 260 to 1,024"),
        ({"cross_words_after": 2000}, "from 260 to 1,024"),
        ({"model": "wordpiece", "cross_words_after": 300}, "only --model bpe"),
        ({"alphabet": "bese-lossless", "whole_characters": True}, "bytes alphabet"),
    ],
)
def test_what_does_not_compose_is_refused(options, remedy):
    with pytest.raises(bese.InputError, match=remedy):
        bese.train("Some text", **options)
