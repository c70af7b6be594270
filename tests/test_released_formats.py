"""Files that a release wrote must open in every later one. Never regenerate these fixtures; add new ones."""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

import bese
from bese.compression.coding import decompress
from bese.exporter.encoding import encode_documents
from bese.gpt import load_run
from tests.support import files_in, read_corpus, read_jsonl, without_manifest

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
    assert without_manifest(files_in(folder)) == without_manifest(files_in(FROZEN / "export"))
    assert bese.verify(folder, CORPUS, strict=True) == bese.verify(FROZEN / "export", CORPUS)


def test_an_unfinished_export_keeps_the_selection_that_it_began_with(tmp_path):
    """0.2 joined these files in name order, took its validation from the first, and kept the leak."""
    data, folder = FROZEN / "splits", shutil.copytree(FROZEN / "unfinished_export_v2", tmp_path / "out")
    manifest = bese.export(data, folder / "tokenizer.json", folder, shard_format="llmc")
    assert (manifest["splits"]["val"]["documents"], manifest["selection"]["leaks"]) == (1, "unchecked")
    assert read_corpus(folder) == read_corpus([data / f"{name}.jsonl" for name in ("test", "train", "val")])
    assert [problem.code for problem in bese.verify(folder, data).problems] == ["validation_in_training"]


def test_a_mixed_export_of_version_3(tmp_path):
    """Never regenerate this fixture. It was stopped within its shuffle."""
    corpus = [FROZEN / "splits/train.jsonl", FROZEN / "splits/val.jsonl", CORPUS]
    folder = shutil.copytree(FROZEN / "unfinished_export_v3", tmp_path / "out")
    options = {"weights": [1, 1], "shuffle": 1, "dedup": True, "max_tokens": 1500}
    with mock.patch("bese.exporter.encoding.encode_documents", wraps=encode_documents) as encode:
        resumed = bese.export(corpus, folder / "tokenizer.json", folder, **options)
    assert encode.call_count <= 2 and bese.verify(folder, corpus, strict=True).ok
    assert bese.export(corpus, folder / "tokenizer.json", tmp_path / "anew", **options) == resumed


def test_a_compressed_file():
    run, content = load_run(FROZEN / "compressed/run"), (FROZEN / "compressed/corpus.besz").read_bytes()
    assert decompress(run, content, "corpus.besz") == CORPUS.read_bytes()
