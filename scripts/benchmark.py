"""Time bese and its Rust peers back to back on any corpus, and check that they agree.

pip install gigabpe gigatoken tokenizers
python scripts/benchmark.py corpus.jsonl
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmark_jobs import CONTROL_IDS, FIRST_LETTER, texts_in
from huggingface_hub import hf_hub_download

import bese
from bese.alphabets import ALPHABETS
from bese.corpus.reading import Corpus
from bese.display import Table
from bese.tokenizers.models.bpe import BpeModel

FIRST_DOCUMENTS = 8000
ALLOWED_DIFFERENCE = 0.005  # trainers break ties differently


class Job(NamedTuple):
    title: str
    ours: str
    peers: list[str]
    size: int = 0
    measure: Callable[[Path, Any], int] | None = None  # a trainer's tokens; an encoder's ids must be equal
    comparable: bool = True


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


JOBS = {
    "train-1k": Job(
        "train, gpt2 split, 1,024 ids",
        "bese_train",
        ["gigabpe_train", "gigatoken_train"],
        1024,
        count_byte_tokens,
    ),
    "train-32k": Job(
        "train, gpt2 split, 32,768 ids",
        "bese_train",
        ["gigabpe_train", "gigatoken_train"],
        32768,
        count_byte_tokens,
    ),
    "train-bese": Job(
        "train BESE, 288 ids", "bese_train_symbols", ["gigabpe_train_symbols"], 288, count_symbol_tokens
    ),
    "encode-bese": Job("encode_batch, BESE", "bese_encode", ["tokenizers_encode"]),
    "export-gpt2": Job("export, GPT-2", "bese_export_gpt2", ["gigatoken_export"]),
    "export-bese": Job("export, BESE", "bese_export_bese", ["gigatoken_export"], comparable=False),
}


def write_inputs(corpus: str, bese_file: Path, gpt2_file: str | None, folder: Path) -> None:
    texts = [text.decode() for batch in Corpus(bese.Location(corpus)).peek() for text in batch.to_list()]
    for name, part in ("corpus", texts), ("first", texts[:FIRST_DOCUMENTS]):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in part)
        (folder / f"{name}.jsonl").write_bytes("".join(lines).encode())
    (folder / "corpus.txt").write_bytes("\n".join(texts).encode())  # gigabpe reads no JSONL
    shutil.copy(gpt2_file or hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "gpt2.json")
    shutil.copy(bese_file, folder / "bese.json")

    # The peers know no BESE. They get a letter for each symbol and a line for each document, untimed.
    letters = {symbol: chr(FIRST_LETTER + symbol - CONTROL_IDS) for symbol in range(CONTROL_IDS, 38)}
    spelled = ["".join(letters[symbol] for symbol in code) for code in ALPHABETS["bese"].spelling.codes]
    lines = (text.encode().decode("latin-1").translate(spelled) for text in texts[:FIRST_DOCUMENTS])
    (folder / "symbols.txt").write_text("\n".join(lines))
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


def run_once(name: str, folder: Path, size: int, threads: int) -> dict[str, Any]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [
        sys.executable,
        str(Path(__file__).with_name("benchmark_jobs.py")),
        name,
        str(folder),
        str(size),
    ]
    started = time.time()
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"RAYON_NUM_THREADS": str(threads)}
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    run = json.loads(done.stdout.splitlines()[-1])
    return run | {"with_start": run["finished"] - started}


def run_job(job: Job, folder: Path, threads: int, repeats: int) -> list[str]:
    run_once(job.ours, folder, job.size, threads)  # fills the compiler's cache
    rounds = [
        {name: run_once(name, folder, job.size, threads) for name in (job.ours, *job.peers)}
        for _ in range(repeats)
    ]
    best = {name: min((runs[name] for runs in rounds), key=lambda run: run["seconds"]) for name in rounds[0]}
    peer_name = min(job.peers, key=lambda name: best[name]["seconds"])
    ours, peer = best[job.ours], best[peer_name]
    if job.measure:
        difference = job.measure(folder, ours["result"]) / job.measure(folder, peer["result"]) - 1
        check = f"tokens {difference:+.2%}" + " DIFFERENT" * (abs(difference) > ALLOWED_DIFFERENCE)
    elif job.comparable:
        check = "equal ids" if ours["result"] == peer["result"] else "DIFFERENT ids"
    else:
        check = "other ids"
    return [
        *(job.title, f"{ours['seconds']:.3f}", f"{ours['megabytes']:.0f}"),
        *(peer_name.partition("_")[0], f"{peer['seconds']:.3f}", f"{peer['megabytes']:.0f}"),
        *(
            f"{peer['seconds'] / ours['seconds']:.2f}",
            f"{peer['with_start'] / ours['with_start']:.2f}",
            check,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus")
    default_bese = Path(__file__).parents[1] / "tokenizer" / "bese_288.json"
    parser.add_argument("--bese-tokenizer", type=Path, default=default_bese, help="of the 38-symbol alphabet")
    parser.add_argument("--gpt2-tokenizer", help="GPT-2's tokenizer.json; by default it is downloaded")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(arguments.corpus, arguments.bese_tokenizer, arguments.gpt2_tokenizer, Path(scratch))
        rows = [
            run_job(JOBS[name], Path(scratch), arguments.threads, arguments.repeats)
            for name in arguments.jobs
        ]
    print(
        ", ".join(
            f"{name} {version(name)}" for name in ("bese", "numba", "gigabpe", "gigatoken", "tokenizers")
        )
    )
    header = ["job", "seconds", "MB", "peer", "seconds", "MB", "ratio", "with start-up", "check"]
    print(Table(header, rows).to_markdown())
    sys.exit(any("DIFFERENT" in row[-1] for row in rows))


if __name__ == "__main__":
    main()
