import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bese
from bese.alphabets import ALPHABETS
from tests.support import ALPHABET_NAMES, prose


@pytest.fixture(scope="module")
def trained():
    return {name: bese.train(prose(20), 288, name) for name in ALPHABET_NAMES}


def test_the_published_vectors(test_data):
    rows = [json.loads(line) for line in (test_data / "bese/vectors.jsonl").read_bytes().splitlines()]
    assert len(rows) == 46
    for row in rows:
        tokenizer = bese.load(test_data / "bese" / row["tokenizer"])
        assert tokenizer.model.alphabet in ALPHABETS.values()
        assert tokenizer.model.alphabet.spelling.spell(row["text"].encode()) == row["base_ids"]
        assert tokenizer.encode(row["text"]) == row["ids"]
        assert tokenizer.byte_table().base_bytes[row["ids"]].sum() == row["bytes"]
        assert tokenizer.decode(row["ids"]) == row["decoded"]


def test_bese_as_published():
    assert ALPHABETS["bese"].spelling.spell('He "9é'.encode()) == [15, 19, 4, 21, 26, 37, 27, 27]
    assert [ALPHABETS[name].spelling.size for name in ALPHABET_NAMES] == [260, 38, 40, 38]


def test_the_lossless_alphabet_keeps_the_published_codes():
    lossy, lossless = ALPHABETS["bese"].spelling, ALPHABETS["bese-lossless"].spelling
    kept = b"abcdefghijklmnopqrstuvwxyz0123456789 .,\n?'"
    assert lossless.spell(kept) == lossy.spell(kept)
    assert lossless.spell(b"H")[1:] == lossy.spell(b"h")
    assert ALPHABETS["bese-lossless"].symbol_bytes == ALPHABETS["bese"].symbol_bytes


@pytest.mark.parametrize("name", ALPHABET_NAMES)
@given(text=st.binary(max_size=300) | st.just(bytes(range(256))) | st.just(b""))
def test_any_bytes_count_right_and_come_back_if_lossless(trained, name, text):
    tokenizer = trained[name]
    ids = tokenizer.encode(text)
    assert tokenizer.byte_table().base_bytes[ids].sum() == len(text) == len(tokenizer.decode_bytes(ids))
    assert tokenizer.lossless == (name in ("bytes", "bese-lossless"))
    assert tokenizer.decode_bytes(ids) == text or not tokenizer.lossless


def test_symbols_that_are_no_code_decode_to_the_replacement_character(trained):
    assert trained["bese-lossless"].decode([4, 15]) == "e\ufffd"
    assert trained["bese"].decode([19, 4]) == "\ufffde"
