import json
from dataclasses import asdict
from pathlib import Path

import click

import bese
from bese.cli import options
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.corpus.reading import Corpus
from bese.reports.comparison import MAX_BYTES, MODEL_DIM, as_table, measure, read_held_out, read_unlearned
from bese.tokenizers.loading import load_with_options_that_apply


@click.command("compare")
@click.argument("files", metavar="TOKENIZER...", nargs=-1, required=True, type=options.PATH)
@options.corpus_option(
    "The text. If a tokenizer learned from it, only its validation part counts.", required=True
)
@click.option("--val-docs", type=click.IntRange(1), help="Measure on the first N documents only.")
@click.option(
    "--max-bytes",
    type=options.AmountType(),
    default=MAX_BYTES,
    show_default=True,
    help="Read this much text.",
)
@click.option(
    "--model-dim",
    type=click.IntRange(1),
    default=MODEL_DIM,
    show_default=True,
    help="The model's width, which sets the embedding's size.",
)
@options.json_option
@file_split_option
@file_transform_option
@options.reader_options
def command(
    files: tuple[Path, ...],
    corpus: list[bese.Location],
    val_docs: int | None,
    max_bytes: int,
    model_dim: int,
    as_json: bool,
    split: str | None,
    transform: str | None,
    read: bese.ReadOptions,
) -> None:
    """Measure compression, coverage, round trip, embedding cost and speed.

    --split applies to each rank file that is not a published one, and --transform to each .model.
    """
    tokenizers = [load_with_options_that_apply(file, split, transform) for file in files]
    for name, value in ("split", split), ("transform", transform):
        if value and not any(getattr(tokenizer, name) == value for tokenizer in tokenizers):
            raise click.UsageError(f"--{name} applies to none of these tokenizers. Leave it out.")
    if val_docs and max_bytes != MAX_BYTES:
        raise click.UsageError("--val-docs and --max-bytes both say how much to read. Give one.")
    source = Corpus(corpus, read)
    text = read_held_out(source, val_docs) if val_docs else read_unlearned(source, tokenizers, max_bytes)
    rows = [
        measure(str(file), tokenizer, text, model_dim)
        for file, tokenizer in zip(files, tokenizers, strict=True)
    ]
    if as_json:
        click.echo(json.dumps({"tokenizers": [asdict(row) for row in rows]}, indent=2))
    else:
        click.echo(f"On {text.texts:,} documents, {text.size:,} bytes:\n{as_table(rows).to_text()}")
