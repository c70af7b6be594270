"""A corpus that changes while it is read gives an error."""

import gzip
import os
import pickle
from unittest import mock

import pyarrow.parquet
import pytest

import bese
from bese.corpus.chunks import Notes
from bese.corpus.reading import Corpus
from bese.corpus.workers import start_workers
from bese.storage import local
from tests.support import prose, read_corpus

OLD = [f"old {text}" for text in prose(800)]
NEW = [f"new {text[4:]}" for text in OLD]


def save(path, texts):
    """The two versions have one size in every format."""
    lines = "".join(f'{{"text": "{text.replace(chr(10), "~")}"}}\n' for text in texts).encode()
    if path.suffix == ".parquet":
        table = pyarrow.table({"text": [text.replace("\n", "~") for text in texts]})
        pyarrow.parquet.write_table(table, path, row_group_size=50, compression="none")
    else:
        path.write_bytes(gzip.compress(lines, 0) if path.suffix == ".gz" else lines)


def replace(path):
    save(path.with_stem("new"), NEW)
    os.utime(path.with_stem("new"), ns=(0, path.stat().st_mtime_ns))
    path.with_stem("new").replace(path)


def overwrite_and_restore_the_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The system's clock may not have ticked yet.
        save(path, NEW)
        os.utime(path, ns=(0, before.st_mtime_ns))


def append(path):
    with path.open("ab") as stream:
        stream.write(b'{"text": "more"}\n')


@pytest.fixture(params=["c.jsonl", "c.gz", "c.parquet"])
def file(request, tmp_path):
    (tmp_path / "data").mkdir()
    save(tmp_path / "data" / request.param, OLD)
    return tmp_path / "data" / request.param


def read_around(change, file, between_passes):
    corpus = Corpus(file)
    if between_passes:
        [chunk.load(Notes()) for chunk in corpus.chunks()]
    with start_workers(1) as workers, corpus.start_pass(workers, None, corpus.chunks(60_000)) as reading:
        for number, _ in enumerate(reading.map(len)):
            if number == (0 if between_passes else 1):
                change(file)
            if number == 2:
                break  # A token budget ends a pass like this.


@pytest.mark.parametrize("between_passes", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (overwrite_and_restore_the_time, "changed"),
        (append, "changed"),
        (lambda path: os.truncate(path, 99), "changed"),
        (replace, "changed"),
        (os.unlink, "was moved or removed"),
        (lambda path: path.parent.rename(path.parent.with_name("moved")), "was moved or removed"),
    ],
)
def test_a_file_that_changes_is_refused(file, change, cause, between_passes):
    read_around(lambda _: None, file, between_passes)
    with pytest.raises(bese.InputError, match=f"{file.name}: it {cause} while it was being read"):
        read_around(change, file, between_passes)


def test_a_worker_on_another_host_may_have_its_own_copy(tmp_path):
    save(file := tmp_path / "c.jsonl", OLD)
    corpus = Corpus(file)
    chunk = pickle.loads(pickle.dumps(next(corpus.chunks())))
    save(file.with_stem("copy"), OLD)
    os.utime(file.with_stem("copy"), (1, 1))
    file.with_stem("copy").replace(file)
    with mock.patch.object(local, "THIS_HOST", "another"):
        assert chunk.load(Notes()).texts == len(OLD)
    with pytest.raises(bese.InputError, match="it changed"):
        chunk.load(Notes())
    with pytest.raises(bese.InputError, match="it changed"):  # The client does notice, after the pass.
        corpus.sources[0].parts[0].confirm_unchanged({})


def test_a_chunk_holds_no_file_open(tmp_path):
    for number in range(300):
        save(tmp_path / f"{number}.jsonl", [f"text {number}"])
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    chunks = list(Corpus(tmp_path).chunks())
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
    assert len(chunks) == len(read_corpus(tmp_path)) == 300


def test_a_file_on_stdin_is_watched_too(tmp_path, tokenizer, monkeypatch):
    def corpus():
        yield bese.Location("-")
        append(file)

    save(file := tmp_path / "c.jsonl", OLD[:9])
    with file.open() as stdin, pytest.raises(bese.InputError, match="stdin: it changed"):
        monkeypatch.setattr("sys.stdin", stdin)
        bese.export(corpus(), tokenizer, tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()
