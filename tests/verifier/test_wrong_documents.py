"""Faults in which documents the shards hold, and in the files themselves."""

import contextlib
import hashlib
import json
import random

import pytest

import bese
from tests.support import prose, read_shard, with_bos, write_shard
from tests.verifier.entry import codes, message, write_entry


@pytest.fixture
def exported(tokenizer, documents, tmp_path):
    bese.export(documents, tokenizer, tmp_path, val_docs=10, shard_tokens=1500)
    return tmp_path


def test_an_honest_export_and_its_fingerprint(exported, documents):
    report = bese.verify(exported, documents, strict=True)
    digests = b"".join(hashlib.sha256(text.encode()).digest() for text in documents[:10])
    assert (report.ok, report.lossless, report.validation_in_training) == (True, True, 0)
    assert report.validation_fingerprint == hashlib.sha256(digests).hexdigest()
    assert report.splits["val"].documents == report.to_dict()["splits"]["val"]["documents"] == 10
    assert bese.verify(exported, strict=True).ok


@pytest.mark.parametrize("kept", [slice(0), slice(1, None), slice(0, None, 2)], ids=["all", "first", "some"])
def test_bos_missing(tokenizer, documents, tmp_path, kept):
    opened = range(len(documents))[kept]
    tokens = [
        token for at, text in enumerate(documents) for token in [1] * (at in opened) + tokenizer.encode(text)
    ]
    write_shard(tmp_path / "fineweb_val_000000.bin", tokens)
    report = bese.verify(tmp_path, documents, tokenizer=tokenizer)
    assert not report.ok and "missing_bos" in codes(report)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda val: val[:3] + val[4:], "filtered"),
        (lambda val: val[:8], "cut short"),
        (lambda val: val[::-1], "another order"),
    ],
)
def test_another_validation_set(tokenizer, documents, tmp_path, change, cause):
    write_entry(tmp_path, tokenizer, change(documents[:10]), documents[10:])
    report = bese.verify(tmp_path, documents, tokenizer=tokenizer, val_docs=10)
    assert codes(report) == {"wrong_validation_set"} and cause in report.problems[0].message
    assert not bese.verify(tmp_path, documents, tokenizer=tokenizer).ok


def test_a_lone_validation_split_may_be_cut_short(tokenizer, documents, tmp_path):
    write_entry(tmp_path, tokenizer, documents[:10])
    assert codes(bese.verify(tmp_path, documents, tokenizer=tokenizer)) == {"validation_size_unknown"}
    assert bese.verify(tmp_path, documents, tokenizer=tokenizer, val_docs=10, strict=True).ok


def test_only_the_training_split_may_end_within_a_document(tokenizer, documents, tmp_path):
    write_entry(tmp_path, tokenizer, documents[:10])
    tokens = with_bos(tokenizer, documents[10:20])[:-20]
    write_shard(tmp_path / "fineweb_train_000000.bin", tokens)
    report = bese.verify(tmp_path, documents, tokenizer=tokenizer, strict=True)
    assert report.ok and len(report.notes) == 2
    write_shard(tmp_path / "fineweb_train_000000.bin", [*tokens[:-1], 4])
    assert not bese.verify(tmp_path, documents, tokenizer=tokenizer).ok
    write_shard(tmp_path / "fineweb_train_000000.bin", tokens)
    write_shard(tmp_path / "fineweb_val_000000.bin", with_bos(tokenizer, documents[:10])[:-1])
    assert not bese.verify(tmp_path, documents, tokenizer=tokenizer).ok


def test_other_text_of_the_same_length(exported, documents):
    other = [*documents[:25], documents[25].replace("e", "a", 1), *documents[26:]]
    report = bese.verify(exported, other)
    assert codes(report) == {"wrong_text"}
    [difference] = report.differences
    assert (difference.split, difference.document) == ("train", 15)
    assert difference.offset == documents[25].encode().index(b"e")
    assert "wrong_corpus" in codes(bese.verify(exported, documents[:-1]))


def test_validation_documents_in_the_training_shards(tokenizer, documents, tmp_path):
    corpus = ["", *documents, *documents[2:5], ""]
    bese.export(corpus, tokenizer, tmp_path, val_docs=10, leaks="keep")
    for report in bese.verify(tmp_path, corpus), bese.verify(tmp_path):
        assert (report.ok, report.validation_in_training) == (False, 3)
        assert codes(report) == {"validation_in_training"}


@pytest.mark.parametrize("alphabet", ["bytes", "bese"])
@pytest.mark.parametrize("has_marks", [True, False])
def test_near_copies_in_another_programs_shards(documents, tmp_path, alphabet, has_marks):
    tokenizer, long = bese.train(prose(20, seed=1), 300, alphabet), [text * 2 for text in documents[:3]]
    copies = [
        documents[3] + "\n",
        f"Posted today: {long[0]} Share this!",
        long[1][40:],
        long[2].replace("the", "a", 1),
    ]
    val, train = long + documents[3:10], documents[10:] + copies
    for name, texts in ("val", val), ("train", train):
        ids = [token for token in with_bos(tokenizer, texts) if has_marks or token != tokenizer.bos_id]
        write_shard(tmp_path / f"a_{name}_000000.bin", ids)
    options = {"tokenizer": tokenizer, "val_docs": 10, "bos_id": None if has_marks else "none"}
    for corpus in [val + train, None][: 1 + has_marks]:
        report = bese.verify(tmp_path, corpus, **options)
        assert (report.ok, report.validation_in_training) == (False, 4)


def test_text_that_only_a_lossy_tokenizer_makes_alike_is_no_leak(tmp_path):
    corpus = ["天" * 200, "地" * 200, "other"]
    bese.export(corpus, bese.train("some text", 50, "bese"), tmp_path, val_docs=1)
    assert (bese.verify(tmp_path, corpus).validation_in_training, bese.verify(tmp_path).ok) == (0, True)


@pytest.mark.parametrize(
    ("trained_on", "held_out", "seen"),
    [
        (slice(None), 10, 0),
        (slice(None), 12, 0),
        (slice(None), 0, 10),
        (slice(None), 4, 6),
        (slice(10, None), 0, 0),
        (slice(20, 30), 0, None),
    ],
)
def test_validation_documents_in_the_tokenizers_text(documents, tmp_path, trained_on, held_out, seen):
    bese.export(documents, bese.train(documents[trained_on], 270, val_docs=held_out), tmp_path, val_docs=10)
    report = bese.verify(tmp_path, documents)
    assert report.validation_in_tokenizer == seen
    assert codes(report) == ({"validation_in_tokenizer"} if seen else set())


def test_documents_stay_in_step_over_many_chunks(tokenizer, tmp_path):
    corpus = [*prose(200) * 20, "語 " * 600_000, "", *prose(200, seed=3) * 10]
    bese.export(corpus, tokenizer, tmp_path, val_docs=3000, shard_tokens=700_001, leaks="keep")
    report = bese.verify(tmp_path, corpus, threads=3)
    assert (report.lossless, report.validation_in_training) == (True, 3000)


@pytest.mark.parametrize(
    ("token", "code"), [(320, "id_out_of_range"), (65535, "id_out_of_range"), (4, "wrong_checksum")]
)
def test_an_altered_shard(exported, documents, token, code):
    shard = exported / "fineweb_train_000001.bin"
    write_shard(shard, [*read_shard(shard)[:-1], token])
    for corpus in documents, None:
        assert shard.name in message(bese.verify(exported, corpus), "wrong_checksum")
        assert code in codes(bese.verify(exported, corpus))


def test_a_missing_a_stray_and_a_truncated_shard(exported):
    shard = exported / "fineweb_train_000001.bin"
    shard.rename(exported / "fineweb_train_000099.bin")
    assert {"missing_shard", "wrong_manifest"} <= codes(bese.verify(exported))
    shard.write_bytes((exported / "fineweb_train_000099.bin").read_bytes()[:-1])
    with pytest.raises(bese.InputError, match=shard.name):
        bese.verify(exported)


def test_a_manifest_that_lies(documents, tmp_path):
    manifest = bese.export(documents, bese.train(documents, 60, "bese"), tmp_path)
    manifest["tokenizer"]["lossless"] = True
    manifest["splits"]["train"]["source_bytes"] += 1
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert [problem.code for problem in bese.verify(tmp_path, documents).problems].count(
        "wrong_manifest"
    ) == 2


@pytest.mark.parametrize(
    "name", ["manifest.json", "byte_table.npz", "tokenizer.json", "fineweb_val_000000.bin"]
)
def test_a_fuzzed_file_never_crashes_or_changes_a_passing_count(exported, documents, name):
    rng, content, honest = random.Random(0), (exported / name).read_bytes(), bese.verify(exported, documents)
    passes = 0
    for _ in range(80):
        at = rng.choice([rng.randrange(len(content)), rng.randrange(16)])
        byte = rng.choice([bytes([content[at] ^ 1 << rng.randrange(8)]), b"", b"9", b"-", b'"'])
        (exported / name).write_bytes(content[:at] + byte + content[at + 1 :])
        with contextlib.suppress(bese.InputError):
            report = bese.verify(exported, documents, threads=1)
            assert not report.ok or report.splits == honest.splits
            passes += report.ok
    assert passes < 40


def test_a_cut_validation_set_has_nowhere_to_hide(tokenizer, documents, tmp_path):
    write_entry(tmp_path, tokenizer, documents[:5])
    assert codes(bese.verify(tmp_path, tokenizer=tokenizer, val_docs=10)) == {"wrong_validation_set"}
    assert "bos_count" in bese.verify(tmp_path, tokenizer=tokenizer).unchecked
    write_shard(tmp_path / "fineweb_train_000000.bin", [1])
    assert codes(bese.verify(tmp_path, documents, tokenizer=tokenizer)) == {"validation_size_unknown"}
    for split in "val", "train":
        write_shard(tmp_path / f"fineweb_{split}_000000.bin", [])
    assert codes(bese.verify(tmp_path, documents, tokenizer=tokenizer)) == {"no_documents"}


def test_a_leak_into_the_shards_is_not_blamed_on_the_tokenizer(documents, tmp_path):
    leaky = documents + documents[:3]
    bese.export(leaky, bese.train(leaky, 270, val_docs=10), tmp_path, val_docs=10, leaks="keep")
    report = bese.verify(tmp_path, leaky)
    assert (report.validation_in_tokenizer, report.validation_in_training) == (0, 3)
