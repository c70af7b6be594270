"""Arguments that say how to train or to open a tokenizer."""

import click

from bese.alphabets import ALPHABETS
from bese.cli.options import Amount, Command, add_options, threads_option, val_docs_option
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import SPLITS

SPLIT = click.Choice(list(SPLITS))
TRANSFORM = click.Choice(list(TRANSFORMS))

file_split_option = click.option(
    "--split", type=SPLIT, help="For a rank file. Default: a published file's own, or gpt2."
)
file_transform_option = click.option(
    "--transform", type=TRANSFORM, help="For a .model file. Default: caseops if it reserves those markers."
)
special_text_option = click.option(
    "--special-text",
    type=click.Choice(["text", "token", "error"]),
    default="text",
    help="What text that spells a special token is. Default: ordinary text.",
)


def training_options(command: Command) -> Command:
    """Add the keyword arguments of `bese.train`, but for the vocabulary size."""
    return add_options(
        command,
        click.option(
            "--model", type=click.Choice(["bpe", "chars", "wordpiece", "unigram", "sp-bpe"]), default="bpe"
        ),
        click.option("--alphabet", type=click.Choice(list(ALPHABETS)), default="bytes"),
        click.option("--split", type=SPLIT, help="Default: gpt2 for bytes, none for BESE."),
        click.option(
            "--transform",
            type=TRANSFORM,
            default="none",
            help="Write capitals as markers: case is ours, and caseops the challenge's.",
        ),
        click.option(
            "--cross-words-after",
            type=int,
            metavar="N",
            help="Let merges join words once the vocabulary has N ids.",
        ),
        click.option(
            "--whole-characters",
            is_flag=True,
            help="Merge only whole characters. With --split none, the BPE converts to SentencePiece.",
        ),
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
