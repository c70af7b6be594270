import json
from pathlib import Path

import click

import bese
from bese.cli.options import PATH, json_option
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.reports.inspection import describe_shards, describe_tokenizer, shards_as_text, tokenizer_as_text


@click.command("inspect")
@click.argument("path", metavar="TOKENIZER|SHARD_DIR", type=PATH)
@json_option
@file_split_option
@file_transform_option
def command(path: Path, as_json: bool, split: str | None, transform: str | None) -> None:
    """List a tokenizer's vocabulary and merges, or say what a shard folder holds."""
    if path.is_dir():
        facts = describe_shards(path)
        click.echo(json.dumps(facts) if as_json else shards_as_text(facts))
    else:
        facts = describe_tokenizer(bese.load(path, split=split, transform=transform))
        click.echo(json.dumps(facts) if as_json else tokenizer_as_text(facts))
