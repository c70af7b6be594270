import functools
import gzip
import http.server
import io
import json
import lzma
import threading
import zipfile

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

import bese
from tests.support import prose, read_corpus, run_bese, write_jsonl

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


def with_long_window(frame):
    """The same frame, declaring the 128 MB window of `zstd --long`."""
    assert frame[4] == 0x80  # so the next byte is the window
    return frame[:5] + bytes([17 << 3]) + frame[6:]


FILES = {
    "a.jsonl": lambda: JSONL,
    "MY DATA [1].JSONL": lambda: JSONL,
    "no suffix": lambda: JSONL,
    "lines.json.gz": lambda: gzip.compress(JSONL, 1),
    "members.jsonl.gz": lambda: gzip.compress(JSONL[:999], 1) + gzip.compress(JSONL[999:], 1),
    "frames.jsonl.zst": lambda: zstd(JSONL[:999]) + zstd(JSONL[999:]),
    "long.jsonl.zst": lambda: with_long_window(zstd(JSONL)),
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


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name]())
    assert read_corpus(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("name", ["lines.json.gz", "frames.jsonl.zst", "array.json", "a.parquet"])
@pytest.mark.parametrize("missing", [1, 5000])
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
        ("a.json", b'["a",\n{"body": "x"},\n"b"]', "line 2"),
        ("a.json", b'["a",\n"\\ud800",\n"b"]', "line 2"),
    ],
    ids=["null", "not utf-8", "no field", "surrogate"],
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
        ("a.txt.xz", lzma.compress(b"text"), "xz"),
        ("a.csv", b"id,text\n1,a\n", "tables"),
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


def test_folders_and_globs_are_read_in_name_order(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name in "c.txt", "a.txt", "b/a.TXT", ".hidden.txt", "README.md":
        (tmp_path / name).write_text(name)
    write_jsonl(tmp_path / "b/b.jsonl", ["x", "y"])
    (tmp_path / "b/loop").symlink_to(tmp_path)
    with caplog.at_level("INFO"):
        assert read_corpus(tmp_path) == [b"a.txt", b"b/a.TXT", b"x", b"y", b"c.txt"]
    assert "README.md" in caplog.text
    assert read_corpus([tmp_path / "*.txt", "text", tmp_path / "README.md"]) == [
        b"a.txt",
        b"c.txt",
        b"text",
        b"README.md",
    ]
    with pytest.raises(bese.InputError, match="no such file"):
        read_corpus([tmp_path, tmp_path / "*.jsonl"])


@pytest.mark.parametrize("name", ["a.jsonl", "frames.jsonl.zst", "a.parquet"])
def test_stdin(tmp_path, name):
    done = run_bese("train", "-", "--vocab-size", 300, "-o", tmp_path / "out.json", input=FILES[name]())
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.json").read_bytes() == bese.train(DOCUMENTS, 300, val_docs=None).file_content


@pytest.mark.parametrize(
    "url", ["memory://bucket/data", "memory://bucket/data/", "memory://bucket/*/*", "file://{}"]
)
def test_fsspec_folders_and_globs(tmp_path, url):
    for name in "a.jsonl", "groups.parquet", "members.jsonl.gz":
        fsspec.filesystem("memory").pipe(f"/bucket/data/{name}", FILES[name]())
        (tmp_path / name).write_bytes(FILES[name]())
    assert read_corpus(bese.Location(url.format(tmp_path))) == EXPECTED * 3


def test_a_web_server_that_ignores_ranges(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in "a.jsonl", "a.parquet", "lines.json.gz":
            (tmp_path / name).write_bytes(FILES[name]())
            assert read_corpus(bese.Location(f"http://127.0.0.1:{server.server_port}/{name}")) == EXPECTED
        with pytest.raises(bese.InputError, match=r"gone.jsonl.*no such file"):
            read_corpus(bese.Location(f"http://127.0.0.1:{server.server_port}/gone.jsonl"))
        server.shutdown()


@pytest.mark.parametrize("name", ["{}", "{}/*", "{}/**", "file://{}", "file://{}/*"])
def test_our_own_files_are_passed_over_but_not_the_text_beside_them(tokenizer, tmp_path, name):
    bese.export("other text", tokenizer, tmp_path / "sub")
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    write_jsonl(tmp_path / "sub/b.jsonl", ["b"])
    if "://" not in name:
        tokenizer.save(tmp_path / "trained.json")
    assert read_corpus(bese.Location(name.format(tmp_path))) == [b"a", b"b"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.zst"])
def test_a_failed_download_is_no_empty_corpus(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(bese.InputError, match=f"{name}: it is empty"):
        read_corpus(tmp_path)
