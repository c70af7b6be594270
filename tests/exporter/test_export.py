import fcntl
import json
import multiprocessing
import os
import signal
import struct
import warnings
import zlib

import pytest

import bese
from tests.support import files_in, prose, read_split, with_bos, write_jsonl, write_shard


@pytest.mark.parametrize("shard_tokens", [1, 64, 10**8])
def test_shards_hold_each_document_after_a_bos(tokenizer, documents, tmp_path, shard_tokens):
    corpus = [documents[0], "", "", documents[1], ""]
    manifest = bese.export(corpus, tokenizer, tmp_path, val_docs=2, shard_tokens=shard_tokens)
    assert manifest == json.loads((tmp_path / "manifest.json").read_text())
    for split, texts in ("val", corpus[:2]), ("train", corpus[2:]):
        entry, expected = manifest["splits"][split], with_bos(tokenizer, texts)
        assert read_split(tmp_path, split) == expected
        assert (entry["documents"], entry["tokens"]) == (len(texts), len(expected))
        assert entry["source_bytes"] == len("".join(texts).encode())
        assert all(shard["tokens"] == shard_tokens for shard in entry["shards"][:-1])
        for shard in entry["shards"]:
            content = (tmp_path / shard["file"]).read_bytes()
            assert struct.unpack_from("<256i", content) == (20240520, 1, shard["tokens"], *[0] * 253)
            assert zlib.crc32(content[1024:]) == shard["crc32"]
    assert bese.verify(tmp_path, corpus).lossless


def test_the_files_depend_on_neither_threads_nor_the_corpuss_form(tokenizer, tmp_path):
    documents = prose(9000)
    forms = {1: documents, 2: iter(documents), 4: write_jsonl(tmp_path / "a.jsonl", documents)}
    for threads, form in forms.items():
        bese.export(form, tokenizer, tmp_path / str(threads), 4000, threads, shard_tokens=300_000)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "2") == files_in(tmp_path / "4")


def test_a_token_budget_ends_with_a_whole_document(tokenizer, documents, tmp_path):
    expected = with_bos(tokenizer, documents[3:10])
    for _ in "first", "again":
        manifest = bese.export(documents, tokenizer, tmp_path, val_docs=3, max_tokens=len(expected) + 5)
    assert read_split(tmp_path, "train") == expected
    assert not manifest["whole_corpus"]
    report = bese.verify(tmp_path, documents, strict=True)
    assert report.ok and "prefix of the corpus" in report.notes[0]


def test_the_challenges_documents_bring_their_own_split(tokenizer, tmp_path):
    write_jsonl(tmp_path / "docs_selected.jsonl", map(str, range(50_003)))
    (tmp_path / "docs_selected.source_manifest.json").write_text("{}")
    splits = bese.export(tmp_path, tokenizer, tmp_path / "shards", val_docs=None)["splits"]
    assert (splits["val"]["documents"], splits["train"]["documents"]) == (50_000, 3)


def test_an_export_inside_its_corpus_is_no_part_of_it(tokenizer, documents, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", documents)
    bese.export(tmp_path, tokenizer, tmp_path / "shards")
    assert bese.verify(tmp_path / "shards", tmp_path).notes == []


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"corpus": ["the", "nation"]}, "corpus that differs"),
        ({"corpus": ["the", "people", "and"]}, "corpus that differs"),
        ({"corpus": ["the"]}, "corpus that differs"),
        ({"val_docs": 1}, "--val-docs 0 instead of 1"),
        ({"shard_tokens": 3}, "--shard-tokens"),
        ({"prefix": "books"}, "--prefix fineweb"),
        ({"tokenizer": "other"}, "different tokenizer"),
    ],
)
def test_another_export_is_refused_or_replaced(tokenizer, tmp_path, change, difference):
    first = {"corpus": ["the", "people"], "tokenizer": tokenizer, "shard_tokens": 2}
    second = first | change | ({"tokenizer": bese.train("the", 261)} if "tokenizer" in change else {})
    bese.export(**first, out_dir=tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = files_in(tmp_path / "out")
    with pytest.raises(bese.InputError, match=f"{difference}.*--overwrite"):
        bese.export(**second, out_dir=tmp_path / "out")
    assert files_in(tmp_path / "out") == before
    bese.export(**second, out_dir=tmp_path / "out", overwrite=True)
    bese.export(**second, out_dir=tmp_path / "fresh")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh") | {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    "name", ["fineweb_train_000000.bin", "other_val_000000.bin", "manifest.json", "tokenizer.json"]
)
def test_other_peoples_files_are_never_replaced(tokenizer, tmp_path, name):
    write_shard(tmp_path / name, [1]) if name.endswith(".bin") else (tmp_path / name).write_text("{}")
    before = files_in(tmp_path)
    with pytest.raises(bese.InputError, match=f"{name}.*did not write"):
        bese.export("text", tokenizer, tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_a_folder_has_one_writer(tokenizer, tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(bese.InputError, match="is writing there"):
        bese.export("text", tokenizer, tmp_path, overwrite=True)
    os.close(descriptor)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_the_caller_forked_does_not_keep_the_lock(tokenizer, tmp_path):
    children = []

    def documents():
        yield "one"
        children.append(multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True))
        children[0].start()
        yield "two"

    bese.export(documents(), tokenizer, tmp_path)
    try:
        assert bese.export("three", tokenizer, tmp_path, overwrite=True)["splits"]["train"]["documents"] == 1
        assert children[0].is_alive()
    finally:
        children[0].kill()
        children[0].join()


def test_the_challenges_script_is_warned_of_only_where_it_would_miscount(documents, tmp_path):
    ours = bese.train([text.replace("  ", "    ") for text in documents], 330, model="sp-bpe")
    (theirs := tmp_path / "theirs.model").write_bytes(ours.model.vocabulary.content)
    with pytest.warns(bese.BeseWarning, match="challenge's script would miscount.*three bytes"):
        bese.export(["a"], theirs, tmp_path / "a", 1)
    with warnings.catch_warnings(action="error"):  # The script can read neither of these.
        bese.export(["a"], ours, tmp_path / "b", 1)
        bese.export(["a"], theirs, tmp_path / "c", 1, shard_format="megatron")


@pytest.mark.parametrize("content", [b"", b'{"text": "fine"}\n{"text": \n'])
def test_bad_input_leaves_nothing_that_looks_complete(tokenizer, tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(bese.InputError):
        bese.export(tmp_path / "a.jsonl", tokenizer, tmp_path / "out")
    assert not [path for path in tmp_path.glob("out/*") if path.name.endswith(("manifest.json", ".bin"))]
    bese.export("mended", bese.train("the", 261), tmp_path / "out")


def test_overwrite_spares_the_users_own_tokenizer(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.json")
    for text in "first", "second":
        bese.export(text, tmp_path / "tokenizer.json", tmp_path, overwrite=True)
    with pytest.raises(bese.InputError, match="did not write"):
        bese.export("third", bese.train("the", 261), tmp_path, overwrite=True)
    assert bese.verify(tmp_path, "second").ok


def test_overwrite_waits_until_the_corpus_is_readable(tokenizer, tmp_path):
    corpus, out = write_jsonl(tmp_path / "a.jsonl", ["one", "two"]), tmp_path / "out"
    bese.export(corpus, tokenizer, out)
    for unreadable, field in (corpus, "body"), (iter([out]), "text"):
        with pytest.raises(bese.InputError):
            bese.export(
                unreadable, tokenizer, out, 1, overwrite=True, read=bese.ReadOptions(text_field=field)
            )
        assert bese.verify(out, corpus).ok
