from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import bese
from bese.cli.options import corpus_argument, output_option, reader_options
from bese.cli.tokenizer_options import training_options
from bese.corpus.listing import list_files
from bese.errors import visible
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
    check_writable(output, inputs=_local_files(corpus, any_suffix=options["read"].format == "txt"))
    tokenizer = bese.train(corpus, **options)
    tokenizer.save(output)
    click.echo(
        f"{visible(output)}: {tokenizer.description}, {'lossless' if tokenizer.lossless else 'LOSSY'}",
        err=output.parts[:2] == ("/", "dev"),
    )


def _local_files(corpus: list[bese.Location], any_suffix: bool) -> Iterator[Path]:
    for location in corpus:
        if "://" not in location.name and not holds_shards(Path(location.name)):
            yield from (Path(file.address) for file in list_files(location.name, any_suffix))
