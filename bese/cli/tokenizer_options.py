"""These options say how to train a tokenizer, or how to open one."""

import click

from bese.alphabets import ALPHABETS
from bese.cli.options import (
    AmountType,
    Command,
    add_options,
    threads_option,
    val_corpus_option,
    val_docs_option,
    weights_option,
)
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.split import SPLITS

SPLITS_HELP = f"One of {', '.join(SPLITS)}, or regex:PATTERN."
TRANSFORM = click.Choice(list(TRANSFORMS))

file_split_option = click.option(
    "--split", metavar="NAME", help=f"The split of a rank file that is not a published one. {SPLITS_HELP}"
)
file_transform_option = click.option(
    "--transform",
    type=TRANSFORM,
    help="The transform in front of a .model file. Default: caseops if the file reserves its markers.",
)
special_text_option = click.option(
    "--special-text",
    type=click.Choice(["text", "token", "error"]),
    default="text",
    help="Read a special token's text as ordinary text (the default), as that token, or as an error.",
)


def training_options(command: Command) -> Command:
    """Add an option for each keyword argument of `bese.train`, except the vocabulary size."""
    return add_options(
        command,
        click.option(
            "--model",
            type=click.Choice(["bpe", "chars", "wordpiece", "unigram", "sp-bpe"]),
            default="bpe",
            help="The kind of tokenizer. Default: bpe.",
        ),
        click.option(
            "--alphabet",
            type=click.Choice(list(ALPHABETS)),
            default="bytes",
            help="The symbols that BPE starts from. Default: bytes.",
        ),
        click.option(
            "--split",
            metavar="NAME",
            help=f"The pieces that merges stay within. {SPLITS_HELP} Default: gpt2, or none for BESE.",
        ),
        click.option(
            "--transform",
            type=TRANSFORM,
            default="none",
            help="Lower the capitals and mark them: case is our way, and caseops the challenge's.",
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
            "--special",
            "special_tokens",
            metavar="TEXT",
            multiple=True,
            help="Add a special token. Repeat it for more.",
        ),
        click.option(
            "--recipe",
            type=click.Choice(["exact", "challenge"]),
            default="exact",
            help="For unigram and sp-bpe: keep every byte, or use the challenge's lossy settings.",
        ),
        val_corpus_option,
        val_docs_option,
        weights_option("sampled bytes"),
        click.option(
            "--max-bytes",
            type=AmountType(),
            help="Train on a sample of this size if the corpus is larger. Default: 100M to 1G, by model.",
        ),
        threads_option,
    )
