"""Go the whole way on a small corpus: train tokenizers, export, verify, train a GPT and score it."""

import contextlib
import importlib.util
import logging
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import bese
from bese.corpus.listing import refuse_pipes
from bese.display import Table, visible
from bese.errors import InputError
from bese.exporter.folder import read_manifest_or_journal

EMBEDDED_CORPUS = Path(__file__).parent / "data" / "state_of_the_union.jsonl.zst"
ALPHABETS = ("bytes", "bese", "bese-lossless")
VOCAB_SIZE = 288
MAX_BYTES, MAX_TOKENS = 20_000_000, 20_000_000  # A user's corpus may be huge.
MAX_EPOCHS = 3

Echo = Callable[[str], object]


def run_demo(corpus: Sequence[bese.Location], folder: Path, echo: Echo) -> bool:
    """Run the demo, and return whether every tokenizer's accounting was right."""
    refuse_pipes(corpus, "the demo")
    _refuse_other_work(folder)
    if not corpus:
        echo("Corpus: the State of the Union addresses since 1961 (public domain).")
    reports = _compare_alphabets(list(corpus) or [bese.Location(str(EMBEDDED_CORPUS))], folder, echo)
    if not all(report.ok for report in reports):
        echo("\n\n".join(report.to_text() for report in reports if not report.ok))
        return False
    splits = reports[-1].splits
    if not splits["val"].documents:
        raise InputError(
            "the corpus is too small to spare validation text for a model. Give a few kilobytes."
        )
    if importlib.util.find_spec("torch"):
        _train_model(folder, splits["train"].tokens, echo)
    else:
        echo(
            "\nThe demo's second half trains a GPT and needs torch. Install it with: pip install 'bese[gpt]'"
        )
    return True


def _refuse_other_work(folder: Path) -> None:
    """Only an earlier demo is replaced. Its first export shows it, by the demo's size and budget."""
    first = read_manifest_or_journal(folder / ALPHABETS[0])
    if first and first.tokenizer.vocab_size <= VOCAB_SIZE and first.settings.get("max_tokens") == MAX_TOKENS:
        return
    for name in *ALPHABETS, "run", "loss.png":
        if (path := folder / name).is_file() or any(path.glob("*")):
            raise InputError(f"{path}: no demo wrote it, and it would be lost. Choose another folder.")


def _compare_alphabets(corpus: list[bese.Location], folder: Path, echo: Echo) -> list[bese.Report]:
    reports: list[bese.Report] = []
    rows = []
    for alphabet in ALPHABETS:
        with _quiet() if reports else contextlib.nullcontext():  # The first one gave the notices.
            tokenizer = bese.train(corpus, VOCAB_SIZE, alphabet, val_docs=None, max_bytes=MAX_BYTES)
        with _quiet():
            bese.export(corpus, tokenizer, folder / alphabet, None, max_tokens=MAX_TOKENS, overwrite=True)
            reports.append(bese.verify(folder / alphabet, corpus))
        rows.append([alphabet, str(tokenizer.vocab_size), *_report_cells(reports[-1])])
    header = ["alphabet", "ids", "tokens per byte", "accounting", "exact round trip"]
    echo("\n" + Table(header, rows).to_text())
    return reports


def _report_cells(report: bese.Report) -> list[str]:
    splits = report.splits.values()
    documents = sum(split.documents or 0 for split in splits)
    tokens = sum(split.tokens for split in splits)
    source = sum(split.source_bytes or 0 for split in splits)
    counted = sum(split.counted_bytes or 0 for split in splits)
    exact = sum(split.exact_documents or 0 for split in splits)
    return [
        f"{tokens / source:.3f}",
        f"{counted:,} of {source:,} bytes: {'ok' if report.ok else 'WRONG'}",
        f"{exact:,} of {documents:,} documents{': LOSSY' if exact < documents else ''}",
    ]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("bese")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=bese.BeseWarning):
            yield
    finally:
        logger.setLevel(level)


def _train_model(folder: Path, train_tokens: int, echo: Echo) -> None:
    from bese import gpt
    from bese.reports.curves import plot_curves, sketch_curve
    from bese.reports.sampling import sample_text

    shards, run = folder / ALPHABETS[-1], folder / "run"
    echo(f"\nTraining a GPT on the {ALPHABETS[-1]} shards.")
    settings = {"preset": "small", "data_path": shards, "out_dir": run, "overwrite": True, "compile": False}
    usual = gpt.make_config(**settings)
    steps = min(usual.iterations, max(MAX_EPOCHS * train_tokens // usual.train_batch_tokens, 1))
    result = gpt.train(gpt.make_config(**settings, iterations=steps), echo=echo)
    echo("\n" + sketch_curve(run))
    if importlib.util.find_spec("matplotlib"):
        plot_curves([run], folder / "loss.png", overwrite=True)
    echo(f"\nShards, run and curves are in {visible(folder)}.")
    echo(
        f"\nval_bpb {result.val_bpb:.4f} for the GPT, {gpt.bigram_bpb(shards):.4f} for counted bigrams; "
        f"{result.label}"
    )
    sample = " ".join(sample_text(gpt.load_run(run), tokens=160).split())
    echo(textwrap.fill(f"Sample: {visible(sample)}", 100))
