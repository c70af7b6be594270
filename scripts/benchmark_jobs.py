"""Each contestant of benchmark.py runs in a process of its own: `benchmark_jobs.py NAME FOLDER INPUT ...`.

A contestant imports and prepares, then returns the work to time and a way to summarize what it gave.
FOLDER holds the inputs that benchmark.py wrote, in the form that each library reads best. INPUT is a
vocabulary size, or a tokenizer file in FOLDER.
"""

import base64
import hashlib
import importlib
import json
import os
import re
import resource
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

THREADS = int(os.environ.get("RAYON_NUM_THREADS", "2"))
CONTROL_IDS = 4  # The peers' vocabularies do not have these.
FIRST_LETTER = 0x41  # The peers get BESE symbol 4 as "A".
WARM_UP_DOCUMENTS = 200  # Neither side's `encode_batch` is timed while it builds its tables.
SENTENCES = 50_000  # Each is encoded or decoded once, after as many others.

Contestant = tuple[Callable[[], Any], Callable[[Any], Any]]


def digest(ids: Any) -> str:
    return hashlib.sha256(np.asarray(ids, "<u4").data).hexdigest()[:16]


def digest_rows(rows: list) -> str:
    return digest(np.concatenate(rows))


def id_type(file: str) -> str:
    """The rank files here have too many ids for 16 bits, and so for the challenge's shard format."""
    return "<u4" if file.endswith(".tiktoken") else "<u2"


def count_of(name: str, folder: Path) -> int:
    """Return the number of documents, or of distinct bytes or symbols, which are gigabpe's alphabet."""
    return json.loads((folder / "counts.json").read_text())[name]


def texts_in(path: Path) -> list[str]:
    with path.open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def bese_train(folder: Path, size: int) -> Contestant:
    from bese import train

    return lambda: train(folder / "corpus.jsonl", size, threads=THREADS), _bese_merges


def bese_train_symbols(folder: Path, size: int) -> Contestant:
    from bese import train

    corpus = folder / "first.jsonl"
    return lambda: train(corpus, size, "bese", threads=THREADS), lambda tokenizer: tokenizer.merges


def _bese_merges(tokenizer: Any) -> list[list[str]]:
    return [[tokenizer.decode_bytes([token]).hex() for token in merge] for merge in tokenizer.merges]


def _peer_merges(trained: Any) -> list[list[str]]:
    return [[_as_bytes(token).hex() for token in merge] for merge in trained[1]]


def _as_bytes(token: str | bytes) -> bytes:
    """gigabpe spells bytes as GPT-2's files do."""
    from bese.tokenizers.published.vocabulary import BYTE_CHARACTERS

    return token if isinstance(token, bytes) else bytes(map(BYTE_CHARACTERS.index, token))


def gigabpe_train(folder: Path, size: int) -> Contestant:
    from gigabpe import train_bpe

    files, size = [str(folder / "corpus.txt")], size - CONTROL_IDS - 256 + count_of("bytes", folder)
    return lambda: train_bpe(files, size, pretokenizer="bytelevel", threads=THREADS), _peer_merges


def gigatoken_train(folder: Path, size: int) -> Contestant:
    from gigatoken import JsonlFileSource, train_bpe

    source = JsonlFileSource([str(folder / "corpus.jsonl")], field="text")
    return lambda: train_bpe(source, size - CONTROL_IDS, []), _peer_merges


def gigabpe_train_symbols(folder: Path, size: int) -> Contestant:
    from gigabpe import train_bpe

    def as_ids(trained: Any) -> list[list[int]]:
        ids = {chr(FIRST_LETTER + symbol - CONTROL_IDS): symbol for symbol in range(CONTROL_IDS, 38)}
        ids |= {left + right: token for token, (left, right) in enumerate(trained[1], 38)}
        return [[ids[token] for token in merge] for merge in trained[1]]

    files, size = [str(folder / "symbols.txt")], size - 38 + count_of("symbols", folder)
    return lambda: train_bpe(files, size, pretokenizer="whitespace", threads=THREADS), as_ids


def bese_encode(folder: Path, size: int) -> Contestant:
    from bese import load

    tokenizer, texts = load(folder / "bese.json"), texts_in(folder / "first.jsonl")
    tokenizer.encode_batch(texts[:WARM_UP_DOCUMENTS], threads=THREADS)
    return lambda: tokenizer.encode_batch(texts, threads=THREADS), lambda encoded: digest(encoded[0])


def tokenizers_encode(folder: Path, size: int) -> Contestant:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "symbols.json")).compile()
    texts = (folder / "symbols.txt").read_text().split("\n")
    tokenizer.encode_batch(texts[:WARM_UP_DOCUMENTS])
    return lambda: tokenizer.encode_batch(texts), lambda rows: digest_rows([row.ids for row in rows])


def each_sentence(library: str, step: str, folder: Path, file: str) -> Contestant:
    """Each library returns what it does by itself: a list, an array or an object of its own."""
    module, path = importlib.import_module(library), str(folder / file)
    if library in ("bese", "gigatoken"):
        tokenizer = module.load(path) if library == "bese" else module.Tokenizer(path)
    else:
        tokenizer = module.Tokenizer.from_file(path)
        tokenizer = tokenizer.compile() if library == "tokenizers" else tokenizer

    def as_list(result: Any) -> list[int]:
        return np.asarray(getattr(result, "ids", result)).tolist()

    parts = (part for text in texts_in(folder / "first.jsonl") for part in re.split(r"(?<=[.?!])\s+", text))
    sentences = [part for part in parts if 20 <= len(part) <= 300][: 2 * SENTENCES]
    given: list[Any] = (
        sentences if step == "encode" else [as_list(tokenizer.encode(text)) for text in sentences]
    )
    call, warm_up, timed = getattr(tokenizer, step), given[::2], given[1::2]
    deque(map(call, warm_up), maxlen=0)

    def summarize(_: None) -> str:
        if step == "encode":
            return digest_rows([as_list(call(text)) for text in timed])
        return hashlib.sha256(b"".join(map(os.fsencode, map(call, timed)))).hexdigest()

    return lambda: deque(map(call, timed), maxlen=0), summarize


for _library in "bese", "gigatoken", "snaptokens", "tokenizers":
    for _step in "encode", "decode":
        globals()[f"{_library}_{_step}_each"] = partial(each_sentence, _library, _step)


def bese_export(
    folder: Path, file: str, validation_share: float | None = 0.01, name: str = "corpus.jsonl", **options: Any
) -> Contestant:
    """A sidecar covers the validation documents. The challenge's are 0.3% of its corpus."""
    from bese import export, load
    from bese.formats.shard import find_shards

    if file.endswith(".model"):
        importlib.import_module("bese.tokenizers.sentence_piece.reading")  # Imports are not timed.

    def text_ids(manifest: Any) -> str:
        paths = find_shards(folder / "out", "val") + find_shards(folder / "out", "train")
        ids = np.concatenate([np.fromfile(path, id_type(file), offset=1024) for path in paths])
        return digest(ids[ids != manifest["tokenizer"]["bos_id"]])

    corpus = folder / name
    documents = int(validation_share * count_of("documents", folder)) if validation_share else None
    shard_format = "golf" if id_type(file) == "<u2" else "llmc"

    def work() -> Any:
        tokenizer = load(folder / file)
        return export(
            corpus, tokenizer, folder / "out", documents, THREADS, shard_format=shard_format, **options
        )

    return work, text_ids


def bese_export_as_validation(folder: Path, file: str) -> Contestant:
    return bese_export(folder, file, validation_share=1)


def bese_export_keeping_leaks(folder: Path, file: str) -> Contestant:
    return bese_export(folder, file, leaks="keep")


def bese_export_shuffled(folder: Path, file: str) -> Contestant:
    return bese_export(folder, file, shuffle=1, dedup=True)


def bese_export_tenfold(folder: Path, file: str, **options: Any) -> Contestant:
    """Each copy of a document begins with its own digit, so that none is a duplicate."""
    if not (folder / "tenfold.jsonl").exists():
        with (folder / "tenfold.jsonl").open("wb") as tenfold:
            for copy in range(10):
                with (folder / "corpus.jsonl").open("rb") as lines:
                    tenfold.writelines(line.replace(b': "', b': "%d ' % copy, 1) for line in lines)
    work, _ = bese_export(folder, file, 0.01, "tenfold.jsonl", **options)
    return work, lambda manifest: manifest["splits"]["train"]["tokens"]


def bese_export_tenfold_shuffled(folder: Path, file: str) -> Contestant:
    return bese_export_tenfold(folder, file, shuffle=1, dedup=True)


def gigatoken_export(folder: Path, file: str, name: str = "corpus.jsonl") -> Contestant:
    import awkward
    from gigatoken import JsonlFileSource, ParquetFileSource, Tokenizer

    readers: dict[str, Any] = {".model": Tokenizer.from_sentencepiece, ".tiktoken": Tokenizer.from_tiktoken}

    def export() -> np.ndarray:
        files: list[Any] = [str(folder / name)]
        is_parquet = name.endswith(".parquet")
        source = (
            ParquetFileSource(files, column="text") if is_parquet else JsonlFileSource(files, field="text")
        )
        tokenizer = readers.get(Path(file).suffix, Tokenizer)(str(folder / file))
        ids = awkward.to_numpy(awkward.flatten(tokenizer.encode_files(source)))
        ids.astype(id_type(file), copy=False).tofile(folder / "out" / "ids.bin")
        return ids

    (folder / "out").mkdir()
    return export, digest


bese_export_parquet = partial(bese_export, validation_share=None, name="corpus.parquet")
bese_export_zstd = partial(bese_export, validation_share=None, name="corpus.jsonl.zst")
gigatoken_export_parquet = partial(gigatoken_export, name="corpus.parquet")
gigatoken_export_zstd = partial(gigatoken_export, name="corpus.jsonl.zst")


def tiktoken_export(folder: Path, file: str) -> Contestant:
    """Each document is one call that returns an array, which spares tiktoken the lists of its batch call."""
    from tiktoken import Encoding

    from bpe_fast.split import SPLITS

    def export() -> np.ndarray:
        lines = map(bytes.split, (folder / file).read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        pattern = SPLITS[Path(file).stem].pattern
        encoding = Encoding(file, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        with ThreadPoolExecutor(THREADS) as threads:
            ids = np.concatenate(
                list(threads.map(encoding.encode_to_numpy, texts_in(folder / "corpus.jsonl")))
            )
        ids.tofile(folder / "out" / "ids.bin")
        return ids

    (folder / "out").mkdir()
    return export, digest


def sentencepiece_ids(folder: Path, file: str) -> Contestant:
    """This is the check for a .model, since gigatoken reads `<s>` in a text as BOS."""
    from sentencepiece import SentencePieceProcessor

    model, texts = SentencePieceProcessor(str(folder / file)), texts_in(folder / "corpus.jsonl")
    return lambda: [np.array(model.encode(text), np.uint16) for text in texts], digest_rows


def peak_megabytes() -> float:
    if sys.platform == "linux":  # There, getrusage would count the parent's peak too.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main(name: str, folder: str, given: str, with_result: str) -> None:
    work, summarize = globals()[name](Path(folder), int(given) if given.isdigit() else given)
    started = time.perf_counter()
    result = work()
    run = {"work": time.perf_counter() - started, "finished": time.time(), "megabytes": peak_megabytes()}
    print(json.dumps(run | {"result": summarize(result) if with_result == "True" else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
