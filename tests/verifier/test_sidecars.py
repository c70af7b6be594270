"""Where a byte table would count more bytes than the source has, an export writes a sidecar."""

import pytest

import bese
from bese.shards.dataset import open_dataset
from tests.support import prose, read_jsonl
from tests.tokenizers.peers import BYTE_LEVEL, byte_level_file, write_json


def check(texts, tokenizer, folder):
    bese.export(texts, tokenizer, folder, val_docs=20)
    assert open_dataset(folder).validation_bytes == sum(len(text.encode()) for text in texts[:20])
    for corpus in texts, None:
        report = bese.verify(folder, corpus)
        assert report.ok, report.to_text()
        assert not {"longer_text", "wrong_count"} & {problem.code for problem in report.problems}


def test_a_model_with_no_piece_for_a_space(test_data, fineweb, tmp_path):
    check(read_jsonl(fineweb)[:30], test_data / "sentencepiece/no_space_piece.model", tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
        {"normalizer": {"type": "NFD"}},
        {"normalizer": {"type": "Replace", "pattern": {"String": "e"}, "content": "eee"}},
    ],
)
def test_stages_that_lengthen_the_text(tmp_path, fields):
    check(
        prose(30, words=20), write_json(tmp_path / "t.json", byte_level_file(**fields)), tmp_path / "shards"
    )
