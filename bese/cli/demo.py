from pathlib import Path

import click

import bese
from bese.cli.options import PATH, corpus_option
from bese.workflows.demo import run_demo


@click.command("demo")
@corpus_option("Your own text. Default: the State of the Union addresses since 1961.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    default="runs/demo",
    show_default=True,
    help="Replaces an earlier demo there.",
)
def command(corpus: list[bese.Location], output: Path) -> None:
    """Train three tokenizers, export and verify their shards, then train a small GPT and score it."""
    raise SystemExit(0 if run_demo(corpus, output, click.echo) else 1)
