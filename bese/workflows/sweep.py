"""A sweep trains one kind of tokenizer at several sizes, and measures each on the validation documents."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from bese.corpus.reading import Corpus
from bese.corpus.selection import Request, Splits, choose_splits
from bese.errors import InputError
from bese.extras import require
from bese.formats.files import (
    check_replaceable,
    check_writable,
    parse_json_object,
    read_file,
    write_atomically,
)
from bese.reports.comparison import Measurement, measure
from bese.reports.pictures import plot_sweep
from bese.tokenizer_training.api import train_on
from bese.tokenizer_training.merges import model_from_merges
from bese.tokenizer_training.settings import Settings
from bese.tokenizers import Tokenizer
from bese.tokenizers.loading import check_tokenizer_output
from bese.tokenizers.models.bpe import BpeModel


def run_sweep(
    corpus: Corpus,
    all_settings: Sequence[Settings],
    folder: Path,
    request: Request,
    max_bytes: int | None,
    threads: int | None,
    overwrite: bool = False,
) -> list[Measurement]:
    """Write each tokenizer, sweep.json and sweep.png. The settings differ only in their vocabulary size."""
    require("matplotlib", extra="plots")
    check_writable(folder / "sweep.json")
    if not overwrite and not _holds_sweep(folder):
        check_replaceable(folder / "sweep.json")
        check_replaceable(folder / "sweep.png")
    for settings in all_settings:
        check_tokenizer_output(folder / f"tokenizer_{settings.vocab_size}.json", None, overwrite)
    splits = choose_splits(corpus, request)
    splits.announce()
    if not (text := splits.validation).size:
        raise InputError(
            "there is no text to measure on. Give a corpus with more documents, or raise --val-docs."
        )
    largest_first = sorted(all_settings, key=lambda settings: -settings.vocab_size)
    rows = {}
    for tokenizer in _train_each(splits, largest_first, max_bytes, threads):
        name = f"tokenizer_{tokenizer.vocab_size}.json"  # sizes that the corpus cannot fill become one
        tokenizer.save(folder / name, overwrite=overwrite)
        rows[tokenizer.vocab_size] = measure(name, tokenizer, text)
    ordered = [rows[size] for size in sorted(rows)]
    record = {"tokenizers": [asdict(row) for row in ordered]}
    write_atomically(folder / "sweep.json", json.dumps(record, indent=2).encode())
    title, _, _size = ordered[0].description.rpartition(", ")
    plot_sweep(ordered, title, folder / "sweep.png")
    return ordered


def _holds_sweep(folder: Path) -> bool:
    with contextlib.suppress(ValueError):
        return list(parse_json_object(read_file(folder / "sweep.json", "sweep"))) == ["tokenizers"]
    return False


def _train_each(
    splits: Splits, largest_first: list[Settings], max_bytes: int | None, threads: int | None
) -> Iterator[Tokenizer]:
    largest = train_on(splits, largest_first[0], max_bytes, threads)
    yield largest
    for settings in largest_first[1:]:
        if not isinstance(largest.model, BpeModel):
            yield train_on(splits, settings, max_bytes, threads)
            continue
        # Merges are learned one by one, so a smaller vocabulary's are the first of a larger one's.
        merges = largest.merges[: settings.size_before_specials - settings.alphabet.spelling.size]
        model = model_from_merges(settings, merges, largest.model.bpe.cross_words_after)
        smaller = Tokenizer(model, largest.transforms)
        smaller.provenance = largest.provenance
        yield smaller
