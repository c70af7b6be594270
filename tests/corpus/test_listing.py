"""Which files of a folder or a glob are read."""

import gzip
import lzma
import os
import shutil

import pyarrow.parquet
import pytest
from click.testing import CliRunner

import bese
from bese.cli.main import cli
from tests.support import prose, read_corpus, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")
DOCUMENTS = prose(50)
EXPECTED = [text.encode() for text in DOCUMENTS]


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)


def test_folders_and_globs_are_read_in_name_order(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name in "c.txt", "a.txt", "b/a.TXT", ".hidden.txt", "README.md":
        (tmp_path / name).write_text(name)
    write_jsonl(tmp_path / "b/b.jsonl", ["x", "y"])
    (tmp_path / "b/loop").symlink_to(tmp_path)
    with caplog.at_level("INFO"):
        assert read_corpus(tmp_path) == [b"a.txt", b"b/a.TXT", b"x", b"y", b"c.txt"]
    assert "README.md" in caplog.text
    assert read_corpus([tmp_path / "*.txt", "text", tmp_path / "b"])[:3] == [b"a.txt", b"c.txt", b"text"]
    with pytest.raises(bese.InputError, match="no such file"):
        read_corpus([tmp_path, tmp_path / "*.jsonl"])


@pytest.mark.parametrize("name", ["{}", "{}/*", "{}/**", "file://{}", "file://{}/*"])
def test_our_own_files_are_passed_over_but_not_the_text_beside_them(tokenizer, tmp_path, name):
    bese.export("other text", tokenizer, tmp_path / "sub")
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    write_jsonl(tmp_path / "sub/b.jsonl", ["b"])
    if "://" not in name:
        tokenizer.save(tmp_path / "trained.json")
    assert read_corpus(bese.Location(name.format(tmp_path))) == [b"a", b"b"]


COPIES = {
    "a.jsonl.gz": lambda file, copy: copy.write_bytes(gzip.compress(file.read_bytes())),
    "a.JSONL.xz": lambda file, copy: copy.write_bytes(lzma.compress(file.read_bytes())),
    "a.parquet": lambda file, copy: pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), copy),
    "link.jsonl": lambda file, copy: copy.symlink_to(file),
    "hard.jsonl": os.link,
    "b (1).json": shutil.copy,
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("source", ["", "*", "**"])
def test_a_copy_is_read_once(file, name, source, caplog):
    COPIES[name](file, file.with_name(name))
    with caplog.at_level("INFO"):
        assert read_corpus(file.parent / source) == EXPECTED
    assert "already has" in caplog.text and name in caplog.text


@pytest.mark.parametrize("names", [("*.jsonl", "a*"), ("", "a.jsonl"), ("a.jsonl", ""), ("", "")])
def test_sources_that_overlap_give_each_file_once(file, names):
    assert read_corpus([file.parent / name for name in names]) == EXPECTED


def test_a_file_named_twice_is_read_twice_with_a_warning(file):
    with pytest.warns(bese.BeseWarning, match="again, as named: .*a.jsonl"):
        assert read_corpus([file, file]) == EXPECTED * 2


def test_files_of_one_size_are_told_apart_by_all_their_documents(tmp_path):
    endings = ["ab", "ba", "ab", "cc", "ba", "cc", "dd"]
    for number, ending in enumerate(endings):
        write_jsonl(tmp_path / f"{number}.jsonl", [*DOCUMENTS, ending])
    write_jsonl(tmp_path / "8.jsonl", ["a", "bc"])
    write_jsonl(tmp_path / "9.jsonl", ["ab", "c"])
    kept = [text for ending in (b"ab", b"ba", b"cc", b"dd") for text in (*EXPECTED, ending)]
    assert read_corpus(tmp_path) == [*kept, b"a", b"bc", b"ab", b"c"]


def test_small_texts_are_documents_and_may_be_equal(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("same")
    assert read_corpus(tmp_path) == [b"same"] * 2


def test_what_a_shell_makes_of_a_star_gives_the_folders_documents(file, tokenizer):
    for name in "README.md", "LICENSE", "dataset_info.json":
        file.with_name(name).write_text(f"About {name}")
    tokenizer.save(file.with_name("trained.json"))
    COPIES["a.jsonl.gz"](file, file.with_name("a.jsonl.gz"))
    assert read_corpus(sorted(file.parent.iterdir())) == EXPECTED
    (file.parent / "data").mkdir()
    file.rename(file.parent / "data/a.jsonl")
    assert read_corpus([file.with_name("README.md"), file.parent / "data"]) == EXPECTED


def test_the_script_that_made_a_corpus_is_no_part_of_it_but_code_may_be_a_corpus(file):
    file.with_name("get.sh").write_text("wget")
    assert read_corpus(sorted(file.parent.iterdir())) == read_corpus(file.with_name("*")) == EXPECTED
    file.with_name("main.py").write_text(code := "pass\n" * file.stat().st_size)
    assert read_corpus(file.with_name("*")) == [*EXPECTED, b"wget", code.encode()]


@pytest.mark.filterwarnings("ignore:reading the same documents")
def test_an_older_export_keeps_the_files_that_it_had(file):
    file.with_name("README.md").write_text("about")
    for name in "a.jsonl.gz", "b (1).json":
        COPIES[name](file, file.with_name(name))
    assert read_corpus(file.parent, legacy=True) == EXPECTED * 2
    assert read_corpus(sorted(file.parent.iterdir()), legacy=True) == [b"about", *EXPECTED * 3]


@pytest.mark.parametrize("flags", ["--newlines lf", "--txt-documents line", "--separator x"])
def test_a_flag_that_applies_to_no_file_is_refused(file, flags):
    result = CliRunner().invoke(
        cli, ["train", str(file), "-o", str(file.with_name("t.json")), *flags.split()]
    )
    assert result.exit_code == 2 and f"{flags.split()[0]} does not apply to jsonl" in result.stderr


def test_different_files_with_like_names_are_all_kept(file):
    names = ["_a.jsonl", "a.json", "a.ndjson", "license_cases.jsonl", "readme.jsonl", "state.json"]
    for name in names:
        write_jsonl(file.with_name(name), [name])
    assert sorted(read_corpus(file.parent)) == sorted(EXPECTED + [name.encode() for name in names])


@pytest.mark.parametrize("source", ["", "*"])
@pytest.mark.parametrize(
    "name",
    [
        "README.txt",
        "readme.zh-CN.txt",
        "00 dataset_README (1).txt",
        "AUTHORS.txt",
        "LICENSE.TXT",
        "md5sums.txt",
        "dataset_info.json",
        "sizes.csv",
        "_temporary/0/a.jsonl",
    ],
)
def test_paperwork_is_left_out_with_a_notice(file, name, source, caplog):
    (file.parent / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, file.parent / name)
    with caplog.at_level("INFO"):
        assert read_corpus(file.parent / source) == EXPECTED
    assert name in caplog.text


def test_paperwork_is_read_when_it_is_asked_for(tmp_path):
    (tmp_path / "README.txt").write_text("read me")
    assert read_corpus(tmp_path) == read_corpus(tmp_path / "README.txt") == [b"read me"]
    (tmp_path / "code.py").write_text("pass")
    assert read_corpus(tmp_path, format="txt") == [b"read me", b"pass"]


def test_a_table_beside_other_files_is_read_if_it_has_the_column(file):
    file.with_name("b.csv").write_text("id,text\n1,more\n")
    assert read_corpus(file.parent) == [*EXPECTED, b"more"]
    assert read_corpus(file.parent, format="jsonl") == EXPECTED


@pytest.mark.parametrize("source", ["", "**", "**/*.jsonl"])
def test_a_web_of_links_is_walked_once(tmp_path, source, recwarn):
    for depth in range(30):
        (tmp_path / f"{depth:02}").mkdir()
        for name in "ab":
            (tmp_path / f"{depth:02}" / name).symlink_to(tmp_path / f"{(depth + 1) % 30:02}")
    write_jsonl(tmp_path / "29/a.jsonl", DOCUMENTS)
    assert read_corpus(tmp_path / source) == EXPECTED


def test_two_stars_after_a_folder_mean_the_folder(file, caplog):
    file.with_name("notes.md").write_text("left out")
    file.with_name("notes.txt").write_text("read")
    with caplog.at_level("INFO"):
        assert read_corpus(file.parent / "**") == [*EXPECTED, b"read"]
    assert "reading as text: " in caplog.text
