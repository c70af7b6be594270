"""CaseOps shards, from the export to the score. The record's own code gave the known values."""

import json

import numpy as np
import pytest
import sentencepiece

import bese
from bese.exporter import writer
from bese.shards.dataset import open_dataset
from tests.exporter.test_resume import failing, small_chunks
from tests.exporter.trainers import tree
from tests.support import export_with_plain_copy, read_corpus, read_jsonl, read_shard, write_shard
from tests.verifier.entry import codes, message, write_lut

VAL, SIDECAR = "fineweb_val_000000.bin", "fineweb_val_bytes_000000.bin"

pytestmark = pytest.mark.filterwarnings("ignore:the last .* shard")


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "sentencepiece/fineweb_8192_caseops.model"


@pytest.fixture(scope="module")
def caseops(model):
    return bese.load(model)


@pytest.fixture(scope="module")
def vectors(test_data):
    lines = (test_data / "sentencepiece/caseops_vectors.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def entry(vectors, tmp_path):
    """The record's own ids and counts, with no manifest."""
    write_shard(tmp_path / "entry" / VAL, [token for row in vectors for token in (1, *row["ids"])])
    write_shard(tmp_path / "entry" / SIDECAR, [count for row in vectors for count in (0, *row["bytes"])])
    write_shard(tmp_path / "entry/fineweb_train_000000.bin", [1, 1])
    return tmp_path / "entry"


def test_an_export_has_the_records_ids_and_sidecar(caseops, vectors, entry, tmp_path):
    bese.export([row["text"] for row in vectors], caseops, tmp_path / "ours", len(vectors))
    for name in VAL, SIDECAR:
        assert (tmp_path / "ours" / name).read_bytes() == (entry / name).read_bytes()


def test_fineweb_from_export_to_score(model, fineweb, tmp_path):
    texts = read_jsonl(fineweb)
    manifest = bese.export([*texts, "The END "], model, tmp_path, 200, shard_tokens=200_000)
    sidecars = sorted(tmp_path.glob("*_bytes_*"))
    assert [path.name for path in sidecars] == [f"fineweb_val_bytes_00000{number}.bin" for number in range(3)]
    assert sum(read_shard(path).sum() for path in sidecars) == 1_489_515
    assert manifest["splits"]["val"]["tokens"] == 490_163
    dataset = open_dataset(tmp_path)
    assert (dataset.validation_bytes, dataset.tokenizer_copy_name) == (1_489_515, "tokenizer.model")
    report = bese.verify(tmp_path, [*texts, "The END "])
    assert (report.ok, codes(report), report.correction_factor) == (True, {"lossy_tokenizer"}, 1)
    assert report.splits["train"].counted_bytes is None and report.loss.lost_bytes["case"] < 100
    assert bese.verify(tmp_path, strict=True).ok
    assert read_corpus(tmp_path)[-1] == b"The END"

    ignoring_it = bese.verify(tmp_path, texts, lut=tmp_path / "byte_table.npz")
    assert "the sidecar is ignored" in message(ignoring_it, "wrong_count") and not ignoring_it.ok
    write_shard(sidecars[1], read_shard(sidecars[1]) + 1)
    assert {"wrong_checksum", "wrong_manifest"} <= codes(bese.verify(tmp_path))
    with pytest.raises(bese.InputError, match=r"bytes_000001.*checksum"):
        _ = open_dataset(tmp_path).validation_bytes


def test_the_records_sidecar_leaves_white_space_uncounted(model, vectors, entry):
    texts = [row["text"] for row in vectors]
    missing = sum(len(row["text"].encode()) - sum(row["bytes"]) for row in vectors)
    report = bese.verify(entry, [*texts, "", ""], tokenizer=model)
    assert report.ok and f"leaves out {missing} bytes of white space" in message(report, "uncounted_text")
    assert "markers as text" in message(report, "table_and_sidecar_differ")
    assert "some text goes uncounted" in report.to_text()
    assert bese.verify(entry, [*texts, "", ""]).ok  # The sidecar needs no tokenizer.
    counts = read_shard(entry / SIDECAR)
    for change in 1, -1:
        write_shard(entry / SIDECAR, counts + change * (counts > 3))
        assert "wrong_count" in codes(bese.verify(entry, [*texts, "", ""], tokenizer=model))
    write_shard(entry / SIDECAR, 2 * counts)
    assert "sidecar_exceeds_text" in codes(bese.verify(entry, tokenizer=model))


def test_no_score_counts_the_markers_in_silence(model, vectors, entry, tmp_path):
    assert open_dataset(entry, model).validation_bytes == sum(sum(row["bytes"]) for row in vectors)
    (entry / SIDECAR).unlink()
    with pytest.raises(bese.InputError, match=f"{SIDECAR}: it is missing"):
        open_dataset(entry, model)
    for corpus in [*(row["text"] for row in vectors), "", ""], None:
        report = bese.verify(entry, corpus, tokenizer=model)
        assert (
            "markers are counted as text" in message(report, "wrong_count") and report.correction_factor > 1
        )
    bese.export(
        [*(row["transformed"] for row in vectors), "more"], model, tmp_path / "ours", 46, transform="none"
    )
    assert "COUNTED AS TEXT" in open_dataset(tmp_path / "ours").label


def test_a_table_in_which_the_markers_count_nothing(caseops, tmp_path):
    table, text = caseops.byte_table(), "The URLs of NASA"
    lengths = table.base_bytes * ~np.isin(np.arange(8192), [4, 5, 6, 7])
    write_shard(tmp_path / VAL, [1, *caseops.encode(text)])
    lut = write_lut(tmp_path / "lut.npz", lengths, table.has_leading_space)
    assert bese.verify(tmp_path, text, tokenizer=caseops, lut=lut, strict=True).ok


def test_case_folding_is_named(model, fineweb, tmp_path):
    texts, library = read_jsonl(fineweb)[:20], sentencepiece.SentencePieceProcessor(model_file=str(model))
    write_shard(tmp_path / VAL, [token for text in texts for token in (1, *library.encode(text.casefold()))])
    report = bese.verify(tmp_path, texts, tokenizer=model)
    assert "case folding" in message(report, "wrong_text") and report.lossless is False
    assert "as after case folding" in bese.verify(tmp_path, tokenizer=model).to_text()


@pytest.mark.parametrize(("shard_format", "eos"), [("golf", True), ("llmc", False), ("megatron", False)])
def test_a_count_past_uint16_moves_to_the_documents_other_tokens(caseops, tmp_path, shard_format, eos):
    corpus = ["Short", "A long" + " " * 150_000 + "gap Here", "a" + " " * 900_000 + "b", "More"]
    bese.export(corpus, caseops, tmp_path / "out", 2, shard_format=shard_format, eos=eos)
    report = bese.verify(tmp_path / "out", corpus)
    assert (report.ok, report.splits["val"].counted_bytes) == (True, len(corpus[0] + corpus[1]))
    assert shard_format == "golf" or len(list(tmp_path.glob("out/*val*.bin"))) == 1  # as trainers glob
    with pytest.raises(bese.InputError, match="validation document 2 has 900,002 bytes"):
        bese.export(corpus, caseops, tmp_path / "refused", 3, shard_format=shard_format, eos=eos)


@small_chunks(3000)
def test_a_restart_goes_on_with_the_sidecar(caseops, documents, tmp_path):
    settings = {"val_docs": 25, "threads": 1, "shard_tokens": 4000}
    bese.export(documents, caseops, tmp_path / "whole", **settings)
    for call in range(1, 3):
        with failing(writer.Writer, "add_validation", call) as failed:
            bese.export(documents, caseops, tmp_path / str(call), **settings)
        assert failed
        bese.export(documents, caseops, tmp_path / str(call), **settings)
        assert tree(tmp_path / str(call)) == tree(tmp_path / "whole")


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.transform-none.model"])
def test_an_old_export_without_the_transform_keeps_having_none(model, documents, tmp_path, command, name):
    export_with_plain_copy(documents, bese.load(model, transform="none"), tmp_path, name, val_docs=5)
    for given in None, model:
        assert codes(bese.verify(tmp_path, documents, tokenizer=given)) == {"lossy_tokenizer"}
    assert open_dataset(tmp_path).tokenizer_copy_name == "tokenizer.transform-none.model"
    (tmp_path / "manifest.json").rename(tmp_path / "manifest.json.partial")
    with pytest.raises(bese.InputError, match="an unfinished export"):
        bese.export(documents, model, tmp_path, 5)
    assert bese.export(documents, model, tmp_path, 5, transform="none")["tokenizer"]["file"] == name
    assert command("verify", tmp_path, "--transform", "none")[0] == 0


@pytest.mark.parametrize("transform", ["case", "caseops"])
def test_our_own_tokenizer_behind_a_transform_is_exact(documents, tmp_path, transform):
    corpus = [" THE \ue001 McUnion ", *documents]
    bese.export(corpus, bese.train(documents[20:], 330, transform=transform), tmp_path, 10)
    report = bese.verify(tmp_path, corpus, strict=True)
    assert (report.ok, report.lossless, (tmp_path / SIDECAR).exists()) == (True, True, transform == "caseops")
    assert open_dataset(tmp_path).validation_bytes == len("".join(corpus[:10]).encode())
    assert bese.verify(tmp_path, strict=True).ok
