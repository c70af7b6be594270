from pathlib import Path

import click

from bese.cli.options import overwrite_option
from bese.errors import visible
from bese.reports.curves import plot_curves, sketch_curve


@click.command("plot")
@click.argument("runs", metavar="RUN_DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .png, .svg or .pdf to write.")
@overwrite_option
def command(runs: tuple[Path, ...], output: Path | None, overwrite: bool) -> None:
    """Draw the loss curves of runs, finished or not: in the terminal, or with -o as one picture."""
    if output:
        plot_curves(runs, output, overwrite=overwrite)
    elif overwrite:
        raise click.UsageError("--overwrite needs -o.")
    else:
        click.echo("\n\n".join(f"{visible(run)}\n{sketch_curve(run)}" for run in runs))
