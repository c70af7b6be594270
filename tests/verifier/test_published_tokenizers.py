"""Export and verify with what published tokenizers do to a text. Each file here has one such habit."""

import json
import lzma
import shutil
import warnings

import pytest

import bese
from bese.tokenizers.conversion import convert
from bese.tokenizers.parsing import parse_tokenizer
from tests.exporter.trainers import tree
from tests.support import export_with_plain_copy
from tests.verifier.entry import codes, message

CORPUS = ["a\x04b\x04", "cafe\u0301 au lait", "", " the  <mask> nation, (new)", "\x04 last"]


@pytest.fixture(scope="module")
def plain(documents):
    return convert(bese.train(documents, 300, special_tokens=["<mask>"]), "hf", "ours")


@pytest.fixture
def record(plain):
    return json.loads(plain)


def export(record, folder, **options):
    """Return the manifest and the report, which must pass with the corpus and without."""
    (folder / "theirs.json").write_text(json.dumps(record))
    manifest = bese.export(CORPUS, folder / "theirs.json", folder / "out", 2, overwrite=True, **options)
    report = bese.verify(folder / "out", CORPUS)
    assert report.ok and bese.verify(folder / "out").ok
    return manifest, report


def counted(report):
    return sum(split.counted_bytes for split in report.splits.values()) - len("".join(CORPUS).encode())


def test_a_byte_that_the_vocabulary_lacks(record, tmp_path):
    del record["model"]["vocab"]["\u0104"]  # ByteLevel's letter for the byte 04
    with pytest.warns(bese.BeseWarning, match="dropped 3 bytes.*cannot spell the byte values 04"):
        manifest, report = export(record, tmp_path)
    assert (manifest["dropped_bytes"], manifest["tokenizer"]["lossless"], counted(report)) == (3, False, -3)
    assert "3 bytes" in message(report, "dropped_bytes") and not bese.verify(tmp_path / "out", strict=True).ok
    with pytest.warns(bese.BeseWarning, match="dropped 2 bytes"):  # The budget ends before the last one.
        export(record, tmp_path, max_tokens=manifest["splits"]["train"]["tokens"] - 1)
    with warnings.catch_warnings(action="error"):
        assert bese.export("clean", tmp_path / "theirs.json", tmp_path / "clean")["tokenizer"]["lossless"]


def test_nfc(record, tmp_path):
    _, report = export(record | {"normalizer": {"type": "NFC"}}, tmp_path)
    assert (codes(report), counted(report)) == ({"lossy_tokenizer"}, -1)


def test_a_prefix_space(record, tmp_path):
    record["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    _, report = export(record, tmp_path, shard_format="megatron")
    assert codes(report) == {"lossy_tokenizer"}
    assert report.splits["val"].counted_bytes == len("".join(CORPUS[:2]).encode())  # by its sidecar


def test_a_gap_in_the_ids(record, tmp_path):
    record["model"]["vocab"]["l"] = 70_000
    manifest, report = export(record, tmp_path, shard_format="datatrove")
    assert (manifest["layout"]["id_type"], report.lossless, codes(report)) == ("uint32", True, set())


def test_a_special_token_that_swallows_white_space(record, tmp_path):
    record["added_tokens"][-1]["lstrip"] = True
    assert export(record, tmp_path)[1].lossless
    with pytest.warns(bese.BeseWarning, match="dropped 2 bytes.*swallows"):
        manifest, report = export(record, tmp_path, special_text="token")
    assert (manifest["tokenizer"]["lossless"], report.lossless, counted(report)) == (False, False, -2)


def test_a_tokenizer_that_its_library_runs(tmp_path, command):
    pieces = [
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *"abcefilmnostuwhk<>(),",
        *(f"##{letter}" for letter in "abefhiknostuw"),
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    normalizer = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], True)
    record = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": pieces[token], **flags} for token in range(3)],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: token for token, piece in enumerate(pieces)},
        },
    }
    _, report = export(record, tmp_path, eos=True)
    assert report.lossless is False and "case folding" in message(report, "lossy_tokenizer")
    bese.export(["(a)(b)"], tmp_path / "theirs.json", tmp_path / "longer", 1)
    report = bese.verify(tmp_path / "longer", ["(a)(b)"])
    assert (report.ok, report.correction_factor) == (True, 1)
    by_table = bese.verify(tmp_path / "longer", ["(a)(b)"], lut=tmp_path / "longer/byte_table.npz")
    assert (by_table.ok, by_table.correction_factor) == (False, 11 / 6)
    status, _, err = command("convert", tmp_path / "theirs.json", "--to", "lut", "-o", tmp_path / "lut.npz")
    assert status == 2 and "spaces that its decoder adds" in err
    for words, is_ok in (200, False), (2000, True):  # Five more bytes are 0.6% and 0.06% of these.
        corpus, out = ["the " * words + "(a)(b)"], tmp_path / str(words)
        bese.export(corpus, tmp_path / "theirs.json", out, 1)
        assert bese.verify(out, corpus, lut=out / "byte_table.npz").ok == is_ok

    (tmp_path / "model").mkdir()
    shutil.copy(tmp_path / "theirs.json", tmp_path / "model/tokenizer.json")
    assert json.loads(command("inspect", tmp_path / "model", "--json")[1])["bos_id"] == 1
    assert "splits" in json.loads(command("inspect", tmp_path / "longer", "--json")[1])


def test_an_export_that_the_first_release_began_keeps_its_bos(test_data, documents, tmp_path):
    content = lzma.decompress((test_data / "tokenizers/r50k_base.tiktoken.xz").read_bytes())
    (tmp_path / "r50k.tiktoken").write_bytes(content)
    r50k, out = bese.load(tmp_path / "r50k.tiktoken"), tmp_path / "out"
    first = parse_tokenizer(content, "gpt2", legacy_ids=True)
    manifest = export_with_plain_copy(documents, first, out, "tokenizer.split-gpt2.tiktoken")
    assert manifest["tokenizer"]["bos_id"] == 50257
    whole = tree(out)
    (out / "manifest.json").rename(out / "manifest.json.partial")
    bese.export(documents, r50k, out)
    assert tree(out) == whole and bese.verify(out, documents, tokenizer=r50k, strict=True).ok
    assert bese.export(documents, r50k, out, eos=True, overwrite=True)["tokenizer"]["bos_id"] == 50256
    assert bese.verify(out, documents, tokenizer=r50k, strict=True).lossless
