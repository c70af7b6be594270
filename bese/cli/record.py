import json
from pathlib import Path
from typing import Any

import click

from bese.submission import AccountingError, check_record, pack_record

PATH = click.Path(path_type=Path)


@click.group("record")
def command() -> None:
    """Pack runs into a challenge submission, or check anyone's."""


@command.command("pack")
@click.argument("run_dirs", metavar="RUN_DIR...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The new folder: records/TRACK/DATE_Name.")
@click.option("--corpus", multiple=True, type=PATH, help="The source text, to prove the byte accounting.")
@click.option("--data", "data_path", type=PATH, help="The runs' shards, if they have moved.")
@click.option("--author", help="Default: git's user.name.")
@click.option("--github-id")
@click.option("--name", help="Default: the folder's name.")
@click.option("--blurb", help="Default: the model's shape.")
def pack(run_dirs: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Make a record folder from runs that differ only in their seed, then check it."""
    try:
        pack_record(run_dirs, output, **options)
    except AccountingError as error:
        click.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
    report = check_record(output)
    click.echo(f"Wrote {output}\n\n{report.to_text()}")
    raise SystemExit(0 if report.ok else 1)


@command.command("check")
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--against", metavar="DIR|BPB", help="The record to beat: its folder, or its val_bpb.")
@click.option("--val-bytes", type=click.IntRange(1), help="The true size of the validation text.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(folder: Path, against: str | None, val_bytes: int | None, as_json: bool) -> None:
    """Check a record folder's files, size, times and claims. Its code is never run."""
    report = check_record(folder, against=against, val_bytes=val_bytes)
    click.echo(json.dumps(report.to_dict(), indent=2) if as_json else report.to_text())
    raise SystemExit(0 if report.ok else 1)
