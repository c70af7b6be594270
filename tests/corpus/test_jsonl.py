import gzip
import json
from unittest import mock

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.corpus.chunks import Notes
from bese.corpus.readers import jsonl
from bese.corpus.readers.utf8 import valid_utf8_until
from bese.corpus.reading import Corpus
from bpe_fast import Batch
from tests.support import prose, read_corpus, write_jsonl

TEXTS = ["plain", "", 'a "quote" \\ /', "é 語 😀", "kept \u2028 \u0085 \0 \r\n"]
JUNK = [
    *b'"\\{}[],: \t\r\x00\x1f01-+.eEu'.decode(),
    *("null", "true", "false", "1e999", "1e-5", "-0.5", "NaN", '"text"', '"text":', '"te\\u0078t":"x",'),
    *(
        "\\ud83d",
        "\\ude00",
        "\\u00e9",
        "\\u12",
        "\\x",
        "\udcff",
        "\udce8",
        "\udced\udca0\udc80",
        "\udcc0\udc80",
    ),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "a", ""]), inner),
    max_leaves=5,
)


@st.composite
def lines(draw):
    pairs = draw(st.lists(st.tuples(st.sampled_from(["id", "tex", "texts", "text"]), values), max_size=2))
    pairs.insert(draw(st.integers(0, 2)), ("text", draw(st.text()) * draw(st.sampled_from([1, 30]))))
    ascii_only = draw(st.booleans())
    line = (
        "{" + ",".join(f'"{key}": {json.dumps(value, ensure_ascii=ascii_only)}' for key, value in pairs) + "}"
    )
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(line)))
        line = line[:at] + draw(st.sampled_from(["", *JUNK])) + line[at + draw(st.integers(0, 2)) :]
    return line.encode(errors="surrogateescape")


def standard_reading(line):
    try:
        text = orjson.loads(line)["text"]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None
    return text.encode() if isinstance(text, str) else None


@settings(max_examples=600)
@given(st.lists(lines(), min_size=1, max_size=4))
def test_the_fast_path_agrees_with_orjson(given_lines):
    notes, expected = Notes(), [standard_reading(line) for line in given_lines]
    start, options = bytearray(b"\n".join(given_lines)), bese.ReadOptions(on_error="skip")
    chunk = jsonl.LinesChunk("test", start, b"", 0, 0, 0, options)
    assert chunk.load(notes).to_list() == [text for text in expected if text is not None]
    assert notes.skipped == expected.count(None)


def test_ordinary_lines_never_leave_the_fast_path(tmp_path):
    record = {"id": [1, -2.5e-7, {"text": None}, [], {}], "ok": True, "text": "".join(TEXTS), "no": False}
    (tmp_path / "a.jsonl").write_text(
        f"{json.dumps(record)}\r\n\n{json.dumps(record, ensure_ascii=False)}", "utf-8"
    )
    with mock.patch.object(jsonl, "parse_line", side_effect=AssertionError):
        assert read_corpus(tmp_path) == [record["text"].encode()] * 2


@settings(max_examples=500)
@given(
    st.integers(0, 130),
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xf0\xf4\xf5"), max_size=4),
    st.text(),
)
def test_the_utf8_check_agrees_with_python(lead, middle, tail):
    text = b"a" * lead + bytes(middle) + tail.encode()
    data = np.concatenate([Batch.of([text]).data[: len(text)], np.full(64, 0x80, np.uint8)])
    assert (valid_utf8_until(data, 0, len(text)) == len(text)) == (
        text.decode(errors="ignore").encode() == text
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda rows: ("\ufeff" + "\r\n".join(rows) + "\r\n").encode(),
        lambda rows: ("\n \n" + "\n\n".join(rows)).encode(),
        lambda rows: "\r\n".join(rows).encode("utf-16"),
        lambda rows: b"".join(f"\ufeff{row}\n".encode() for row in rows),
        lambda rows: "\n".join('{"meta": {"text": "no"}, ' + row[1:] for row in rows).encode(),
    ],
)
@pytest.mark.parametrize("ascii_only", [True, False])
def test_an_untidy_file_gives_the_clean_documents(tmp_path, write, ascii_only):
    (tmp_path / "a.jsonl").write_bytes(
        write([json.dumps({"text": text}, ensure_ascii=ascii_only) for text in TEXTS])
    )
    assert read_corpus(tmp_path) == [text.encode() for text in TEXTS]


@pytest.mark.parametrize("chunk_bytes", [1, 2, 7, 64, 1000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_chunks_of_any_size_hold_each_line_once(tmp_path, chunk_bytes, pack):
    documents = [*TEXTS, *prose(3)]
    file = write_jsonl(tmp_path / "a.jsonl", documents)
    file.write_bytes(pack(file.read_bytes()[:-1]))
    chunks = Corpus(file).chunks(chunk_bytes)
    assert [text.decode() for chunk in chunks for text in chunk.load(Notes()).to_list()] == documents


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"body": "x", "id": 1}', "is missing; the keys are 'body', 'id'. --text-field"),
        (b'{"text": null}', "is null"),
        (b'{"text": 5}', "is a number"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'["text"]', "an array"),
        (b'{"text": "a", "score": NaN}', "no NaN or Infinity; --format json"),
        (b'{"text": "a"}\r{"text": "b"}', "CR alone"),
        (b'{"text": "a", "deep": ' + b"[" * 5000 + b"]" * 5000 + b"}", "not valid JSON"),
    ],
    ids=lambda value: repr(value)[:24],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause, pack):
    good = b'{"text": "' + b"x" * 1000 + b'"}\n'
    (tmp_path / "a.jsonl").write_bytes(pack(good * 2500 + b"\n" + line + b"\n" + good))
    with pytest.raises(bese.InputError, match=f"a.jsonl, line 2502: .*{cause}"):
        read_corpus(tmp_path)
    with pytest.warns(bese.BeseWarning, match="skipped 1 bad record"):
        assert len(read_corpus(tmp_path, on_error="skip")) == 2501


def test_another_field_and_deep_nesting(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(
        b'{"text": 1, "deep": ' + b"[" * 500 + b"]" * 500 + ', "é": "x"}'.encode()
    )
    assert read_corpus(tmp_path, text_field="é") == [b"x"]
