from pathlib import Path
from typing import Any

import click

import bese
from bese.cli.options import corpus_argument, output_option, reader_options, training_options
from bese.corpus.listing import list_files
from bese.formats.files import check_writable
from bese.formats.shard import holds_shards


@click.command("train")
@corpus_argument
@output_option("The tokenizer file to write.")
@click.option("--vocab-size", type=int, help="All ids. Default: 1,024 for bytes, 288 for BESE.")
@training_options
@reader_options
def command(corpus: list[bese.Location], output: Path, **options: Any) -> None:
    """Train a tokenizer on files, folders, globs, URLs or - for stdin."""
    local = (location.name for location in corpus if output.is_file() and "://" not in location.name)
    files = (
        file
        for name in local
        if not holds_shards(Path(name))
        for file in list_files(name, options["read"].format == "txt")
    )
    check_writable(output, inputs=(Path(file.address) for file in files))
    tokenizer = bese.train(corpus, **options)
    tokenizer.save(output)
    click.echo(
        f"{output}: {tokenizer.description}, {'lossless' if tokenizer.lossless else 'LOSSY'}",
        err=output.parts[:2] == ("/", "dev"),
    )
