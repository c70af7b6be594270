"""Files that a release wrote must open in every later one. Never regenerate these fixtures; add new ones."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import bese
from bese.compression.coding import decompress
from bese.gpt import load_run
from tests.support import files_in, read_jsonl

FROZEN = Path(__file__).parent / "fixtures"
CORPUS = FROZEN / "corpus.jsonl"
TEXT = "The nation's 1961 work, naïve.\n"
EXPECTED = json.loads((FROZEN / "tokenizer_ids.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_tokenizer_files(name):
    tokenizer = bese.load(FROZEN / "tokenizers" / f"{name}.json")
    assert tokenizer.encode(TEXT) == EXPECTED[name]["ids"]
    assert tokenizer.decode(EXPECTED[name]["ids"]) == EXPECTED[name]["decoded"]
    assert tokenizer.file_content == (FROZEN / "tokenizers" / f"{name}.json").read_bytes()


def test_a_pickled_tokenizer():
    tokenizer = pickle.loads((FROZEN / "tokenizers/sp-bpe.pickle").read_bytes())
    assert tokenizer.encode(TEXT) == EXPECTED["sp-bpe"]["ids"]


def test_the_lossless_alphabets_codes():
    tokenizer = bese.load(FROZEN / "tokenizers/bese-lossless.json")
    assert tokenizer.decode_bytes(EXPECTED["bese-lossless"]["every_byte"]) == bytes(range(256))


def test_an_export():
    report = bese.verify(FROZEN / "export", CORPUS, strict=True)
    assert (report.ok, report.lossless, report.validation_in_tokenizer) == (True, True, 0)
    assert report.splits["val"].counted_bytes == len(read_jsonl(CORPUS)[0].encode())


def test_an_unfinished_export(tmp_path, caplog):
    folder = shutil.copytree(FROZEN / "unfinished_export", tmp_path / "out")
    with caplog.at_level("INFO"):
        bese.export(CORPUS, folder / "tokenizer.json", folder, val_docs=1, shard_tokens=300)
    assert "resuming after 3 documents" in caplog.text
    assert files_in(folder) == files_in(FROZEN / "export")


def test_a_compressed_file():
    run, content = load_run(FROZEN / "compressed/run"), (FROZEN / "compressed/corpus.besz").read_bytes()
    assert decompress(run, content, "corpus.besz") == CORPUS.read_bytes()
