import bz2
import functools
import gzip
import io
import json
import lzma
import pickle
import random
import warnings
import zipfile
from unittest import mock

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import bese
from bese.corpus.readers import json_array
from tests.support import prose, read_corpus, run_bese

DOCUMENTS = ["", *prose(3000)]
EXPECTED = [text.encode() for text in DOCUMENTS]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
ARRAY = json.dumps(RECORDS, indent=1, ensure_ascii=False).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def parquet(column=DOCUMENTS, **options):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(column)), "text": column}), content, **options)
    return content.getvalue()


def arrow(column=DOCUMENTS, name="text", **options):
    content, table = io.BytesIO(), pyarrow.table({"id": range(len(column)), name: column})
    with pyarrow.ipc.new_stream(
        content, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table, max_chunksize=1000)
    return content.getvalue()


def feather(column=DOCUMENTS, **options):
    content, table = io.BytesIO(), pyarrow.table({"id": range(len(column)), "text": column})
    with warnings.catch_warnings(action="ignore"):  # pyarrow deprecates the writer.
        pyarrow.feather.write_feather(table, content, **options)
    return content.getvalue()


def xz(content):
    return lzma.compress(content, preset=0)


def with_long_window(frame, log):
    """The same frame, declaring the window of `zstd --long=log`."""
    assert frame[4] == 0x80  # so the next byte is the window
    return frame[:5] + bytes([log - 10 << 3]) + frame[6:]


FILES = {
    "a.jsonl": lambda: JSONL,
    "MY DATA [1].JSONL": lambda: JSONL,
    "no suffix": lambda: JSONL,
    "lines.json.gz": lambda: gzip.compress(JSONL, 1),
    "members.jsonl.gz": lambda: gzip.compress(JSONL[:999], 1) + gzip.compress(JSONL[999:], 1),
    "frames.jsonl.zst": lambda: zstd(JSONL[:999]) + zstd(JSONL[999:]),
    "long.jsonl.zst": lambda: with_long_window(zstd(JSONL), 27),
    "longest.jsonl.zst": lambda: with_long_window(zstd(JSONL), 31),
    "a.jsonl.xz": lambda: xz(JSONL),
    "padded streams.jsonl.xz": lambda: xz(JSONL[:999]) + bytes(8) + xz(JSONL[999:]) + bytes(4),
    "a.jsonl.bz2": lambda: bz2.compress(JSONL[:999], 9) + bz2.compress(JSONL[999:], 1),
    "empty stream.jsonl.bz2": lambda: b"".join(map(bz2.compress, [b"", JSONL[:999], b"", JSONL[999:], b""])),
    "padded.jsonl.gz": lambda: gzip.compress(b"") + gzip.compress(JSONL, 1) + bytes(200_000),
    "padded.jsonl.zst": lambda: zstd(b"") + zstd(JSONL) + bytes(512),
    "empty frame.jsonl.lz4": lambda: b"".join(pyarrow.compress(part, "lz4") for part in (b"", JSONL, b"")),
    "array.jsonl": lambda: json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode(),
    "old stream": lambda: arrow(use_legacy_format=True),
    "indexed.parquet": lambda: parquet(write_page_index=True, row_group_size=100),
    "a.jsonl.lz4": lambda: pyarrow.compress(JSONL, "lz4", asbytes=True),
    "twice.jsonl.zst": lambda: gzip.compress(zstd(JSONL), 1),
    "a.arrow": arrow,
    "capitals.arrow.zst": lambda: zstd(arrow(name="Text")),
    "views": lambda: arrow(pyarrow.array(DOCUMENTS, pyarrow.string_view())),
    "a.feather": feather,
    "first version.feather": lambda: feather(version=1),
    "dictionary.feather.gz": lambda: gzip.compress(feather(pyarrow.array(DOCUMENTS).dictionary_encode()), 1),
    "really zstd.jsonl.gz": lambda: zstd(JSONL),
    "really plain.jsonl.zst": lambda: JSONL,
    "really gzip.jsonl": lambda: gzip.compress(JSONL, 1),
    "array.json": lambda: ARRAY,
    "array.json.zst": lambda: zstd(b"\xef\xbb\xbf" + ARRAY),
    "utf16.json": lambda: ARRAY.decode().encode("utf-16"),
    "strings.json": lambda: json.dumps(DOCUMENTS).encode(),
    "indented.json": lambda: "".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "a.parquet": parquet,
    "groups.parquet": lambda: parquet(row_group_size=700, compression="zstd"),
    "dictionary.parquet": lambda: parquet(pyarrow.array(DOCUMENTS).dictionary_encode()),
    "a.parquet.gz": lambda: gzip.compress(parquet(), 1),
}

FILES = {name: functools.cache(make) for name, make in FILES.items()}


@pytest.mark.filterwarnings("ignore:Feather V1")
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name]())
    assert read_corpus(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    "name",
    [
        "lines.json.gz",
        "frames.jsonl.zst",
        "a.jsonl.xz",
        "a.jsonl.lz4",
        "array.json",
        "a.parquet",
        "a.arrow",
        "a.feather",
    ],
)
@pytest.mark.parametrize("missing", [1, 4, 8, 5000])
def test_a_truncated_file_is_named_even_when_skipping(tmp_path, name, missing):
    (tmp_path / name).write_bytes(FILES[name]()[:-missing])
    with pytest.raises(bese.InputError, match=name):
        read_corpus(tmp_path, on_error="skip")


def test_a_large_row_group_is_read_in_pieces(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(DOCUMENTS * 4))
    assert read_corpus(tmp_path) == EXPECTED * 4


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.parquet", parquet(["a", None, "b"]), "row 2"),
        ("a.parquet", parquet([b"a", b"\xff", b"b"]), "row 2"),
        ("a.arrow", arrow(["a", None, "b"]), "row 2"),
        ("a.feather", feather(pyarrow.array([b"a", b"\xff", b"b"]).view(pyarrow.string())), "row 2"),
        ("a.csv", b"id,text\n1,a\n2,x,y\n3,b", "line 3"),
        ("a.json", b'["a",\n{"body": "x"},\n"b"]', "line 2"),
        ("a.json", b'["a",\n"\\ud800",\n"b"]', "line 2"),
    ],
    ids=["null", "not utf-8", "null in arrow", "not utf-8 in feather", "ragged", "no field", "surrogate"],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, name, content, place):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bese.InputError, match=f"{name}, {place}"):
        read_corpus(tmp_path)
    with pytest.warns(bese.BeseWarning, match="skipped 1 "):
        assert read_corpus(tmp_path, on_error="skip") == [b"a", b"b"]


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.txt", "text")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", zipped(), "spreadsheet"),
        ("a.txt.lzma", lzma.compress(b"text", lzma.FORMAT_ALONE), "old lzma format"),
        ("a.pkl", pickle.dumps(["text"]), "pickle"),
        ("a.txt", parquet(), "a table, not text"),
        ("a.jsonl", random.Random(0).randbytes(100_000), "binary file"),
        ("a.txt", random.Random(0).randbytes(200), "binary file"),
        ("a.jsonl.gz", gzip.compress(random.Random(0).randbytes(200)), "binary file"),
        ("a.jsonl.xz", lzma.compress(JSONL[:999])[1:], "does not begin as a .xz file"),
        ("a.txt.xz", lzma.compress(b"one") + lzma.compress(b"two")[1:], "cannot read it"),
        ("a.txt.bz2", bz2.compress(b"one") + bz2.compress(b"two")[1:], "cannot read it"),
        ("a.txt.gz", gzip.compress(b"one") + bytes(9) + gzip.compress(b"two")[1:], "cannot read it"),
        ("a.txt.zst", zstd(b"one") + zstd(b"two")[1:], "cannot read it"),
        ("a.arrow", arrow(["a"]) * 2, "more follows"),
        ("a.arrow", arrow([1, 2]), "holds int64"),
        ("a.parquet", parquet([1, 2]), "holds int64.*columns are 'id', 'text'"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'["a"] ["b"]', "more follows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_says_why(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bese.InputError, match=f"{name}.*{cause}"):
        read_corpus(tmp_path / name)


@pytest.mark.filterwarnings("ignore:Feather V1")
@pytest.mark.parametrize("sizes", [(2, 2), (2, 3000), (3000, 2), (9, 0), (3000, 3000, 3000)], ids=str)
@pytest.mark.parametrize(
    "write",
    [
        parquet,
        functools.partial(parquet, write_page_index=True, compression="none"),
        feather,
        functools.partial(feather, compression="uncompressed", chunksize=100),
        functools.partial(feather, version=1),
        functools.partial(arrow, use_legacy_format=True),
    ],
)
def test_tables_that_cat_has_joined_are_refused(tmp_path, write, sizes):
    (tmp_path / "a").write_bytes(b"".join(write(pyarrow.array(DOCUMENTS[:size], "str")) for size in sizes))
    with pytest.raises(bese.InputError, match="Keep each table in a file of its own"):
        read_corpus(tmp_path / "a")


def test_a_text_may_hold_the_marks_of_joined_tables(tmp_path):
    texts = ["PAR1PAR1", "ARROW1ARROW1", "some PAR1PAR1"] * 50
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 1}
    (tmp_path / "a.parquet").write_bytes(parquet(texts, write_page_index=True, **options))
    (tmp_path / "b.arrow").write_bytes(feather(texts, compression="uncompressed"))
    assert read_corpus(tmp_path) == [text.encode() for text in texts] * 2


def test_bad_items_in_an_array_are_not_each_located(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([*range(5000), "a"]))
    place = json_array._ValueReader.place
    with (
        mock.patch.object(json_array._ValueReader, "place", autospec=True, side_effect=place) as counted,
        pytest.warns(bese.BeseWarning, match="skipped 5,000 .*a.json, line 1"),
    ):
        assert read_corpus(tmp_path, on_error="skip") == [b"a"]
    assert counted.call_count < 10


def test_a_parquet_footer_is_parsed_once(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(row_group_size=1))
    with mock.patch("pyarrow.parquet.read_metadata", wraps=pyarrow.parquet.read_metadata) as counted:
        assert read_corpus(tmp_path) == EXPECTED
    assert counted.call_count == 1


@pytest.mark.parametrize("name", ["a.jsonl", "frames.jsonl.zst", "a.parquet"])
def test_stdin(tmp_path, name):
    done = run_bese("train", "-", "--vocab-size", 300, "-o", tmp_path / "out.json", input=FILES[name]())
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.json").read_bytes() == bese.train(DOCUMENTS, 300, val_docs=None).file_content


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.zst"])
def test_a_failed_download_is_no_empty_corpus(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(bese.InputError, match=f"{name}: it is empty"):
        read_corpus(tmp_path)
