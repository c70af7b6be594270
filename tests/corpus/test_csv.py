import csv
import io

import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bese
from bese.corpus.chunks import CHUNK_BYTES
from tests.support import read_corpus

pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")
TEXTS = [
    "plain",
    " spaced ",
    'a "quote"',
    "a, b; c\td | e",
    "two\nlines\r\n",
    "é 語 \u2028 \0",
    "",
    "NA",
    "007",
]
EXPECTED = [text.encode() for text in TEXTS]


def table(rows, **dialect):
    content = io.StringIO()
    csv.writer(content, **dialect).writerows(rows)
    return content.getvalue()


def numbered(texts=TEXTS, header=("id", "text"), **dialect):
    return table([header, *enumerate(texts)], **dialect)


@pytest.mark.parametrize(
    "content",
    [
        *(numbered(delimiter=separator) for separator in ",;\t|"),
        numbered(quoting=csv.QUOTE_ALL, lineterminator="\n"),
        numbered(quoting=csv.QUOTE_ALL, lineterminator="\r"),
        numbered(header=("ID", " TEXT ")),
        numbered(header=("", "Text")),
        numbered(header=("Text", "text")),
        numbered(header=("a,b,c", "text"), delimiter=";"),
        "\ufeff" + numbered().rstrip(),
        "sep=;\r\n" + numbered(delimiter=";"),
        "\n,\n" + numbered().replace("\r\n3,", "\r\n\r\n,\r\n3,") + ",,\r\n",
        table([("id", "text", "", ""), *((number, text, "", "") for number, text in enumerate(TEXTS))]),
        numbered(header=("row\nnumber", "text")),
        numbered(header=("a;\r\n\r\nb", "text\n"), delimiter="|"),
        numbered(TEXTS[:2]) + numbered(TEXTS[2:]),
        "".join("\ufeff" + numbered(part, quoting=csv.QUOTE_ALL) for part in (TEXTS[:2], TEXTS[2:])),
        "id, text\n" + "".join(f"1, {table([[text]], quoting=csv.QUOTE_ALL)}" for text in TEXTS),
        table([["text"], *([text] for text in TEXTS)], delimiter=";").replace(
            '"a, b; c\td | e"', "a, b; c\td | e"
        ),
    ],
    ids=lambda content: ascii(content[:20]),
)
@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
def test_each_way_to_save_a_table_gives_the_same_documents(tmp_path, content, name):
    (tmp_path / name).write_bytes(content.encode())
    assert read_corpus(tmp_path / name) == EXPECTED


@given(st.lists(st.text('ab ,;"\t\r\n|é'), max_size=6), st.sampled_from(",;\t|"))
def test_what_pyarrow_writes_is_read_back(tmp_path_factory, texts, separator):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    columns = {"text": pyarrow.array(texts, "string"), "id": range(len(texts))}
    pyarrow.csv.write_csv(pyarrow.table(columns), file, pyarrow.csv.WriteOptions(delimiter=separator))
    assert read_corpus(file) == [text.encode() for text in texts]


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (
            "My corpus\nExported,2024\n\n" + table([("a", "b", "text"), *((1, 2, text) for text in TEXTS)]),
            "line 4",
        ),
        ("My corpus,\n" + numbered(), "title 'My corpus,'"),
        (
            "Facts,,Words,\n" + table([("a", "b", "text", "c"), *((1, 2, text, 3) for text in TEXTS)]),
            "line 2",
        ),
        (numbered(), "line 10: an empty cell"),
    ],
    ids=["titles", "padded title", "two headers", "empty cell"],
)
def test_a_title_or_an_empty_cell_gets_a_notice(tmp_path, content, notice, caplog):
    (tmp_path / "a.csv").write_bytes(content.encode())
    with caplog.at_level("INFO"):
        assert read_corpus(tmp_path) == EXPECTED
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "id,kind,body\n1,text,hello\n",
            "not in its header; the columns are 'id', 'kind', 'body'. --text-field",
        ),
        (",kind,body\n0,text,hello\n", "not in its header"),
        ("id,text\n1,a\ntext,id\nb,2\n", "line 3: a second header has the columns in another order"),
        ("id, text\n1,a\n2, b\n", "padding or text"),
        ("\0".join("id,text\n1,a\n"), "--encoding utf-16-le"),
        ("text,text\na,b\n", "2 columns are named"),
        ("Text\nid,text\n1,a\n", "line 1 and line 2 could each be the header"),
        ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: the row has 3 cells"),
        ("text,id\nfirst half\nsecond half,1\n", "line 2: the row has 1 cell"),
        ('id,text\n1,a\n2,"cut sh', "line 3: the quotes"),
        ('id\ttext\n1\t"Yes," he said\n', "line 2: the quotes.*--format tsv-unquoted"),
        ("id,text\n1,caf\udce9\n", "offset 13 it is not UTF-8.*--encoding"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, content, cause):
    (tmp_path / "a.csv").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(bese.InputError, match=f"a.csv.*{cause}"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("first", ['1,"a, b"', '1, "a, b"', '"1,2", "a, b"', '"1\n", "a, b"'])
def test_padding_is_taken_off_whatever_the_first_row_quotes(tmp_path, first):
    (tmp_path / "a.csv").write_text(f'id, text\n{first}\n2, c\n3, " d"\n')
    assert read_corpus(tmp_path) == [b"a, b", b"c", b" d"]


@pytest.mark.parametrize("row", ["{1}", "{0}\t{1}", "{1}\t{0}"])
@pytest.mark.parametrize("texts", [['"A title"', "b"], ['"It opens', "goes on", 'and closes"']])
def test_quotes_in_tsv_that_may_be_text_are_refused(tmp_path, row, texts):
    (tmp_path / "a.tsv").write_text("\n".join(row.format("id", text) for text in ["text", *texts]))
    with pytest.raises(bese.InputError, match=r"line 2: the quotes .*--format tsv-unquoted"):
        read_corpus(tmp_path, on_error="skip")
    assert read_corpus(tmp_path, format="tsv-unquoted") == [text.encode() for text in texts]


def test_quotes_in_another_column_swallow_no_row(tmp_path):
    (tmp_path / "a.tsv").write_text('title\ttext\n"Open\ta\nclose"\tb\n')
    with pytest.raises(bese.InputError, match="--format tsv-unquoted"):
        read_corpus(tmp_path)
    assert read_corpus(tmp_path, format="tsv-quoted") == [b"b"]


def test_a_stray_quote_in_a_tsv_of_one_column(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"Yes," he said\n')
    with pytest.raises(bese.InputError, match=r"a line break expected.*--format tsv-unquoted"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("others", [[], [""]])
def test_a_text_of_white_space_is_a_document_if_it_is_quoted(tmp_path, others):
    texts = ["a", "\n", " \n", " ", "unit\x1fseparator"]
    rows = [["text", *(["url"] if others else [])], *([text, *others] for text in texts)]
    (tmp_path / "a.csv").write_text(table(rows, quoting=csv.QUOTE_ALL), newline="")
    assert read_corpus(tmp_path) == [text.encode() for text in texts]
    (tmp_path / "a.csv").write_text(table(rows), newline="")
    assert read_corpus(tmp_path) == [text.encode() for text in texts if text != " "]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_csv_file_is_not_called_a_damaged_table_of_another_format(tmp_path, kind):
    (tmp_path / "a.csv").write_text(numbered())
    with pytest.raises(bese.InputError, match=f"does not begin as {kind.title()} files do"):
        read_corpus(tmp_path / "a.csv", format=kind)


def test_the_reader_flags_apply(tmp_path):
    file = tmp_path / "table"
    file.write_bytes(b'id\tBody\n1\t"caf\xe9" he said\n')
    options = {"format": "tsv-unquoted", "text_field": "body"}
    assert read_corpus(file, encoding="cp1252", **options) == ['"café" he said'.encode()]
    assert read_corpus(file, encoding="binary", **options) == [b'"caf\xe9" he said']
    file.write_text(numbered(["a\r\nb"]), "utf-16", newline="")
    assert read_corpus(file, format="csv", newlines="lf") == [b"a\nb"]
    with pytest.raises(bese.InputError, match="--format csv"):
        read_corpus(file, newlines="lf")


@pytest.mark.parametrize("shift", range(3))
def test_a_long_cell_with_a_line_end_at_the_edge_of_a_block(tmp_path, shift):
    texts = ["x" * (CHUNK_BYTES - 14 + shift) + "\r\n" + "y" * CHUNK_BYTES, "z"]
    (tmp_path / "a.csv").write_bytes(numbered(texts).encode())
    assert read_corpus(tmp_path) == [text.encode() for text in texts]
    assert read_corpus(tmp_path, newlines="lf") == [text.replace("\r", "").encode() for text in texts]
