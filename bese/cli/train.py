from pathlib import Path
from typing import Any

import click

import bese
from bese.cli.options import PATH, corpus_argument, output_option, overwrite_option, reader_options
from bese.cli.tokenizer_options import training_options
from bese.corpus.listing import local_inputs
from bese.errors import visible
from bese.formats.files import check_writable
from bese.tokenizers.loading import check_tokenizer_output
from bese.tokenizers.published.model_folder import FOLDER_FILES


@click.command("train")
@corpus_argument
@output_option("The tokenizer file to write.")
@click.option(
    "--vocab-size",
    type=int,
    help="The number of ids, with control and special tokens. Default: 1024, or 288 for a BESE alphabet.",
)
@click.option(
    "--extend", metavar="TOKENIZER", type=PATH, help="Go on merging from this BPE, and keep its ids."
)
@overwrite_option
@training_options
@reader_options
def command(corpus: list[bese.Location], output: Path, overwrite: bool, **options: Any) -> None:
    """Train a tokenizer on files, folders, globs, URLs or - for stdin."""
    check_writable(output, inputs=local_inputs([*corpus, *(options["val_corpus"] or [])], options["read"]))
    if (base := options["extend"]) and not overwrite:
        check_writable(output, inputs=[base, *(file for name in FOLDER_FILES for file in base.glob(name))])
    check_tokenizer_output(output, None, overwrite)
    tokenizer = bese.train(corpus, **options)
    tokenizer.save(output, overwrite=overwrite)
    click.echo(
        f"{visible(output)}: {tokenizer.description}, {'lossless' if tokenizer.lossless else 'LOSSY'}"
        + (f"\n{tokenizer.saving}" if tokenizer.saving else ""),
        err=output.parts[:2] == ("/", "dev"),  # the tokenizer itself may be going to stdout
    )
