"""`bese export` writes a corpus as training shards."""

from pathlib import Path
from typing import Any

import click

import bese
from bese.cli import options
from bese.cli.tokenizer_options import file_split_option, file_transform_option, special_text_option
from bese.formats.shard_formats import SHARD_FORMATS
from bese.reports.inspection import shards_as_text
from bese.storage.stored_file import name_of


@click.command("export")
@options.corpus_argument
@click.option(
    "--tokenizer", "tokenizer_file", required=True, type=options.PATH, help="Encode with this file or folder."
)
@options.output_option("Write the shards into this folder.")
@options.val_corpus_option
@options.val_docs_option
@options.weights_option("training tokens")
@click.option("--shuffle", type=click.IntRange(0), metavar="SEED", help="Shuffle the training documents.")
@click.option("--dedup", is_flag=True, help="Keep only the first of equal training documents.")
@click.option(
    "--leaks",
    type=click.Choice(["drop", "keep"], case_sensitive=False),
    default="drop",
    show_default=True,
    help="Drop or keep the training documents that copy validation text.",
)
@click.option(
    "--shard-format",
    type=click.Choice(list(SHARD_FORMATS), case_sensitive=False),
    default="golf",
    show_default=True,
    help="Write the files that this trainer reads.",
)
@click.option(
    "--eos", is_flag=True, help="End each document with EOS. Formats other than golf and llmc always do."
)
@click.option(
    "--shard-tokens",
    type=options.AmountType(),
    default="100M",
    show_default=True,
    help="Put this many tokens in a shard.",
)
@click.option(
    "--max-tokens", type=options.AmountType(), help="End the training split within this many tokens."
)
@click.option("--prefix", default="fineweb", show_default=True, help="Begin the shards' names with this.")
@click.option("--overwrite", is_flag=True, help="Replace another export in the folder.")
@special_text_option
@file_split_option
@file_transform_option
@options.threads_option
@options.scheduler_option
@options.reader_options
def command(
    corpus: list[bese.Location],
    tokenizer_file: Path,
    output: Path,
    split: str | None,
    transform: str | None,
    **rest: Any,
) -> None:
    """Write a corpus as shards, with a byte table. Run it again to finish an interrupted export."""
    tokenizer = bese.load(tokenizer_file, split=split, transform=transform)
    manifest = bese.export(corpus, tokenizer, output, **rest)
    click.echo(shards_as_text(manifest, str(output), [name_of(source.name) for source in corpus]))
