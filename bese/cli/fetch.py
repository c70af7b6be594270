from pathlib import Path

import click

from bese.cli.options import PATH
from bese.display import count_of
from bese.errors import visible
from bese.workflows.fetch import REPOSITORY, Fetcher


@click.command("fetch")
@click.argument("dataset", type=click.Choice(["fineweb"]))
@click.option("-o", "--output", type=PATH, default="data", show_default=True, help="The folder to fill.")
@click.option(
    "--shards",
    type=click.IntRange(0),
    help="Instead of the documents: the tokenizer, the validation shards and the first N training shards.",
)
@click.option("--variant", default="sp1024", show_default=True, help="Whose shards.")
@click.option("--repo", default=REPOSITORY, show_default=True, help="The dataset on the Hub.")
@click.option("--revision", help="A branch or commit of it.")
@click.option("--dry-run", is_flag=True, help="Only say the size.")
def command(
    dataset: str,
    output: Path,
    shards: int | None,
    variant: str,
    repo: str,
    revision: str | None,
    dry_run: bool,
) -> None:
    """Download the challenge's documents (48 GB), or its shards. Run it again to go on after a break."""
    fetcher = Fetcher(output, repo, revision)
    files = fetcher.list_documents() if shards is None else fetcher.list_shards(variant, shards)
    size = sum(file.size for file in files)
    amount = f"{count_of(len(files), 'file')}, {size:,} bytes ({size / 1e9:.1f} GB)"
    click.echo(f"{dataset}: {amount}, into {visible(output)}")
    if not dry_run:
        fetcher.fetch(files, click.echo)
