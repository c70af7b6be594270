import json
from pathlib import Path

import click

import bese
from bese.cli.options import PATH, json_option
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.reports.inspection import describe_shards, describe_tokenizer, shards_as_text, tokenizer_as_text
from bese.shards.folder import holds_shards
from bese.tokenizers.published.model_folder import TOKENIZER_FILES


@click.command("inspect")
@click.argument("path", metavar="TOKENIZER|SHARD_DIR", type=PATH)
@json_option
@file_split_option
@file_transform_option
def command(path: Path, as_json: bool, split: str | None, transform: str | None) -> None:
    """List a tokenizer's vocabulary and merges, or say what a shard folder holds."""
    if path.is_dir() and not _is_model_folder(path):
        if split or transform:
            raise click.UsageError("--split and --transform say how to read a tokenizer. Leave them out.")
        facts = describe_shards(path)
        click.echo(json.dumps(facts) if as_json else shards_as_text(facts))
    else:
        facts = describe_tokenizer(bese.load(path, split=split, transform=transform))
        click.echo(json.dumps(facts) if as_json else tokenizer_as_text(facts))


def _is_model_folder(path: Path) -> bool:
    has_tokenizer = any(any(path.glob(pattern)) for pattern in TOKENIZER_FILES)
    return has_tokenizer and not holds_shards(path, has_tokenizer)
