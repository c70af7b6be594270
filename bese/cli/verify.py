import json
from pathlib import Path
from typing import Any

import click

import bese
from bese.cli import options
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.shards.manifest import find_manifest


class BosId(click.ParamType):
    name = "n|none"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if str(value).lower() == "none":
            return "none"
        try:
            return int(value)
        except ValueError:
            self.fail(f"{value!r} is neither an id nor none.", param, ctx)


@click.command("verify")
@click.argument("shard_dir", type=options.PATH)
@options.corpus_option("The source text. Repeat it for several, in their order.")
@options.val_corpus_option
@click.option("--tokenizer", type=options.PATH, help="The shards' tokenizer. Default: the copy beside them.")
@click.option(
    "--lut", type=options.PATH, help="Check this byte table (.npz, .npy or .pt), not the tokenizer's."
)
@click.option("--val-docs", type=click.IntRange(0), help="How many documents the validation set should have.")
@click.option(
    "--bos-id",
    type=BosId(),
    help="The id that opens each document, or none for shards with no marks. Default: the tokenizer's.",
)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@options.json_option
@click.option("--markdown", is_flag=True, help="Print Markdown, for a record's README.")
@file_split_option
@file_transform_option
@options.threads_option
@options.scheduler_option
@options.reader_options
def command(
    shard_dir: Path,
    corpus: list[bese.Location],
    tokenizer: Path | None,
    split: str | None,
    as_json: bool,
    markdown: bool,
    read: bese.ReadOptions,
    **rest: Any,
) -> None:
    """Check that each document counts its source's bytes.

    The exit status is 1 if a check fails.
    """
    if as_json and markdown:
        raise bese.InputError("--json and --markdown exclude each other. Give one.")
    if split and not tokenizer:
        raise bese.InputError("--split says how to read the file that --tokenizer names. Give both.")
    manifest = find_manifest(shard_dir)
    flags = click.get_current_context().params
    given = {name: value for name, value in vars(read).items() if flags.get(name) is not None}
    read = bese.ReadOptions.from_record((manifest.reader if manifest else {}) | given)
    named = bese.load(tokenizer, split=split) if tokenizer and split else tokenizer
    report = bese.verify(shard_dir, corpus or None, tokenizer=named, read=read, **rest)
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
    else:
        click.echo(report.to_markdown() if markdown else report.to_text())
    raise SystemExit(0 if report.ok else 1)
