"""The readers of corpus files, each against another parser or against the undamaged file."""

import bz2
import csv
import gzip
import io
import json
import lzma

import orjson
import pyarrow.parquet

import bese
from bese.corpus.chunks import Notes
from bese.corpus.reading import Corpus
from tests.fuzz.mutations import mutate_bytes
from tests.support import prose

TEXTS = [*prose(4, words=12), "", 'a "quote" \\ /\0\r\n', "é 語 😀" * 12]
EXPECTED = [text.encode() for text in TEXTS]
RECORDS = [
    {"id": [number, -2.5e-7, {"text": None}], "text": text, "ok": True} for number, text in enumerate(TEXTS)
]
JSONL = "".join(json.dumps(record, ensure_ascii=number % 2) + "\n" for number, record in enumerate(RECORDS))


def read(path, content, chunk_bytes=1 << 20, **options):
    path.write_bytes(content)
    chunks = Corpus(path, bese.ReadOptions(**options)).chunks(chunk_bytes)
    return [text for chunk in chunks for text in chunk.load(Notes()).to_list()]


def orjson_reading(line):
    try:
        text = orjson.loads(line.decode("utf-8-sig"))["text"]
        return [text.encode()]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def jsonl(folder):
    assert read(folder / "a.jsonl", JSONL.encode()) == EXPECTED

    def try_case(rng, place):
        content = b'{"text": "a"}\n' + mutate_bytes(rng, JSONL.encode())  # The first line fixes the format.
        expected = [text for line in content.split(b"\n") for text in orjson_reading(line)]
        stored = rng.choice([bytes, gzip.compress])(content)
        try:
            found = read(place / "a.jsonl", stored, rng.choice([61, 300, 1 << 20]), on_error="skip")
        except bese.InputError as error:
            raise AssertionError("a bad line must be skipped") from error
        assert found == expected
        assert read(place / "a.jsonl", stored) == expected

    return try_case


def json_array(folder):
    sample = json.dumps(RECORDS, indent=1).encode()
    assert read(folder / "a.json", sample) == EXPECTED

    def try_case(rng, place):
        content = b"[" + mutate_bytes(rng, sample[1:])
        found = read(place / "a.json", content)
        items = json.loads(content, parse_int=float)
        assert found == [(item if isinstance(item, str) else item["text"]).encode() for item in items]

    return try_case


def delimited(folder):
    rows = io.StringIO()
    csv.writer(rows).writerows((number, text, "end") for number, text in enumerate(TEXTS))
    header, sample = b"id,text,last\r\n", rows.getvalue().encode()
    assert read(folder / "a.csv", header + sample) == EXPECTED

    def try_case(rng, place):
        if rng.randrange(4) == 0:  # With a damaged header, no other parser can say what is right.
            read(place / "a.csv", mutate_bytes(rng, header + sample[:60]))
            return
        content = header + mutate_bytes(rng, sample)
        found = read(place / "a.csv", content)
        rows = list(csv.reader(io.StringIO(content.decode(), newline="")))[1:]
        # Whether a blank row is a document depends on its quotes, which `csv` does not report.
        texts = [text.decode() for text in found]
        assert list(filter(str.strip, texts)) == [row[1] for row in rows if "".join(row[1:2]).strip()]

    return try_case


def compressed_corpus(folder):
    """These formats have checksums, so any text that is read must be the original."""
    packers = {"gz": lambda text: gzip.compress(text, mtime=0), "xz": lzma.compress, "bz2": bz2.compress}
    first, second = JSONL.encode()[:150], JSONL.encode()[150:]
    samples = {f"a.jsonl.{suffix}": pack(first) + pack(second) for suffix, pack in packers.items()}
    assert all(read(folder / name, sample) == EXPECTED for name, sample in samples.items())

    def try_case(rng, place):
        name = rng.choice(list(samples))
        assert read(place / name, mutate_bytes(rng, samples[name])) == EXPECTED

    return try_case


def tables(folder):
    """These formats have no checksums. Whatever is read must still be text that the kernels can take."""
    samples = {}
    plain = pyarrow.array(TEXTS)
    for number, column in enumerate([plain, plain.dictionary_encode(), plain.cast(pyarrow.string_view())]):
        table = pyarrow.table({"id": range(len(TEXTS)), "text": column})
        writers = {"arrow": pyarrow.ipc.new_stream, "feather": pyarrow.ipc.new_file}
        for suffix, start in (writers | {"parquet": pyarrow.parquet.ParquetWriter}).items():
            with start(content := io.BytesIO(), table.schema) as writer:
                writer.write_table(table)
            samples[f"{number}.{suffix}"] = content.getvalue()
    assert all(read(folder / name, sample) == EXPECTED for name, sample in samples.items())

    def try_case(rng, place):
        name = rng.choice(list(samples))
        for text in read(place / name, mutate_bytes(rng, samples[name])):
            text.decode()

    return try_case


CORPUS_TARGETS = {
    target.__name__: target for target in (jsonl, json_array, delimited, compressed_corpus, tables)
}
