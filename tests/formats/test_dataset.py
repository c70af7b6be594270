import hashlib
import json
import zlib
from dataclasses import replace

import numpy as np
import pytest

import bese
from bese.errors import InputError
from bese.formats.byte_table import ByteTable
from bese.shards import dataset as dataset_module
from bese.shards.dataset import count_target_bytes, open_dataset
from bese.shards.manifest import (
    Manifest,
    Selection,
    ShardEntry,
    SourceEntry,
    SplitEntry,
    TableEntry,
    TokenizerEntry,
)
from tests.gpt.toy import TOKEN_BYTES, TOKENIZER, write_dataset
from tests.support import prose, read_shard, write_shard

VAL = "fineweb_val_000000.bin"


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "shards")["data_path"]


def add_manifest(folder, **changes):
    (folder / "table.npz").write_bytes(ByteTable.from_lengths([2] * 40, [0, 1]).to_npz("toy", "toy"))
    sha256 = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    splits = {}
    for split in "val", "train":
        paths = sorted(folder.glob(f"*_{split}_*"))
        shards = [ShardEntry(p.name, len(read_shard(p)), zlib.crc32(p.read_bytes()[1024:])) for p in paths]
        splits[split] = SplitEntry(1, sum(shard.tokens for shard in shards), 600, shards)
    tokenizer = TokenizerEntry("toy.json", sha256["toy.json"], "toy", 40, 1, lossless=True)
    manifest = Manifest(
        "fineweb",
        tokenizer,
        TableEntry("table.npz", sha256["table.npz"]),
        {},
        splits,
        Selection("first", [1]),
        [SourceEntry()],
    )
    (folder / "manifest.json").write_bytes(replace(manifest, **changes).to_json())


def open_bare(folder):
    dataset = open_dataset(folder, folder / "toy.json")
    dataset.check_shards()
    return dataset


def test_bare_shards_take_their_table_from_a_published_file(folder):
    (folder / "manifest.json").write_text('{"written by": "another program"}')
    dataset = open_bare(folder)
    assert (dataset.count_tokens("train"), dataset.bos_id) == (20_000, 1)
    assert dataset.validation_bytes == TOKEN_BYTES[read_shard(folder / VAL)[1:]].sum()
    assert (dataset.lossless, dataset.label) == (False, "LOSSY tokenizer (toy.json)")


def test_an_export_needs_no_tokenizer_path(folder):
    add_manifest(folder)
    dataset = open_dataset(folder)
    assert (dataset.validation_bytes, dataset.lossless, dataset.label) == (
        600,
        True,
        "lossless tokenizer (toy)",
    )


def test_text_that_came_through_a_lossy_tokenizer_says_so(folder):
    add_manifest(folder, lossy_source="sp1024")
    assert "LOSSY tokenizer (sp1024)" in open_dataset(folder).label


def test_leading_spaces_are_counted_across_chunks(monkeypatch):
    monkeypatch.setattr(dataset_module, "BYTE_COUNT_CHUNK", 2)
    table = ByteTable(np.array([0, 3]), np.array([False, True]), np.array([True, False]))
    assert count_target_bytes(np.array([0, 1, 1, 1, 0, 1]), table) == 3 + 4 + 4 + 0 + 3


def test_a_sidecar_gives_the_bytes_and_is_never_read_as_tokens(folder):
    write_shard(folder / "fineweb_val_bytes_000000.bin", [500] * 301)
    dataset = open_bare(folder)
    assert (len(dataset.validation_tokens()), dataset.validation_bytes) == (301, 150_000)
    assert "sidecar" in dataset.label


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / VAL).unlink(), "no tokens to predict"),
        (lambda folder: (folder / VAL).write_bytes((folder / VAL).read_bytes()[:-2]), "damaged shard"),
        (lambda folder: write_shard(folder / "fineweb_train_000002.bin", [4, 40]), "holds id 40"),
        (lambda folder: write_shard(folder / "other_train_000000.bin", [4, 5]), "several datasets"),
        (lambda folder: write_shard(folder / "fineweb_val_bytes_000000.bin", [1]), "one count for each"),
        (lambda folder: (folder / "toy.json").unlink(), "No such file.*TOKENIZER_PATH"),
        (lambda folder: (folder / "toy.json").write_text(""), "cannot use this tokenizer"),
        (lambda folder: (folder / "toy.json").write_text("{}"), "not a published BESE file"),
        (
            lambda folder: (folder / "manifest.json").write_text('{"format": "bese-sh'),
            "cannot use this manifest",
        ),
    ],
)
def test_bad_bare_shards_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        open_bare(folder)


def test_a_far_larger_tokenizer_than_the_shards_use_is_refused(folder):
    merges = [[[4, 5], token] for token in range(38, 200)]
    (folder / "toy.json").write_text(json.dumps(TOKENIZER | {"merges": merges}))
    with pytest.raises(InputError, match="no id above 39"):
        open_bare(folder)


@pytest.mark.parametrize("name", [VAL, "fineweb_train_000001.bin", "table.npz", "toy.json"])
def test_one_changed_bit_in_an_export_is_found(folder, name):
    add_manifest(folder)
    content = bytearray((folder / name).read_bytes())
    content[-2] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*checksum"):
        open_dataset(folder).check_shards()


def test_an_export_refuses_another_tokenizer(folder):
    add_manifest(folder)
    with pytest.raises(InputError, match="not the tokenizer that made"):
        open_dataset(folder, folder / "table.npz")


def test_a_model_that_miscounts_spaces_is_refused(folder, test_data):
    with pytest.raises(InputError, match="no piece for a lone space"):
        open_dataset(folder, test_data / "sentencepiece/no_space_piece.model")


def edit_manifest(folder, edit):
    record = json.loads((folder / "manifest.json").read_text())
    edit(record)
    (folder / "manifest.json").write_text(json.dumps(record))


@pytest.mark.parametrize(("source_bytes", "expected"), [(400, 400), (600, 600), (700, 600)])
def test_a_score_never_divides_by_more_than_the_source_has(folder, source_bytes, expected):
    add_manifest(folder)
    edit_manifest(folder, lambda record: record["splits"]["val"].update(source_bytes=source_bytes))
    dataset = open_dataset(folder)
    assert (dataset.validation_bytes, dataset.table_counts_bytes) == (expected, expected == 600)
    assert ("counts too many" in dataset.label) == (expected == 400)


@pytest.mark.parametrize("leaks", ["drop", "keep"])
def test_the_label_says_if_leaks_were_kept(tokenizer, tmp_path, leaks):
    bese.export(prose(9, seed=77), tokenizer, tmp_path, val_docs=1, leaks=leaks)
    assert ("leaks kept" in open_dataset(tmp_path).label) == (leaks == "keep")
