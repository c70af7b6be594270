import pytest

import bese
from bese.corpus.chunks import Notes
from bese.corpus.reading import Corpus
from bese.shards.dataset import open_dataset
from tests.support import files_in, read_corpus, read_shard, without_manifest, write_shard


@pytest.mark.parametrize("chunk_bytes", [4, 100, 10**6])
def test_every_document_comes_back_across_shards(tokenizer, documents, tmp_path, chunk_bytes):
    corpus = ["", *documents[:6], "", "last"]
    bese.export(corpus, tokenizer, tmp_path, val_docs=3, shard_tokens=70)
    assert [
        text.decode()
        for chunk in Corpus(tmp_path).chunks(chunk_bytes)
        for text in chunk.load(Notes()).to_list()
    ] == corpus


def test_retokenizing_keeps_the_split(tokenizer, documents, tmp_path):
    other = bese.train(documents, 100, "bese-lossless", val_docs=7)
    bese.export(documents, tokenizer, tmp_path / "first", val_docs=7, shard_tokens=500)
    bese.export(tmp_path / "first", other, tmp_path / "second")
    bese.export(documents, other, tmp_path / "direct", val_docs=7)
    assert without_manifest(files_in(tmp_path / "second")) == without_manifest(files_in(tmp_path / "direct"))
    with pytest.raises(bese.InputError, match="also the corpus"):
        bese.export(tmp_path / "first", other, tmp_path / "first", overwrite=True)


def test_the_challenges_shards_pass_on_that_they_are_lossy(test_data, tokenizer, tmp_path):
    tokens, source = read_shard(test_data / "baseline/fineweb_val_000000.bin"), tmp_path / "sp1024"
    write_shard(source / "fineweb_val_000000.bin", tokens)
    write_shard(source / "fineweb_train_000000.bin", [1, *tokens[999:1:-1]])
    write_shard(source / "fineweb_val_bytes_000000.bin", [9] * len(tokens))
    with pytest.raises(bese.InputError, match="--source-tokenizer"):
        read_corpus(source)
    read = bese.ReadOptions(source_tokenizer=str(test_data / "sentencepiece/fineweb_1024_bpe.model"))
    manifest = bese.export(source, tokenizer, tmp_path / "ours", read=read)
    assert (manifest["splits"]["val"]["documents"], manifest["splits"]["val"]["source_bytes"]) == (
        108,
        313_038,
    )
    assert "through a LOSSY tokenizer" in open_dataset(tmp_path / "ours").label
    report = bese.verify(tmp_path / "ours", source, read=read)
    assert report.ok and "lossy_source" in [problem.code for problem in report.problems]
    assert (
        bese.export(tmp_path / "ours", tokenizer, tmp_path / "again")["lossy_source"]
        == manifest["lossy_source"]
    )


@pytest.mark.parametrize("damage", [lambda content: content[:-2], lambda content: content[:-1] + b"\1", None])
def test_a_damaged_or_missing_shard_is_named(tokenizer, documents, tmp_path, damage):
    bese.export(documents, tokenizer, tmp_path, shard_tokens=1000)
    shard = tmp_path / "fineweb_train_000001.bin"
    content = shard.read_bytes()[:-2] + shard.read_bytes()[-2:]
    shard.write_bytes(damage(content[:-2] + b"\5\0")) if damage else shard.unlink()
    with pytest.raises(bese.InputError, match=shard.name):
        read_corpus(tmp_path)


def test_a_shard_that_is_replaced_while_it_is_read(tokenizer, documents, tmp_path):
    for name, texts in ("first", documents), ("second", documents[::-1]):
        bese.export(texts, tokenizer, tmp_path / name)
    chunks = Corpus(tmp_path / "first").chunks(1000)
    next(chunks).load(Notes())
    (tmp_path / "second/fineweb_train_000000.bin").replace(tmp_path / "first/fineweb_train_000000.bin")
    with pytest.raises(bese.InputError, match="changed while"):
        next(chunks).load(Notes())


def test_a_text_beside_another_programs_train_bin_is_still_the_corpus(tmp_path):
    (tmp_path / "input.txt").write_text("To be")
    (tmp_path / "train.bin").write_bytes(bytes(10))
    assert read_corpus(tmp_path) == [b"To be"]


@pytest.mark.parametrize("shard_format", ["nanogpt", "megatron", "datatrove"])
def test_an_export_inside_its_corpus_is_no_part_of_it(tokenizer, tmp_path, shard_format):
    (tmp_path / "input.txt").write_text("To be")
    bese.export(tmp_path, tokenizer, tmp_path / "shards", shard_format=shard_format)
    assert read_corpus(tmp_path) == read_corpus(tmp_path, format="txt") == [b"To be"]
