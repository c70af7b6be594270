"""Time bese and its Rust peers back to back on any corpus, and check that they agree.

pip install gigabpe gigatoken snaptokens tiktoken tokenizers
python scripts/benchmark.py corpus.jsonl --data folder/of/tokenizers
"""

import argparse
import compileall
import itertools
import json
import lzma
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet
from benchmark_jobs import CONTROL_IDS, FIRST_LETTER, texts_in
from huggingface_hub import hf_hub_download

import bese
import bpe_fast
from bese.alphabets import ALPHABETS
from bese.corpus.chunks import Notes
from bese.corpus.leaks import LeakFinder
from bese.corpus.reading import Corpus
from bese.display import Table
from bese.tokenizers.models.bpe import BpeModel
from bpe_fast import Batch

FIRST_DOCUMENTS = 8000
ALLOWED_DIFFERENCE = 0.005  # Trainers break ties differently.


Entry = tuple[str, int | str]  # a function of benchmark_jobs.py, and a size or a tokenizer file


class Job(NamedTuple):
    title: str
    ours: Entry
    peers: list[Entry]
    measure: Callable[[Path, Any], int] | None = None  # It counts the tokens that trained merges give.
    comparable: bool = True
    oracle: Entry | None = None  # It gives the right ids, where the peer may not.

    def files(self) -> set[str]:
        return {given for _, given in (self.ours, *self.peers) if isinstance(given, str)}


def count_byte_tokens(folder: Path, merges: list[list[str]]) -> int:
    ids = {f"{byte:02x}": byte + CONTROL_IDS for byte in range(256)}
    for token, (left, right) in enumerate(merges, 256 + CONTROL_IDS):
        ids.setdefault(left + right, token)
    tokenizer = bese.Tokenizer(
        BpeModel.from_merges(ALPHABETS["bytes"], "gpt2", [(ids[left], ids[right]) for left, right in merges])
    )
    return len(tokenizer.encode_batch(texts_in(folder / "corpus.jsonl"))[0])


def count_symbol_tokens(folder: Path, merges: list[tuple[int, int]]) -> int:
    tokenizer = bese.Tokenizer(BpeModel.from_merges(ALPHABETS["bese"], "none", merges))
    return len(tokenizer.encode_batch(texts_in(folder / "first.jsonl"))[0])


def train_job(size: int) -> Job:
    peers: list[Entry] = [("gigabpe_train", size), ("gigatoken_train", size)]
    return Job(f"train, gpt2 split, {size:,} ids", ("bese_train", size), peers, count_byte_tokens)


def export_job(title: str, file: str, peer_file: str | None = None, peer: str = "gigatoken_export") -> Job:
    oracle = ("sentencepiece_ids", file) if file.endswith(".model") else None
    return Job(
        f"export, {title}", ("bese_export", file), [(peer, peer_file or file)], None, not peer_file, oracle
    )


def sentence_job(step: str) -> Job:
    peers: list[Entry] = [
        (f"{peer}_{step}_each", "gpt2.json") for peer in ("gigatoken", "snaptokens", "tokenizers")
    ]
    return Job(f"{step}, a sentence at a time, GPT-2", (f"bese_{step}_each", "gpt2.json"), peers)


def stored_job(title: str, file: str, kind: str) -> Job:
    return Job(f"export, {title}", (f"bese_export_{kind}", file), [(f"gigatoken_export_{kind}", file)])


# These options train the tokenizers of 8,192 ids that are compared with one another.
OWN_TOKENIZERS: dict[str, dict[str, Any]] = {
    "split.json": {},
    "unsplit.json": {"split": "none"},
    "across.json": {"cross_words_after": 6144},
}
JOBS = {
    "train-1k": train_job(1024),
    "train-32k": train_job(32768),
    "train-bese": Job(
        "train BESE, 288 ids",
        ("bese_train_symbols", 288),
        [("gigabpe_train_symbols", 288)],
        count_symbol_tokens,
    ),
    "encode-bese": Job("encode_batch, BESE", ("bese_encode", 0), [("tokenizers_encode", 0)]),
    "encode-sentence": sentence_job("encode"),
    "decode-sentence": sentence_job("decode"),
    "export-gpt2": export_job("GPT-2", "gpt2.json"),
    "export-cl100k": export_job("cl100k", "cl100k_base.tiktoken"),
    "export-o200k": export_job("o200k", "o200k_base.tiktoken"),
    "parquet-gpt2": stored_job("GPT-2 from Parquet", "gpt2.json", "parquet"),
    "parquet-o200k": stored_job("o200k from Parquet", "o200k_base.tiktoken", "parquet"),
    "zstd-gpt2": stored_job("GPT-2 from .jsonl.zst", "gpt2.json", "zstd"),
    # gigatoken cannot load this file.
    "export-llama3": export_job("Llama 3", "llama3.tiktoken", peer="tiktoken_export"),
    "export-bese": export_job("BESE", "bese.json", "gpt2.json"),
    "export-sp1024": export_job("the challenge's 1,024", "fineweb_1024_bpe.model"),
    "export-sp8192": export_job("the challenge's 8,192", "fineweb_8192_bpe.model"),
    "export-llama2": export_job("Llama 2", "llama2.model"),
    "export-caseops": export_job(
        "CaseOps and sidecar", "fineweb_8192_caseops.model", "fineweb_8192_bpe.model"
    ),
    "export-sidecar": Job(
        "export, CaseOps, sidecar for all",
        ("bese_export_as_validation", "fineweb_8192_caseops.model"),
        [("gigatoken_export", "fineweb_8192_bpe.model")],
        comparable=False,
    ),
    "export-leaks": export_job("GPT-2, against --leaks keep", "gpt2.json", peer="bese_export_keeping_leaks"),
    "export-shuffle": Job(
        "export, GPT-2, --shuffle --dedup",
        ("bese_export_shuffled", "gpt2.json"),
        [("bese_export", "gpt2.json")],
        comparable=False,
    ),
    "export-tenfold": Job(
        "the same on ten times the corpus",
        ("bese_export_tenfold_shuffled", "gpt2.json"),
        [("bese_export_tenfold", "gpt2.json")],
        comparable=False,
    ),
    "export-unsplit": export_job("8,192 ids, no split", "unsplit.json", "split.json", "bese_export"),
    "export-across": export_job("8,192 ids, across words", "across.json", "split.json", "bese_export"),
}


def write_inputs(corpus: str, bese_file: Path, gpt2_file: str | None, folder: Path) -> None:
    chunks = Corpus(bese.Location(corpus)).chunks()
    texts = [text.decode() for chunk in chunks for text in chunk.load(Notes()).to_list()]
    # The leak scan is timed, but must drop nothing, or the ids would not be the peers'.
    validation, rest = texts[: len(texts) // 100], texts[len(texts) // 100 :]
    is_leak = LeakFinder(Batch.of([text.encode() for text in validation]))(
        Batch.of([text.encode() for text in rest])
    )
    texts = validation + list(itertools.compress(rest, ~is_leak))
    for name, part in ("corpus", texts), ("first", texts[:FIRST_DOCUMENTS]):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in part)
        (folder / f"{name}.jsonl").write_bytes("".join(lines).encode())
    table, jsonl = pyarrow.table({"text": texts}), (folder / "corpus.jsonl").read_bytes()
    pyarrow.parquet.write_table(table, folder / "corpus.parquet", row_group_size=1000, compression="zstd")
    (folder / "corpus.jsonl.zst").write_bytes(pyarrow.Codec("zstd", 3).compress(jsonl, asbytes=True))
    (folder / "corpus.txt").write_bytes("\n".join(texts).encode())  # gigabpe reads no JSONL.
    shutil.copy(gpt2_file or hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "gpt2.json")
    shutil.copy(bese_file, folder / "bese.json")

    # The peers know no BESE. They get a letter for each symbol and a line for each document, untimed.
    letters = {symbol: chr(FIRST_LETTER + symbol - CONTROL_IDS) for symbol in range(CONTROL_IDS, 38)}
    spelled = ["".join(letters[symbol] for symbol in code) for code in ALPHABETS["bese"].spelling.codes]
    lines = (text.encode().decode("latin-1").translate(spelled) for text in texts[:FIRST_DOCUMENTS])
    (folder / "symbols.txt").write_text("\n".join(lines))
    counts = {
        "documents": len(texts),
        "bytes": len(set((folder / "corpus.txt").read_bytes())),
        "symbols": len(set((folder / "symbols.txt").read_bytes()) - {ord("\n")}),
    }
    (folder / "counts.json").write_text(json.dumps(counts))
    merges = bese.load(bese_file).merges
    for token, (left, right) in enumerate(merges, 38):
        letters[token] = letters[left] + letters[right]
    vocab = {text: token for token, text in letters.items()} | {
        f"<{token}>": token for token in range(CONTROL_IDS)
    }
    model = {
        "type": "BPE",
        "vocab": vocab,
        "merges": [[letters[left], letters[right]] for left, right in merges],
    }
    (folder / "symbols.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))


def has_tokenizers(job: Job, data: Path | None, folder: Path) -> bool:
    """Train the job's tokenizers, or copy them from anywhere under `data`. Return False if one is missing."""
    for name in job.files() - {path.name for path in folder.iterdir()}:
        if name in OWN_TOKENIZERS:
            bese.train(folder / "corpus.jsonl", 8192, **OWN_TOKENIZERS[name]).save(folder / name)
        elif found := data and next(data.rglob(name), None):
            shutil.copy(found, folder)
        elif found := data and next(data.rglob(f"{name}.xz"), None):
            (folder / name).write_bytes(lzma.decompress(found.read_bytes()))
        else:
            print(f"skipping {job.title}: --data has no {name}", file=sys.stderr)
            return False
    return True


def run_once(entry: Entry, folder: Path, threads: int, with_result: bool = False) -> dict[str, Any]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [sys.executable, Path(__file__).with_name("benchmark_jobs.py"), entry[0], folder, entry[1]]
    environment, started = os.environ | {"RAYON_NUM_THREADS": str(threads)}, time.time()
    done = subprocess.run(list(map(str, [*command, with_result])), capture_output=True, env=environment)
    if done.returncode:
        sys.exit(f"{entry[0]} failed:\n{done.stderr.decode()}")
    run = json.loads(done.stdout.splitlines()[-1])
    return run | {"process": run["finished"] - started}


def check_job(job: Job, folder: Path, threads: int) -> str:
    """Say whether the contestants agree. This also fills the compiler's cache."""
    others = [job.oracle] if job.oracle and job.comparable else job.peers
    ours, *theirs = (run_once(entry, folder, threads, True)["result"] for entry in (job.ours, *others))
    if job.measure:
        difference = job.measure(folder, ours) / min(job.measure(folder, merges) for merges in theirs) - 1
        return f"tokens {difference:+.2%}" + (" DIFFERENT" if abs(difference) > ALLOWED_DIFFERENCE else "")
    if not job.comparable:
        return "other ids"
    return "equal ids" if all(ours == ids for ids in theirs) else "DIFFERENT ids"


def time_job(job: Job, folder: Path, threads: int, repeats: int) -> list[str]:
    entries = [job.ours, *job.peers]
    rounds = [[run_once(entry, folder, threads) for entry in entries] for _ in range(repeats)]
    ours, *peers = (
        {name: statistics.median(run[name] for run in runs) for name in ("process", "work", "megabytes")}
        for runs in zip(*rounds, strict=True)
    )
    peer, (function, given) = min(zip(peers, job.peers, strict=True), key=lambda pair: pair[0]["work"])

    def figures(run: dict[str, float]) -> list[str]:
        return [f"{run['process']:.2f}", f"{run['work']:.3f}", f"{run['megabytes']:.0f}"]

    name = function.partition("_")[0] + ("" if job.comparable else f", {given}")
    ratios = [min(run[clock] for run in peers) / ours[clock] for clock in ("process", "work")]
    return [job.title, *figures(ours), name, *figures(peer), *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    default_bese = Path(__file__).parents[1] / "tokenizer" / "bese_288.json"
    parser.add_argument("--bese-tokenizer", type=Path, default=default_bese, help="of the 38-symbol alphabet")
    parser.add_argument("--gpt2-tokenizer", help="GPT-2's tokenizer.json; by default it is downloaded")
    parser.add_argument("--data", type=Path, help="a folder with the other tokenizers, by their usual names")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for package in bese, bpe_fast:  # pip has compiled the peers' bytecode, but a clone may have none.
        compileall.compile_dir(package.__path__[0], quiet=2)
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(arguments.corpus, arguments.bese_tokenizer, arguments.gpt2_tokenizer, Path(scratch))
        rows = []
        for name in arguments.jobs:
            if has_tokenizers(JOBS[name], arguments.data, Path(scratch)):
                check = check_job(JOBS[name], Path(scratch), arguments.threads)
                rows.append(
                    [*time_job(JOBS[name], Path(scratch), arguments.threads, arguments.repeats), check]
                )
                print(*rows[-1], sep=" | ", file=sys.stderr)  # All the jobs take about twenty minutes.
    print(
        ", ".join(
            f"{name} {version(name)}"
            for name in ("bese", "numba", "gigabpe", "gigatoken", "snaptokens", "tiktoken", "tokenizers")
        )
    )
    header = ["job", "process", "work", "MB", "peer", "process", "work", "MB", "ratio", "of work", "check"]
    print(Table(header, rows).to_markdown())
    sys.exit(any("DIFFERENT" in row[-1] for row in rows))


if __name__ == "__main__":
    main()
