from pathlib import Path

import pytest

import bese
from tests.support import read_jsonl, unpack

LOSSLESS = Path(__file__).parents[2] / "tokenizer/lossless_8192.json"


def test_it_keeps_fineweb_in_fewer_tokens_than_the_challenges(test_data, fineweb):
    ours, texts = bese.load(LOSSLESS), read_jsonl(fineweb)
    ids, offsets = ours.encode_batch(texts)
    assert list(map(ours.decode, unpack(ids, offsets))) == texts
    assert (ours.vocab_size, ours.byte_table().base_bytes[ids].sum()) == (8192, 1_489_515)
    assert len(ids) < len(
        bese.load(test_data / "sentencepiece/fineweb_8192_bpe.model").encode_batch(texts)[0]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lossless_8192", {"cross_words_after": 6144}),
        ("case_1024", {"split": "tekken"}),
        ("case_8192", {"split": "tekken"}),
    ],
)
def test_its_command_makes_it_again(web, name, options):
    shipped = bese.load(LOSSLESS.with_stem(name))
    again = bese.train(web, int(name[-4:]), transform="case", **options)
    assert (again.merges, again.description) == (shipped.merges, shipped.description)
