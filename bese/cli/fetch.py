"""`bese fetch` downloads the challenge's data."""

from pathlib import Path

import click
from click.core import ParameterSource
from rich.filesize import decimal

from bese.cli.options import PATH
from bese.display import count_of
from bese.errors import visible
from bese.workflows.fetch import REPOSITORY, Fetcher


@click.command("fetch")
@click.argument("dataset", type=click.Choice(["fineweb"]))
@click.option(
    "-o", "--output", type=PATH, default="data", show_default=True, help="Download into this folder."
)
@click.option(
    "--shards",
    type=click.IntRange(0),
    help="Fetch the tokenizer, the validation shards and the first N training shards instead.",
    metavar="N",
)
@click.option(
    "--variant", default="sp1024", show_default=True, help="With --shards, fetch this tokenizer's shards."
)
@click.option("--repo", default=REPOSITORY, show_default=True, help="Fetch from this dataset on the Hub.")
@click.option("--revision", help="Use this branch or commit of the dataset.")
@click.option("--dry-run", is_flag=True, help="Print the size and stop.")
def command(
    dataset: str,
    output: Path,
    shards: int | None,
    variant: str,
    repo: str,
    revision: str | None,
    dry_run: bool,
) -> None:
    """Download the challenge's documents (48 GB), or its shards. Run it again to resume a download."""
    is_variant_given = click.get_current_context().get_parameter_source("variant") != ParameterSource.DEFAULT
    if is_variant_given and shards is None:
        raise click.UsageError("--variant chooses among shards. Add --shards N, or leave --variant out.")
    fetcher = Fetcher(output, repo, revision)
    files = fetcher.list_documents() if shards is None else fetcher.list_shards(variant, shards)
    size = sum(file.size for file in files)
    amount = f"{count_of(len(files), 'file')}, {size:,} bytes ({decimal(size)})"
    click.echo(f"{dataset}: {amount}, into {visible(output)}")
    if not dry_run:
        fetcher.fetch(files, click.echo)
