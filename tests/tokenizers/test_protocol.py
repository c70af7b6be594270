import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings

import bese
from bese.shards.dataset import open_dataset
from tests.support import texts, unpack

AWKWARD = [
    "",
    " ",
    " two  spaces ",
    "a<|endoftext|>b",
    "<s>",
    "<bos>",
    "<|user|>",
    "\u2581",
    "[bold]\x1b[0m\r\n",
]


def test_text_comes_back(any_kind, documents):
    for text in documents + AWKWARD * any_kind.lossless:
        assert any_kind.decode(any_kind.encode(text)) == text


@pytest.mark.filterwarnings("ignore::bese.BeseWarning")
@settings(max_examples=50)
@given(text=texts)
def test_any_bytes_count_right(any_kind, text):
    ids = np.array([any_kind.bos_id, *any_kind.encode(text)])
    assert any_kind.byte_table().target_bytes(ids[:-1], ids[1:]).sum() == len(text)
    assert any_kind.decode_bytes(ids) == text or not any_kind.lossless


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_equals_its_texts(any_kind, documents, threads):
    batch = ["", *documents * 40, b"the"]
    expected = [[], *[any_kind.encode(text) for text in documents] * 40, any_kind.encode("the")]
    assert unpack(*any_kind.encode_batch(iter(batch), threads=threads)) == expected
    assert any_kind.encode_batch([])[1].tolist() == [0]


def test_it_survives_a_file_a_pickle_and_threads(any_kind, documents, tmp_path):
    any_kind.save(tmp_path / "any.name")
    expected = [any_kind.encode(text) for text in documents]
    for copy in bese.load(tmp_path / "any.name"), pickle.loads(pickle.dumps(any_kind)):
        assert (copy.vocab, copy.merges, copy.lossless) == (
            any_kind.vocab,
            any_kind.merges,
            any_kind.lossless,
        )
        assert len(copy.vocab) == copy.vocab_size
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(copy.encode, documents)) == expected


def test_special_text_follows_the_policy(any_kind):
    user, around = any_kind.special_tokens["<|user|>"], any_kind.encode("the")
    assert user == any_kind.vocab_size - 1
    assert len({any_kind.bos_id, any_kind.eos_id, any_kind.pad_id}) == 3
    assert any_kind.encode("the<|user|>the", special_text="token") == [*around, user, *around]
    assert any_kind.decode([any_kind.bos_id, user]) == "<|user|>"
    with pytest.raises(bese.InputError, match="at byte 3"):
        any_kind.encode("the<|user|>", special_text="error")


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.5], ["1"], [[1]], [2**70]])
def test_bad_ids_are_refused(any_kind, ids):
    with pytest.raises(bese.InputError):
        any_kind.decode(ids)


def test_it_exports_verifies_and_opens_for_training(any_kind, documents, tmp_path):
    corpus = [*documents, "the <|user|> the"]
    bese.export(corpus, any_kind, tmp_path, val_docs=5, special_text="token")
    report = bese.verify(tmp_path, corpus)
    assert report.ok
    assert report.splits["train"].counted_bytes == sum(len(text.encode()) for text in corpus[5:])
    dataset = open_dataset(tmp_path)
    assert dataset.validation_bytes == sum(len(text.encode()) for text in corpus[:5])
    assert dataset.lossless and report.lossless
