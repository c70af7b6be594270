from pathlib import Path
from typing import Any

import click

import bese
from bese.cli.options import corpus_argument, output_option, reader_options
from bese.cli.tokenizer_options import training_options
from bese.corpus.selection.selector import local_inputs
from bese.errors import visible
from bese.formats.files import check_writable


@click.command("train")
@corpus_argument
@output_option("The tokenizer file to write.")
@click.option("--vocab-size", type=int, help="All ids. Default: 1,024 for bytes, 288 for BESE.")
@training_options
@reader_options
def command(corpus: list[bese.Location], output: Path, **options: Any) -> None:
    """Train a tokenizer on files, folders, globs, URLs or - for stdin."""
    check_writable(output, inputs=local_inputs(corpus, options["read"]))
    tokenizer = bese.train(corpus, **options)
    tokenizer.save(output)
    click.echo(
        f"{visible(output)}: {tokenizer.description}, {'lossless' if tokenizer.lossless else 'LOSSY'}",
        err=output.parts[:2] == ("/", "dev"),
    )
