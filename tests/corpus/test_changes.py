"""A corpus that changes while it is read gives one version whole, or an error."""

import gzip
import os
import pickle
from unittest import mock

import pyarrow.parquet
import pytest

import bese
from bese.corpus import reading
from bese.corpus.chunks import Notes
from bese.corpus.reading import Corpus
from bese.corpus.storage import local
from bese.corpus.storage.stored_file import PassEnd
from tests.support import prose, read_corpus

OLD = [f"old {text}" for text in prose(800)]
NEW = [f"new {text[4:]}" for text in OLD]
EXPECTED = [text.encode() for text in OLD]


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
    corpus, documents = Corpus(file), []
    if between_passes:
        [chunk.load(Notes()) for chunk in corpus.chunks()]
    for number, chunk in enumerate(corpus.chunks(60_000)):
        if number == (0 if between_passes else 1):
            change(file)
        documents += chunk.load(Notes()).to_list()
    assert number > 2
    return [text.replace(b"~", b"\n") for text in documents]


@pytest.mark.parametrize("between_passes", [False, True])
@pytest.mark.parametrize(
    "change", [overwrite_and_restore_the_time, append, lambda path: os.truncate(path, 99)]
)
def test_a_file_that_is_written_to_is_refused(file, change, between_passes):
    with pytest.raises(bese.InputError, match=f"{file.name}: it changed while it was being read"):
        read_around(change, file, between_passes)


@pytest.mark.parametrize("between_passes", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        replace,
        os.unlink,
        lambda path: path.rename(path.with_stem("moved")),
        lambda path: path.parent.rename(path.parent.with_name("moved")),
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_stem("link")),
    ],
)
def test_a_file_that_is_moved_or_replaced_gives_its_first_version(file, change, between_passes):
    assert read_around(change, file, between_passes) == EXPECTED


@pytest.mark.parametrize(("change", "cause"), [(replace, "changed"), (os.unlink, "was moved or removed")])
@mock.patch.object(reading, "FILES_KEPT_OPEN", 0)
def test_a_file_that_is_not_kept_open_is_refused_if_replaced(file, change, cause):
    corpus = Corpus(file)
    change(file)
    with pytest.raises(bese.InputError, match=f"it {cause} while"):
        [chunk.load(Notes()) for chunk in corpus.chunks()]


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
        corpus.sources[0].parts[0].confirm_unchanged(PassEnd(read_by_cluster=True))


def test_few_files_are_open_at_once(tmp_path):
    for number in range(300):
        save(tmp_path / f"{number}.jsonl", [f"text {number}"])
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    chunks = list(Corpus(tmp_path).chunks())
    assert len(os.listdir("/dev/fd")) <= before + reading.FILES_KEPT_OPEN  # noqa: PTH208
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
