"""Shards that other programs wrote: with no document marks, with unknown ids, or as the official set."""

import json

import numpy as np
import pytest
import sentencepiece

import bese
from tests.support import read_jsonl, with_bos, write_shard
from tests.verifier.entry import codes, message, true_lengths, write_lut

VAL, TRAIN = "fineweb_val_000000.bin", "fineweb_train_000000.bin"


def joined(tokenizer, texts):
    return [token for text in texts for token in tokenizer.encode(text)]


@pytest.fixture
def unmarked(tokenizer, documents, tmp_path):
    write_shard(tmp_path / "entry" / VAL, joined(tokenizer, documents[:10]))
    write_shard(tmp_path / "entry" / TRAIN, joined(tokenizer, documents[10:30])[:-20])
    return tmp_path / "entry"


def test_no_documents_are_invented(tmp_path, command):
    write_shard(tmp_path / VAL, [5, 1, 6, 1, 1, 7])  # Id 1 is text here, as in a TokenMonster vocabulary.
    lut = write_lut(tmp_path / "lut.npz", [2] * 8)
    guessed = bese.verify(tmp_path, lut=lut)
    assert guessed.splits["val"].documents == 0 and "--bos-id none" in message(guessed, "missing_bos")
    (tmp_path / "a.txt").write_text("twelve bytes")
    flags = "--corpus", tmp_path / "a.txt", "--bos-id", "None", "--json"
    status, out, _ = command("verify", tmp_path, "--lut", lut, *flags)
    val = json.loads(out)["splits"]["val"]
    assert (status, val["documents"], val["counted_bytes"]) == (0, None, 12)


def test_the_tokenizer_finds_the_sources_documents_in_them(unmarked, tokenizer, documents):
    report = bese.verify(unmarked, documents, tokenizer=tokenizer, bos_id="none", strict=True)
    assert (report.ok, report.lossless, report.correction_factor) == (True, True, 1)
    assert [split.documents for split in report.splits.values()] == [10, 20]
    other = [*documents[:4], documents[4].replace("e", "a", 1), *documents[5:]]
    assert "document 4 on" in message(
        bese.verify(unmarked, other, tokenizer=tokenizer, bos_id="none"), "wrong_text"
    )
    for val_docs in 9, 11:
        assert not bese.verify(unmarked, documents, tokenizer=tokenizer, bos_id="none", val_docs=val_docs).ok


@pytest.mark.parametrize("val_docs", [None, 10])
def test_with_only_a_table_the_totals_are_compared(unmarked, tokenizer, documents, tmp_path, val_docs):
    lengths, size = true_lengths(tokenizer), len("".join(documents[:10]).encode())
    options = {"lut": write_lut(tmp_path / "lut.npz", lengths), "bos_id": "none", "val_docs": val_docs}
    report = bese.verify(unmarked, documents, strict=True, **options)
    assert (report.ok, report.lossless, report.splits["val"].source_bytes) == (True, None, size)
    write_lut(tmp_path / "lut.npz", 2 * lengths)
    report = bese.verify(unmarked, documents, **options)
    assert (report.ok, report.correction_factor) == (False, 2 if val_docs else None)
    report = bese.verify(unmarked, documents, tokenizer=tokenizer, **options)
    assert (codes(report), report.correction_factor) == ({"wrong_count"}, 2)


def test_another_encoders_ids_for_the_same_text_pass(tokenizer, documents, tmp_path):
    write_shard(tmp_path / VAL, joined(tokenizer, "".join(documents)))  # one character at a time
    report = bese.verify(tmp_path, documents, tokenizer=tokenizer, bos_id="none", strict=True)
    assert (report.ok, report.lossless, report.correction_factor) == (True, None, 1)


def test_the_baselines_normalization_is_no_miscount_without_bos(test_data, fineweb, tmp_path):
    model = test_data / "sentencepiece/fineweb_1024_bpe.model"
    library = sentencepiece.SentencePieceProcessor(model_file=str(model))
    write_shard(tmp_path / VAL, joined(library, read_jsonl(fineweb)))
    report = bese.verify(tmp_path, fineweb, tokenizer=model, bos_id="none")
    assert list(vars(report.splits["val"]).values()) == [200, 628_257, 1_489_515, 1_489_418, 4]
    assert codes(report) == {"lossy_tokenizer"}


def test_a_lossy_tokenizer_is_named_when_only_totals_are_compared(test_data, fineweb, tmp_path):
    model, texts = test_data / "sentencepiece/fineweb_1024_bpe.model", read_jsonl(fineweb)[:5]
    library = sentencepiece.SentencePieceProcessor(model_file=str(model))
    write_shard(tmp_path / VAL, [token for text in texts for token in (1, *library.encode(text))])
    report = bese.verify(tmp_path, texts, tokenizer=model, bos_id="none")
    assert (report.splits["val"].documents, report.lossless) == (None, False)
    assert "changes 5 of 5 documents" in message(report, "lossy_tokenizer")
    assert "leave out --bos-id none" in report.to_text()


def test_a_unigram_model_with_unknown_ids(documents, tmp_path):
    with (tmp_path / "a.model").open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents), model_writer=stream, vocab_size=50, minloglevel=2
        )
    library = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "a.model"))
    corpus = ["the Ωμέγα nation", "ß", *documents]
    ids = np.array([token for text in corpus for token in (1, *library.encode(text))])
    write_shard(tmp_path / VAL, ids)
    for given in corpus, None:
        report = bese.verify(tmp_path, given, tokenizer=tmp_path / "a.model")
        assert report.ok and f"<unk> {(ids == 0).sum()} times" in message(report, "unknown_tokens")
    report = bese.verify(tmp_path, corpus, tokenizer=tmp_path / "a.model")
    assert "<unk>" in message(report, "wrong_count") and report.correction_factor < 1 and not report.lossless

    write_shard(tmp_path / "unmarked" / VAL, joined(library, ["Ωμέγα" * 99, *documents[:3]]))
    report = bese.verify(
        tmp_path / "unmarked", ["Ωμέγα" * 99, *documents[:3]], tokenizer=tmp_path / "a.model", bos_id="none"
    )
    assert "with no BOS, the space" in message(report, "wrong_count")

    table = bese.load(tmp_path / "a.model").byte_table()
    lut = write_lut(
        tmp_path / "lut.npz", table.base_bytes + 50 * (np.arange(50) == 0), table.has_leading_space
    )
    assert not bese.verify(tmp_path, corpus, tokenizer=tmp_path / "a.model", lut=lut).ok
    write_shard(tmp_path / VAL, [1, 0, *map(library.piece_to_id, "\u2581".join(documents[0].split()) * 9)])
    assert "wrong_tokenizer" in codes(bese.verify(tmp_path, tokenizer=tmp_path / "a.model"))


def write_sized(folder, total, documents):
    """Write shards whose sidecar counts `total` bytes."""
    counts = np.diff(np.linspace(0, total, documents + 1).astype(int))
    write_shard(folder / VAL, [1, 9] * documents)
    write_shard(folder / "fineweb_val_bytes_000000.bin", np.stack([0 * counts, counts], 1).ravel())
    return folder


@pytest.mark.parametrize(
    ("total", "documents", "ok", "words"),
    [
        (151_080_363, 50_000, True, None),
        (151_074_499, 50_000, True, None),
        (177_821_587, 50_000, False, "17.7% too many"),
        (147_001_193, 49_621, False, "2.7% too few"),
        (1_000_000, 50_000, False, "50,000 documents"),
        (155_769_746, 50_000, True, "older"),
        (151_080_363, 49_000, True, "49,000 documents"),
    ],
)
def test_the_official_size_needs_no_corpus(tmp_path, total, documents, ok, words):
    report = bese.verify(write_sized(tmp_path, total, documents))
    assert (report.ok, codes(report)) == (ok, {"not_official_size"} if words else set())
    assert not words or words in message(report, "not_official_size")
    assert report.correction_factor == (None if ok or total == 1_000_000 else total / 151_080_363)


def test_what_counts_as_a_claim_to_be_the_official_set(tokenizer, tmp_path):
    assert not bese.verify(write_sized(tmp_path / "fineweb10B_sp1024", 10**6, 500)).ok
    assert not bese.verify(write_sized(tmp_path / "unmarked", 157_274_658, 50_000), bos_id="none").ok
    bese.export(map(str, range(50_000)), tokenizer, tmp_path / "ours", 50_000)
    assert bese.verify(tmp_path / "ours", strict=True).ok
    assert "bos_count" in bese.verify(tmp_path / "ours", bos_id="none").unchecked


def test_outside_text_stays_text_in_a_report(tokenizer, tmp_path):
    folder = tmp_path / "a\x1b[2J\n# Fake <b>"
    for number in 0, 2:
        write_shard(folder / f"x\x1b_val_{number}.bin", [1, *tokenizer.encode("<script>\x1b")])
    report = bese.verify(folder, ["<img>\x9b|", "\u202e"], tokenizer=tokenizer)
    for printed in report.to_text(), report.to_markdown():
        assert printed.replace("\n", "").isprintable() and "\n# Fake" not in printed and "Fake" in printed
    assert "<" not in report.to_markdown().replace("\\<", "")


@pytest.mark.parametrize("wrong", [3.5, [3], b"x", object()])
def test_an_argument_of_a_wrong_type_is_named(tokenizer, tmp_path, wrong):
    bese.export("text", tokenizer, tmp_path / "ours")
    shared = ["tokenizer", "val_docs", "threads", "scheduler", "read", "transform"]
    of_export = [
        "out_dir",
        "shard_tokens",
        "max_tokens",
        "prefix",
        "special_text",
        "overwrite",
        "shard_format",
        "eos",
    ]
    for name in shared + of_export:
        with pytest.raises(bese.InputError, match=name):
            bese.export(
                **{"corpus": "text", "tokenizer": tokenizer, "out_dir": tmp_path / "new", name: wrong}
            )
    for name in [*shared, "shard_dir", "lut", "bos_id", "strict"]:
        with pytest.raises(bese.InputError, match=name):
            bese.verify(**{"shard_dir": tmp_path / "ours", name: wrong})
    assert not (tmp_path / "new").exists()


def test_counts_that_nothing_can_check_are_not_passed(tokenizer, documents, tmp_path):
    write_shard(tmp_path / VAL, with_bos(tokenizer, documents))
    lut = write_lut(tmp_path / "lut.npz", 2 * tokenizer.byte_table().base_bytes)
    with pytest.raises(bese.InputError, match="--corpus"):
        bese.verify(tmp_path, lut=lut)
    with pytest.raises(bese.InputError, match="--corpus"):
        bese.verify(write_sized(tmp_path / "sidecar", 1_000_000, 500))


@pytest.mark.parametrize("text", ["Привет, большой мир", "天地玄黄，宇宙洪荒", "𐌰𐌱𐌲 𐌳𐌴𐌵", "مرحبا بالعالم"])
def test_unmarked_shards_are_compared_in_any_script(tokenizer, tmp_path, text):
    write_shard(tmp_path / VAL, [*tokenizer.encode("first"), *tokenizer.encode(text[::-1])])
    report = bese.verify(tmp_path, ["first", text], tokenizer=tokenizer, bos_id="none")
    assert "wrong_text" in codes(report)


def test_a_split_needs_its_tokenizer(tokenizer, tmp_path, command):
    bese.export("text", tokenizer, tmp_path)
    status, _, err = command("verify", tmp_path, "--split", "gpt2")
    assert status == 2 and "--tokenizer" in err
