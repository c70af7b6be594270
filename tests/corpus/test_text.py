import re
from unittest import mock

import pytest

import bese
from bese.corpus import chunks
from bese.corpus.reading import Corpus
from bese.corpus.selection import Request, choose_splits
from tests.support import prose, read_corpus, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "book.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_bom_names_the_encoding(file, encoding):
    file.write_bytes("é 語\n\0😀".encode(encoding))
    assert read_corpus(file) == ["é 語\n\0😀".encode()]


def test_crlf_is_kept_or_converted(file):
    text = b"x" * (chunks.CHUNK_BYTES - 1) + b"\r\nb\r"
    file.write_bytes(text)
    assert read_corpus(file) == [text]
    assert read_corpus(file, newlines="lf") == [text.replace(b"\r\n", b"\n")]


def test_other_encodings_must_be_named(file):
    text = b"x" * 2_000_000 + "café!".encode("cp1252")
    file.write_bytes(text)
    with pytest.raises(bese.InputError, match=r"book.txt: at offset 2000003 .*--encoding"):
        read_corpus(file)
    assert read_corpus(file, encoding="cp1252") == [text.decode("cp1252").encode()]
    assert read_corpus(file, encoding="binary") == [text]


def test_utf16_without_a_bom_must_be_named(file):
    file.write_bytes("café words".encode("utf-16-le"))
    for encoding in "utf-8", "utf-16":
        with pytest.raises(bese.InputError, match=r"--encoding .*utf-16-le"):
            read_corpus(file, encoding=encoding)
    assert read_corpus(file, encoding="utf-16-le") == ["café words".encode()]


@pytest.mark.parametrize(
    "content",
    [
        *("plain words".encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")),
        "длинношеее животное".encode("utf-16-le"),
        b"x" * 2_000_000 + bytes(2_000_000),
    ],
    ids=len,
)
def test_text_that_is_full_of_nuls_is_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(bese.InputError, match=r"NUL bytes.*--encoding utf-16-le"):
        read_corpus(file)
    assert read_corpus(file, encoding="binary") == [content]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ('{"text": "a"}\n{"text": "b"}\n', "json"),
        ('\ufeff\n{"id" : 1, "body": "a"}\r\n', "json"),
        ('[\n {\n  "id": 1,\n  "text": "a"}]', "json"),
        ('["a", "b"]', "json"),
        ("id,text\n1,a\n", "csv"),
        ("Text\tlabel\na\t1\n", "csv"),
    ],
)
def test_records_under_the_name_of_a_text_are_refused(file, content, kind):
    file.write_bytes(content.encode())
    with pytest.raises(bese.InputError, match=f"--format {kind}.*--format txt"):
        read_corpus(file)
    assert read_corpus(file, format="txt") == [content.removeprefix("\ufeff").encode()]


def test_the_offset_of_a_bad_byte_counts_the_bom(file):
    file.write_bytes(b"\xef\xbb\xbfab\xff")
    with pytest.raises(bese.InputError, match="at offset 5 it is not UTF-8"):
        read_corpus(file)


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"\xef\xbb\xbf", b"\xff\xfe", b"PK\x03\x04", b"PAR1\x15"])
def test_binary_takes_any_bytes(file, start):
    file.write_bytes(start + bytes(range(256)))
    assert read_corpus(file, encoding="binary") == [file.read_bytes()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "gap"), [("line", "\n"), ("line", "\n\n"), ("paragraph", "\n\n"), ("paragraph", "\n \n\n")]
)
def test_lines_and_paragraphs(file, newline, unit, gap):
    documents = [f" text {number} " * 20 for number in range(6000)]
    file.write_text("\n" + gap.join(documents) + "\n", newline=newline)
    assert read_corpus(file, txt_documents=unit) == [text.encode() for text in documents]


def test_a_separator_parts_documents(file):
    documents = prose(4000)
    file.write_text("<|end|>".join(documents) + "<|end|>", "utf-8")
    assert read_corpus(file, separator="<|end|>") == [text.encode() for text in documents]


@pytest.mark.parametrize(
    ("piece", "ending"), [("one.\ntwo.\n\n", b"\n\n"), ("one line\n", b"\n"), ("語", "語".encode())]
)
@pytest.mark.parametrize("repeats", [500, 300_000])
def test_a_lone_text_is_cut_for_validation_and_keeps_every_byte(file, piece, ending, repeats):
    file.write_text(piece * repeats, "utf-8")
    corpus = Corpus(file)
    held = choose_splits(corpus, Request()).validation.texts
    sections = read_corpus(file, **corpus.options.to_record())
    assert b"".join(sections) == file.read_bytes()
    assert all(section.endswith(ending) for section in sections)
    assert 0.04 < sum(map(len, sections[:held])) / file.stat().st_size < 0.12


def test_the_default_share_is_capped_and_leaves_training_text(tmp_path):
    def share(documents):
        return choose_splits(Corpus(write_jsonl(tmp_path / "a.jsonl", documents)), Request()).validation.texts

    assert [
        share(["x" * 100] * 200),
        share(["x" * 100_000] * 300),
        share(["a" * 99, "b" * 999]),
        share(["a"]),
    ] == [10, 10, 1, 0]


def test_a_document_past_the_limit_is_refused(file):
    file.write_bytes(b"x" * 3_000_000)
    with mock.patch.object(chunks, "MAX_DOCUMENT_BYTES", 10**6):
        for kind in "txt", "jsonl":
            with pytest.raises(bese.InputError, match=re.escape("limit of 1,000,000 bytes")):
                read_corpus(file, format=kind)
