import itertools
import math
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bese
from bpe_fast import reference
from tests.support import SPLIT_NAMES, corpora, prose

pytestmark = pytest.mark.filterwarnings("ignore:stopped early")


def test_characters_are_numbered_in_order():
    tokenizer = bese.train("hello", model="chars")
    assert tokenizer.encode("hello") == [1, 0, 2, 2, 3]
    assert (tokenizer.vocab_size, tokenizer.bos_id) == (8, 5)


def test_an_unseen_character_is_reported_and_counted(tmp_path):
    tokenizer = bese.train("hello", model="chars")
    with pytest.warns(bese.BeseWarning, match="3 bytes, starting with '語'"):
        assert tokenizer.encode("h語") == [1, 7, 7, 7]
    with pytest.warns(bese.BeseWarning, match="3 tokens are <unk>"):
        assert not bese.export(["h語", "hell"], tokenizer, tmp_path)["tokenizer"]["lossless"]
    report = bese.verify(tmp_path, ["h語", "hell"])
    assert (report.ok, report.lossless, report.splits["train"].counted_bytes) == (True, False, 8)


def test_a_small_vocabulary_keeps_the_commonest_characters():
    with pytest.warns(bese.BeseWarning, match="commonest 2 of 4"):
        assert bese.train("zzzaabc", 6, model="chars").vocab[:2] == ["a", "z"]


def log_likelihood(counts):
    total = sum(counts.values())
    return sum(count * math.log(count / total) for count in counts.values() if count)


def gains(pieces):
    """Each pair's gain, from the likelihood of the whole corpus before and after."""
    tokens = Counter(token for piece in pieces for token in piece)
    result = {}
    for (left, right), count in Counter(
        pair for piece in pieces for pair in itertools.pairwise(piece)
    ).items():
        count = min(count, tokens[left] // 2) if left == right else count
        after = tokens.copy()
        after[left] -= count
        after[right] -= count
        after["new"] = count
        result[left, right] = log_likelihood(after) - log_likelihood(tokens)
    return result


@pytest.mark.parametrize("split", SPLIT_NAMES)
@settings(max_examples=30)
@given(texts=corpora, threads=st.integers(1, 3))
def test_wordpiece_equals_a_naive_version(split, texts, threads):
    assume(any(texts))
    tokenizer = bese.train(texts, 275, split=split, threads=threads, model="wordpiece")
    pieces = [[byte + 4 for byte in piece] for text in texts for piece in reference.split(text, split)]
    for token, pair in enumerate(tokenizer.merges, 260):
        gain = gains(pieces)
        assert gain[pair] == pytest.approx(max(gain.values()), abs=1e-9)
        pieces = [reference.replace(piece, pair, token) for piece in pieces]
    assert tokenizer.vocab_size == 275 or not gains(pieces)

    ids = {tokenizer.decode_bytes([token]): token for token in range(4, tokenizer.vocab_size)}
    for text in texts + [text[::-1] for text in texts]:
        expected = []
        for piece in reference.split(text, split):
            while piece:
                longest = max(filter(piece.startswith, ids), key=len)
                expected.append(ids[longest])
                piece = piece[len(longest) :]
        assert tokenizer.encode(text) == expected


def test_wordpiece_prefers_a_telling_pair_to_a_frequent_one():
    corpus = ["ab", "ba", "aa", "bb"] * 10 + ["ab"] + ["qu"] * 8
    assert bese.train(corpus, 261).vocab[-1] == "ab"
    assert bese.train(corpus, 261, model="wordpiece").vocab[-1] == "qu"


@pytest.mark.parametrize("model", ["unigram", "sp-bpe"])
def test_sentencepiece_learns_from_the_end_of_a_long_document(model):
    tokenizer = bese.train("".join(prose(50)) + " zyxxyz" * 300 + " zyxxyz.", 400, model=model)
    assert len(tokenizer.encode(" zyxxyz")) == 1


@pytest.mark.parametrize("model", ["bpe", "chars", "wordpiece", "unigram", "sp-bpe"])
def test_the_file_depends_on_neither_threads_nor_order(model):
    documents = prose(60)
    first, second = (
        bese.train(*given, model=model)
        for given in ((documents, 330, "bytes", None, 1), (documents[::-1], 330, "bytes", None, 3))
    )
    assert first.file_content == second.file_content


@pytest.mark.parametrize("model", ["chars", "unigram", "sp-bpe"])
def test_bytes_that_teach_nothing_are_counted(model):
    with pytest.warns(bese.BeseWarning, match="2 bytes of the corpus that are not UTF-8"):
        bese.train([*prose(5), b"caf\xe9 \xff"], model=model)


@pytest.mark.parametrize("recipe", ["exact", "challenge"])
def test_text_beside_the_librarys_own_sign_is_learned(recipe):
    tokenizer = bese.train(["zyxxyz \u2585 zyxxyz"] * 9 + ["a b"], 280, model="sp-bpe", recipe=recipe)
    assert len(tokenizer.encode("zyxxyz")) == 1


def test_the_challenges_recipe_takes_documents_whole_and_skips_long_ones(caplog):
    with caplog.at_level("INFO"):
        tokenizer = bese.train(["xy" * 2096, "qz" * 2097], 280, model="sp-bpe", recipe="challenge")
    assert "skipping 1 of 2 documents" in caplog.text
    assert "xy" in tokenizer.vocab and "qz" not in tokenizer.vocab
    with pytest.raises(bese.InputError, match="4,192 bytes"):
        bese.train("qz" * 2097, 280, model="sp-bpe", recipe="challenge")


@pytest.mark.parametrize("options", [{}, {"split": "none"}, {"model": "wordpiece"}, {"model": "sp-bpe"}])
def test_nothing_is_learned_from_a_special_token(options):
    tokenizer = bese.train(["ab<|quiz|>ab ab"] * 9, 300, special_tokens=["<|quiz|>"], **options)
    assert len(tokenizer.encode("<|quiz|>")) == 8


def test_special_tokens_cannot_choose_their_ids():
    with pytest.raises(bese.InputError, match="last ids"):
        bese.train("text", special_tokens={"<a>": 300})
