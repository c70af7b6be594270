"""`bese.verify` opens the shards and the source, compares them, and judges the result."""

import contextlib
import dataclasses
import os

from bese import progress
from bese.arguments import as_path, check_flag, check_type
from bese.corpus.options import ReadOptions
from bese.corpus.reading import Corpus, CorpusLike
from bese.corpus.selection import Splits, own_head, own_validation
from bese.corpus.workers import start_workers
from bese.errors import InputError, check_choice, check_count
from bese.shards.manifest import Manifest, Selection
from bese.tokenizers import Tokenizer
from bese.tokenizers.transforms import TRANSFORMS
from bese.verifier.checks import run_checks
from bese.verifier.comparison import Comparison
from bese.verifier.inputs import MAX_IDS, BosChoice, open_inputs
from bese.verifier.report import Report


def verify(
    shard_dir: str | os.PathLike,
    corpus: CorpusLike | None = None,
    *,
    tokenizer: Tokenizer | str | os.PathLike | None = None,
    lut: str | os.PathLike | None = None,
    val_docs: int | None = None,
    val_corpus: CorpusLike | None = None,
    bos_id: BosChoice = None,
    strict: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    read: ReadOptions | None = None,
    transform: str | None = None,
) -> Report:
    """Check that each document in the shards counts as many bytes as it has in `corpus`.

    Shards that `export` wrote need nothing more but any `val_corpus`: all is read as it was then.
    Other shards need their `tokenizer`, a byte table (`lut`) or byte sidecars.
    For shards with no document marks, `bos_id` is "none". With `strict`, a warning fails too.
    `transform` is as for `bese.load`.
    """
    path = as_path("shard_dir", shard_dir)
    check_type(
        "tokenizer", tokenizer, Tokenizer | str | os.PathLike | None, "a Tokenizer or the path of its file"
    )
    check_count("val_docs", val_docs)
    if isinstance(bos_id, str):
        check_choice("bos_id", bos_id, ["none"])
    else:
        check_count("bos_id", bos_id, 0, MAX_IDS - 1)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    check_flag("strict", strict)
    check_type("read", read, ReadOptions | None, "a bese.ReadOptions")
    report = Report()
    table_file = None if lut is None or lut == "" else as_path("lut", lut)
    inputs = open_inputs(path, tokenizer, transform, table_file, bos_id, report)
    read = read or ReadOptions.from_record(inputs.manifest.reader if inputs.manifest else {})
    if inputs.manifest and inputs.manifest.reader.get("legacy"):
        read = dataclasses.replace(read, legacy=True)
    source, held_out = (
        None if given is None else Corpus(given, read, shard_dir=path) for given in (corpus, val_corpus)
    )
    if held_out and (not source or val_docs is not None):
        raise InputError("--val-corpus goes with --corpus, and in place of --val-docs.")
    splits = _find_splits(source, held_out, inputs.manifest, val_docs) if source else None
    if val_docs is None and splits and splits.selection.validation in ("given", "named"):
        val_docs = splits.validation.texts
    elif val_docs is None and inputs.manifest:
        val_docs = inputs.manifest.splits["val"].documents
    elif val_docs is None and splits:
        val_docs = own_head(splits.corpus.sources[0]) or None
    tokens = sum(split.stream.tokens for split in inputs.splits.values())
    with (
        start_workers(threads, scheduler) as workers,
        progress.task("verifying", tokens, "tokens") as advance,
        source.start_pass(workers, None) if source else contextlib.nullcontext() as reading,
    ):
        comparison = Comparison(inputs, splits, reading, workers, advance)
        comparison.run(val_docs)
    run_checks(inputs, comparison, val_docs, report)
    earlier = (inputs.manifest and inputs.manifest.lossy_source) or (splits and splits.lossy_source)
    if earlier:
        report.warn("lossy_source", f"the text came through a lossy tokenizer before ({earlier}).")
    if strict and report.problems:
        report.ok = False
    return report


def _find_splits(
    corpus: Corpus, held_out: Corpus | None, manifest: Manifest | None, val_docs: int | None
) -> Splits:
    """Apply the manifest's selection. Another program's shards are taken to follow the corpus in order."""
    if manifest:
        return Splits(corpus, manifest.selection, held_out)
    is_named = not held_out and val_docs is None and own_validation(corpus) == "named"
    if held_out or is_named:
        return Splits(corpus, Selection("given" if held_out else "named", [0]), held_out)
    return Splits(corpus, Selection("first", [0] * len(corpus.sources)), sources=corpus.sources)
