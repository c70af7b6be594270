"""Texts, strategies and plain readers that the tests share. The readers use none of the project's code."""

import json
import random
import struct
import subprocess
import sys

import numpy as np
import pyarrow
from hypothesis import strategies as st

import bese
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus
from bese.corpus.workers import start_workers
from bpe_fast import Batch

ALPHABET_NAMES = ["bytes", "bese", "bese40", "bese-lossless"]
SPLIT_NAMES = ["none", "gpt2", "cl100k"]

# Few enough that pairs repeat and tie, and chosen to meet each rule of the splits.
FRAGMENTS = [
    *(
        text.encode()
        for text in ["a", "a", "aaaa", "b", "h", "H", "e", " ", " ", "  ", "\n", "\r\n", "\t", "7", "2024"]
    ),
    *(
        text.encode()
        for text in ["'", "'s", "'LL", "'ſ", ".", "!?", "é", "語", "٣", "\u00a0", "\u2028", "😀", "\0"]
    ),
    *(b"\xff", b"\xe8", b"\x80"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=50).map(b"".join)
corpora = st.lists(texts, max_size=8)

WORDS = [
    "the",
    "The",
    "nation",
    "of",
    "and",
    "to",
    "people",
    "a",
    "we",
    "in",
    "Union",
    "must",
    "peace",
    "1961",
    "42",
    "work",
    "naïve",
    "語",
    "year's",
    "(new)",
    "😀",
]


def prose(documents, seed=0, words=60):
    rng = random.Random(seed)
    gaps = [" "] * 12 + [". ", ", ", "\n", "\n\n", "  "]
    return [
        "".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(rng.randint(words // 2, 2 * words)))
        for _ in range(documents)
    ]


def write_jsonl(path, documents):
    path.write_bytes(
        b"".join(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in documents)
    )
    return path


def read_jsonl(path):
    content = pyarrow.input_stream(str(path)).read()
    return [json.loads(line)["text"] for line in content.split(b"\n") if line]


def write_shard(path, tokens):
    path.parent.mkdir(exist_ok=True)
    header = struct.pack("<256i", 20240520, 1, len(tokens), *[0] * 253)
    path.write_bytes(header + np.asarray(tokens, "<u2").tobytes())
    return path


def read_shard(path):
    return np.fromfile(path, "<u2", offset=1024).astype(np.int64)


def read_split(folder, split):
    return [int(token) for path in sorted(folder.glob(f"*_{split}_*.bin")) for token in read_shard(path)]


def with_bos(tokenizer, documents):
    return [token for text in documents for token in (tokenizer.bos_id, *tokenizer.encode(text))]


def unpack(ids, offsets):
    return [part.tolist() for part in np.split(ids, offsets[1:-1])][: len(offsets) - 1]


def export_with_plain_copy(corpus, tokenizer, folder, name, **options):
    """Export as releases 0.1 and 0.2 did, whose copy was the foreign file as it came."""
    tokenizer.file_content, tokenizer.file_suffix = tokenizer.foreign_file, name.removeprefix("tokenizer")
    return bese.export(corpus, tokenizer, folder, **options)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def without_manifest(files):
    return {name: content for name, content in files.items() if name != "manifest.json"}


def read_corpus(corpus, **options):
    """The documents, through the project's reader."""
    with (
        start_workers(2) as workers,
        Corpus(corpus, ReadOptions(**options)).start_pass(workers, None) as reading,
    ):
        return [text for _, batch in reading.map(Batch.to_list) for text in batch]


def run_bese(*arguments, **options):
    """The command in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "bese", *map(str, arguments)], capture_output=True, **options
    )
