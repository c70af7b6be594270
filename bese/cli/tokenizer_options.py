"""Arguments that say how to train or to open a tokenizer."""

import click

from bese.cli.options import Amount, Command, add_options, threads_option, val_docs_option

SPLIT = click.Choice(["none", "gpt2", "cl100k"])

file_split_option = click.option("--split", type=SPLIT, help="For a .tiktoken file. Default: gpt2.")
special_text_option = click.option(
    "--special-text",
    type=click.Choice(["text", "token", "error"]),
    default="text",
    help="What text that spells a special token is. Default: ordinary text.",
)


def training_options(command: Command) -> Command:
    """The keyword arguments of `bese.train`, but for the vocabulary size."""
    return add_options(
        command,
        click.option(
            "--model", type=click.Choice(["bpe", "chars", "wordpiece", "unigram", "sp-bpe"]), default="bpe"
        ),
        click.option(
            "--alphabet", type=click.Choice(["bytes", "bese", "bese40", "bese-lossless"]), default="bytes"
        ),
        click.option("--split", type=SPLIT, help="Default: gpt2 for bytes, none for BESE."),
        click.option(
            "--special", "special_tokens", metavar="TEXT", multiple=True, help="Add a special token."
        ),
        click.option(
            "--recipe",
            type=click.Choice(["exact", "challenge"]),
            default="exact",
            help="For unigram and sp-bpe: keep every byte, or use the challenge's lossy settings.",
        ),
        val_docs_option,
        click.option(
            "--max-bytes", type=Amount(), help="Sample a larger corpus. Default: 100M to 1G, by model."
        ),
        threads_option,
    )
