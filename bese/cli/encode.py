import itertools
import os
import sys
from pathlib import Path

import click

import bese
from bese.cli.options import PATH
from bese.cli.tokenizer_options import file_split_option, file_transform_option, special_text_option
from bese.display import visible

COLOURS = ("bright_cyan", "bright_yellow", "bright_green", "bright_magenta")


@click.command("encode")
@click.argument("tokenizer_file", metavar="TOKENIZER", type=PATH)
@click.argument("text", required=False)
@click.option("--pieces", is_flag=True, help="Show the text cut into tokens, instead of the ids.")
@special_text_option
@file_split_option
@file_transform_option
def command(
    tokenizer_file: Path,
    text: str | None,
    pieces: bool,
    special_text: str,
    split: str | None,
    transform: str | None,
) -> None:
    """Print the ids of TEXT, or of stdin. Put -- before a text that starts with a dash."""
    tokenizer = bese.load(tokenizer_file, split=split, transform=transform)
    source = sys.stdin.buffer.read() if text is None else os.fsencode(text)
    ids = tokenizer.encode(source, special_text=special_text)
    if not pieces:
        click.echo(" ".join(map(str, ids)))
        return
    shown = [
        click.style(visible(tokenizer.vocab[token]), fg="black", bg=colour)
        for token, colour in zip(ids, itertools.cycle(COLOURS))
    ]
    click.echo("|".join(shown))
