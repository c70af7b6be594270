"""What `train`, `export` and `verify` take from Python."""

import collections
import gzip
import io
import json

import datasets
import pandas
import pyarrow
import pyarrow.dataset
import pytest

import bese
from tests.support import files_in, prose, read_corpus, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")
DOCUMENTS = prose(30)
EXPECTED = [text.encode() for text in DOCUMENTS]
COLUMNS = {"id": list(range(30)), "text": DOCUMENTS}
TABLES = {
    "frame": lambda: pandas.DataFrame(COLUMNS | {"mixed": [1, "a", None] * 10}),
    "frame of objects": lambda: pandas.DataFrame({0: range(30), "Text": DOCUMENTS}, dtype=object),
    "frame of categories": lambda: pandas.DataFrame(COLUMNS, index=range(30, 0, -1)).astype("category"),
    "frames": lambda: (pandas.DataFrame(COLUMNS)[first : first + 10] for first in (0, 10, 20)),
    "series": lambda: pandas.Series(DOCUMENTS),
    "table": lambda: pyarrow.table(COLUMNS),
    "column": lambda: pyarrow.chunked_array([DOCUMENTS[:7], DOCUMENTS[7:]]),
    "reader": lambda: pyarrow.table(COLUMNS).to_reader(7),
    "arrow dataset": lambda: pyarrow.dataset.dataset(pyarrow.table(COLUMNS)),
    "dataset": lambda: datasets.Dataset.from_dict(COLUMNS),
    "reordered dataset": lambda: datasets.Dataset.from_dict({"text": DOCUMENTS[::-1]}).select(
        range(29, -1, -1)
    ),
    "transformed dataset": lambda: datasets.Dataset.from_dict({"id": COLUMNS["id"]}).with_transform(
        lambda rows: {"text": [DOCUMENTS[number] for number in rows["id"]]}
    ),
    "dataset column": lambda: datasets.Dataset.from_dict(COLUMNS)["text"],
    "streamed dataset": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
    "records": lambda: [{"text": text} for text in DOCUMENTS],
    "unique keys": lambda: dict.fromkeys(DOCUMENTS).keys(),
    "counted keys": lambda: collections.Counter(DOCUMENTS).keys(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_read_by_its_text_column(kind):
    assert read_corpus(TABLES[kind]()) == EXPECTED


def test_train_export_and_verify_take_a_table(tokenizer, tmp_path):
    frame, read = pandas.DataFrame({"body": DOCUMENTS}), bese.ReadOptions(text_field="body")
    trained = bese.train(frame, 280, val_docs=None, max_bytes=5000, read=read)
    assert trained.file_content == bese.train(DOCUMENTS, 280, val_docs=None, max_bytes=5000).file_content
    bese.export(frame, tokenizer, tmp_path / "frame", 3, read=read)
    bese.export(DOCUMENTS, tokenizer, tmp_path / "list", 3, read=read)
    assert files_in(tmp_path / "frame") == files_in(tmp_path / "list")
    assert bese.verify(tmp_path / "frame", frame).ok


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pandas.DataFrame({"body": ["a"]}), "is missing; the columns are 'body'.*text_field"),
        (lambda: pandas.DataFrame({"text": ["a", None]}), "row 2.*null"),
        (lambda: pandas.DataFrame({"text": ["a", 1]}), "not all text"),
        (lambda: pandas.DataFrame({"text": [1]}), "holds int64"),
        (lambda: pandas.DataFrame(COLUMNS).columns, "names 'id', 'text', not texts"),
        (lambda: COLUMNS, "names 'id', 'text', not texts"),
        (lambda: COLUMNS.keys(), "names 'id', 'text', not texts"),
        (lambda: collections.UserDict(COLUMNS).keys(), "names 'id', 'text', not texts"),
        (lambda: datasets.DatasetDict(train=TABLES["dataset"]()), r"data\['train'\]"),
        (lambda: [{"text": "a"}, {"body": "b"}], 'record 2: "text" is missing'),
        (lambda: 5, "not int"),
    ],
)
def test_what_holds_no_texts_is_refused(make, cause):
    with pytest.raises(bese.InputError, match=cause):
        read_corpus(make())


@pytest.mark.parametrize(
    "corpus",
    [
        *(
            "*.jsonl",
            "data/*",
            "data/c.jsnol",
            "c.jsnol",
            "~/corpus",
            "My Data/part one.txt",
            "-",
        ),
        *("https://example.com/c.jsonl?a=b", "s3://bucket/data", "part-*", "owner/dataset"),
        ["a.parquet", "b.parquet"],
        ["a.txt\n", "b.txt\n"],
        ['{"id": 1, "text": "a"}\n', '{"id": 2, "text": "b"}\n'],
        '[\n {\n  "text": "a"}]',
        "id,text\n1,a\n",
        list(COLUMNS),
    ],
    ids=ascii,
)
def test_a_str_that_may_be_a_slip_is_refused_but_its_bytes_are_text(corpus):
    with pytest.raises(bese.InputError, match=r"pathlib.Path|bese.Location|pass the table"):
        read_corpus(corpus)
    texts = [text.encode() for text in ([corpus] if isinstance(corpus, str) else corpus)]
    assert read_corpus(texts) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["low lower lowest"],
        ["abab"],
        ["Hello."],
        ["What? Open notes.txt or see https://example.com/a"],
        ["You will find all that in notes.txt"],
        ["Some prose.", "and/or", "example.com"],
        ["one", "two"],
        ["Some prose.", "data/c.jsonl"],
        ["0/0"],
    ],
    ids=ascii,
)
def test_prose_stays_text(texts):
    assert read_corpus(texts) == [text.encode() for text in texts]


def test_an_open_file_gives_its_lines_only_if_it_is_plain_text(tmp_path):
    jsonl = write_jsonl(tmp_path / "c.jsonl", DOCUMENTS)
    packed = tmp_path / "c.gz"
    packed.write_bytes(gzip.compress(jsonl.read_bytes()))
    for opened in (
        jsonl.open(),
        jsonl.open("rb"),
        gzip.open(packed, "rt"),  # noqa: SIM115
        packed.open("rb"),
        packed.open(),
        io.StringIO("\ufeff" + jsonl.read_text()),
        io.StringIO("id,text\n1,a\n"),
    ):
        with opened, pytest.raises(bese.InputError, match=r"pathlib\.Path"):
            read_corpus(opened)
    (tmp_path / "a.txt").write_text("one line\nanother\n")
    with (tmp_path / "a.txt").open() as opened:
        assert read_corpus(opened) == [b"one line\n", b"another\n"]


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    folder = tmp_path / "saved"
    TABLES["dataset"]().save_to_disk(folder, num_shards=2)
    TABLES["dataset"]().save_to_disk(folder, num_shards=3)
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert len(list(folder.glob("*.arrow"))) == 6
    assert read_corpus(folder) == read_corpus(folder / "*") == EXPECTED
    assert read_corpus(sorted(folder.iterdir())) == EXPECTED  # A shell expands the glob like this.
    (folder / json.loads((folder / "state.json").read_text())["_data_files"][1]["filename"]).unlink()
    with pytest.raises(bese.InputError, match=r"lists data-00001-of-00003\.arrow, which is not there"):
        read_corpus(folder)


def test_a_saved_dataset_with_splits_lists_them_all(tmp_path):
    held_out = datasets.Dataset.from_dict({"text": ["held out"]})
    datasets.DatasetDict(train=TABLES["dataset"](), test=held_out).save_to_disk(tmp_path)
    assert read_corpus(tmp_path) == [b"held out", *EXPECTED]
    assert read_corpus(tmp_path / "train") == EXPECTED
    assert read_corpus(tmp_path / "test") == [b"held out"]


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(bese.InputError, match=r"read is .*Give a bese\.ReadOptions"):
        bese.train("some text", read={"text_field": "body"})
    with pytest.raises(bese.InputError, match="Location's name is None"):
        bese.Location(None)
