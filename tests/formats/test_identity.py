import json
import shutil
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bese.formats.identity import join_checksums, same_data
from bese.shards.dataset import open_dataset
from tests.gpt.toy import write_dataset
from tests.support import read_shard, write_shard

FROZEN = Path(__file__).parents[1] / "fixtures/gpt"
FIRST, SECOND = "fineweb_train_000000.bin", "fineweb_train_000001.bin"


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "shards")["data_path"]


def fingerprint(folder):
    return open_dataset(folder, folder / "toy.json").fingerprint()


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_joined_checksums_are_those_of_the_whole(parts):
    assert join_checksums((zlib.crc32(part), len(part)) for part in parts) == zlib.crc32(b"".join(parts))


@pytest.mark.parametrize("name", ["fineweb_val_000000.bin", FIRST, SECOND])
def test_two_tokens_that_change_places_make_other_data(folder, name):
    before, tokens = fingerprint(folder), read_shard(folder / name)
    other = next(place for place in range(-2, -99, -1) if tokens[place] != tokens[-1])
    tokens[[other, -1]] = tokens[[-1, other]]
    write_shard(folder / name, tokens)
    assert not same_data(before, fingerprint(folder))


def test_moving_the_shards_or_cutting_them_elsewhere_is_no_change(folder, tmp_path):
    before, moved = fingerprint(folder), Path(shutil.move(folder, tmp_path / "moved"))
    tokens = [*read_shard(moved / FIRST), *read_shard(moved / SECOND)]
    write_shard(moved / FIRST, tokens[:5001])
    write_shard(moved / SECOND, tokens[5001:])
    assert same_data(fingerprint(moved), before)


def test_a_fingerprint_that_the_first_release_stored_still_matches(folder):
    stored = json.loads((FROZEN / "int8/run.json").read_text())["data_fingerprint"]
    assert same_data(stored, open_dataset(FROZEN / "shards", FROZEN / "int8/tokenizer.json").fingerprint())
    assert not same_data(stored, fingerprint(folder))
