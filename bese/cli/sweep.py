from pathlib import Path
from typing import Any

import click

import bese
from bese.cli import options
from bese.cli.tokenizer_options import training_options
from bese.corpus.reading import Corpus
from bese.corpus.selection import Request
from bese.errors import visible
from bese.reports.comparison import as_table
from bese.tokenizer_training.settings import check_settings
from bese.workflows.sweep import run_sweep


@click.command("sweep")
@options.corpus_argument
@click.option(
    "--vocab-sizes",
    required=True,
    type=options.NumberListType(),
    help="The numbers of ids to try, such as 512,1024,4096.",
)
@options.output_option("The folder for the tokenizers, the figures and the picture.")
@options.overwrite_option
@training_options
@options.reader_options
def command(
    corpus: list[bese.Location],
    vocab_sizes: list[int],
    output: Path,
    overwrite: bool,
    cross_words_after: int | None,
    val_corpus: list[bese.Location] | None,
    val_docs: int | None,
    weights: list[float] | None,
    max_bytes: int | None,
    threads: int | None,
    read: bese.ReadOptions,
    **training_flags: Any,
) -> None:
    """Train a tokenizer at several sizes, and compare them on the validation documents."""
    all_settings = []
    for size in sorted(set(vocab_sizes), reverse=True):
        after = cross_words_after
        if after and size < max(vocab_sizes):
            after = min(after, size)  # a smaller vocabulary may end before any merge crosses words
        all_settings.append(check_settings(vocab_size=size, cross_words_after=after, **training_flags))
    request = Request(val_docs, Corpus(val_corpus, read) if val_corpus else None, weights)
    rows = run_sweep(Corpus(corpus, read), all_settings, output, request, max_bytes, threads, overwrite)
    click.echo(f"{as_table(rows).to_text()}\nThe picture is {visible(output / 'sweep.png')}.")
