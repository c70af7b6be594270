import gzip
import hashlib
import io
import json

import fsspec
import pyarrow.parquet
import pytest

import bese
from bese.corpus.readers import dispatch
from bese.corpus.reading import Corpus
from bese.corpus.workers import start_workers
from tests.support import prose, read_corpus

DOCUMENTS = prose(3000)
EXPECTED = [text.encode() for text in DOCUMENTS]


def saved(suffix, documents=DOCUMENTS):
    if suffix == ".parquet":
        content = io.BytesIO()
        table = pyarrow.table({"text": documents})
        pyarrow.parquet.write_table(table, content, row_group_size=30, write_statistics=False)
        return content.getvalue()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
    return gzip.compress(lines, 0) if suffix == ".gz" else lines


class StoreFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)


class Store(fsspec.AbstractFileSystem):
    """Like S3, it is read by ranges through fsspec's own buffered file. It counts what it sends."""

    protocol, cachable = "store", False

    def ls(self, path, detail=True, **_):
        return [self.info(name) for name in self.objects if name.startswith(f"{path}/")]

    def info(self, path, **_):
        if path == "bucket":
            return {"name": path, "size": 0, "type": "directory"}
        if path not in self.objects:
            raise FileNotFoundError(path)
        content = self.objects[path]
        return {"name": path, "size": len(content), "type": "file", "ETag": hashlib.sha1(content).hexdigest()}

    def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None, **options):
        return StoreFile(self, path, mode, block_size, **options)

    def cat_file(self, path, start=None, end=None, **_):
        self.sent.append(len(part := self.objects[path][start:end]))
        return part


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(dispatch, "REMOTE_CHUNK_BYTES", 400_000)
    monkeypatch.setattr("bese.corpus.readers.decoding.REMOTE_CHUNK_BYTES", 400_000)
    fsspec.register_implementation("store", Store, clobber=True)
    Store.objects, Store.sent = {}, []
    return Store


@pytest.mark.parametrize("suffix", [".jsonl", ".gz", ".parquet"])
def test_an_export_fetches_about_the_size_in_few_requests(store, suffix, tokenizer, tmp_path):
    store.objects[f"bucket/c{suffix}"] = content = saved(suffix)
    manifest = bese.export(bese.Location(f"store://bucket/c{suffix}"), tokenizer, tmp_path, None)
    assert sum(split["documents"] for split in manifest["splits"].values()) == len(DOCUMENTS)
    assert sum(store.sent) < 1.3 * len(content) and len(store.sent) < 15


@pytest.mark.parametrize("suffix", [".jsonl", ".json.gz", ".parquet"])
@pytest.mark.parametrize("replacement", ["PEACE", "a longer word"])
@pytest.mark.parametrize("whole_folder", [False, True])
def test_an_object_that_is_replaced_is_refused(store, suffix, replacement, whole_folder):
    name, kind = f"bucket/c{suffix}", suffix.removeprefix(".json")
    store.objects[name] = saved(kind)
    corpus = Corpus(bese.Location("store://bucket" if whole_folder else f"store://{name}"))
    next(corpus.sources[0].peek())
    store.objects[name] = saved(kind, [text.replace("peace", replacement) for text in DOCUMENTS])
    with (
        pytest.raises(bese.InputError, match=f"c{suffix}: it changed while it was being read"),
        start_workers(1) as workers,
        corpus.start_pass(workers, None) as reading,
    ):
        list(reading.map(len))


@pytest.mark.parametrize(
    "url", ["memory://bucket/data", "memory://bucket/data/", "memory://bucket/*/*", "file://{}"]
)
def test_folders_and_globs(tmp_path, url):
    contents = {"a.jsonl": saved("", DOCUMENTS[:9]), "b.parquet": saved(".parquet", DOCUMENTS[9:99])}
    contents |= {"c.jsonl.gz": saved(".gz", DOCUMENTS[99:]), "README.txt": b"About the corpus"}
    for name, content in contents.items():
        fsspec.filesystem("memory").pipe(f"/bucket/data/{name}", content)
        (tmp_path / name).write_bytes(content)
    assert read_corpus(bese.Location(url.format(tmp_path))) == EXPECTED


@pytest.mark.parametrize("url", ["store://bucket/gone.jsonl", "store://bucket/*.jsonl"])
def test_a_missing_object_is_named(store, url):
    with pytest.raises(bese.InputError, match="jsonl: cannot open it: no such file"):
        read_corpus(bese.Location(url))
