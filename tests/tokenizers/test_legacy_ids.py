"""bese 0.1 gave some foreign files other special ids than we do now. Its exports must still open whole."""

import lzma
import pickle
import shutil
from pathlib import Path

import pytest

import bese
from tests.support import files_in, read_jsonl, read_split

FROZEN = Path(__file__).parents[1] / "fixtures"
CORPUS = FROZEN / "corpus.jsonl"
pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")


@pytest.mark.parametrize(("name", "bos"), [("json", 275), ("ranks", 1)])
def test_an_export_verifies_and_decodes(name, bos):
    folder = FROZEN / "foreign_v1" / name
    report = bese.verify(folder, CORPUS, strict=True)
    assert (report.ok, report.lossless) == (True, True)
    tokenizer = pickle.loads(pickle.dumps(bese.load(next(folder.glob("tokenizer*")))))
    assert tokenizer.bos_id == bos
    assert tokenizer.decode(read_split(folder, "train")) == "".join(read_jsonl(CORPUS)[1:])


def test_the_original_file_has_its_own_bos_now_but_still_fits_its_export(tmp_path):
    folder = shutil.copytree(FROZEN / "foreign_v1/json", tmp_path / "shards")
    original = Path(shutil.copy(folder / "tokenizer.json", tmp_path))
    tokenizer = bese.load(original)
    assert (tokenizer.bos_id, tokenizer.vocab_size) == (tokenizer.special_tokens["[CLS]"], 275)
    assert bese.verify(folder, CORPUS, tokenizer=original).ok
    bese.export(CORPUS, original, folder, val_docs=1)
    assert files_in(folder) == files_in(FROZEN / "foreign_v1/json")

    bese.export(CORPUS, original, tmp_path / "new")
    assert bese.load(tmp_path / "new/tokenizer.json").bos_id == tokenizer.bos_id


def test_r50k_keeps_its_legacy_ids_under_the_name_that_its_copy_had(test_data, tmp_path):
    content = lzma.decompress((test_data / "tokenizers/r50k_base.tiktoken.xz").read_bytes())
    (original := tmp_path / "r50k_base.tiktoken").write_bytes(content)
    (copy := tmp_path / "tokenizer.split-gpt2.tiktoken").write_bytes(content)
    first = pickle.loads(pickle.dumps(bese.load(copy)))
    assert (first.bos_id, first.vocab_size) == (50257, 50260)
    bese.export(CORPUS, first, tmp_path / "shards")
    assert bese.verify(tmp_path / "shards", CORPUS, tokenizer=original).ok
    assert pickle.loads(pickle.dumps(bese.load(original, split="gpt2"))).bos_id == 50256
