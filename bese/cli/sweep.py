from pathlib import Path
from typing import Any

import click

import bese
from bese.cli import options
from bese.cli.tokenizer_options import training_options
from bese.corpus.reading import Corpus
from bese.errors import visible
from bese.reports.comparison import as_table
from bese.tokenizer_training.settings import check_settings
from bese.workflows.sweep import run_sweep


@click.command("sweep")
@options.corpus_argument
@click.option("--vocab-sizes", required=True, type=options.Numbers(), help="Such as 512,1024,4096.")
@options.output_option("The folder for the tokenizers, the figures and the picture.")
@training_options
@options.reader_options
def command(
    corpus: list[bese.Location],
    vocab_sizes: list[int],
    output: Path,
    val_docs: int | None,
    max_bytes: int | None,
    threads: int | None,
    read: bese.ReadOptions,
    **kind: Any,
) -> None:
    """Train at each size, measure on the validation documents, and draw the trade-off."""
    after = kind.pop("cross_words_after")
    check_settings(vocab_size=max(vocab_sizes), cross_words_after=after, **kind)
    # A vocabulary that ends before that many ids has no merges across words.
    sizes = [
        check_settings(vocab_size=size, cross_words_after=after and min(after, size), **kind)
        for size in set(vocab_sizes)
    ]
    rows = run_sweep(Corpus(corpus, read), sizes, output, val_docs, max_bytes, threads)
    click.echo(f"{as_table(rows).to_text()}\nThe picture is {visible(output / 'sweep.png')}.")
