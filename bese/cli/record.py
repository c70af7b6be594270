import json
from pathlib import Path
from typing import Any

import click

from bese.cli.options import PATH, corpus_option, val_corpus_option
from bese.errors import visible
from bese.submission import AccountingError, Leaderboard, check_record, check_records, pack_record
from bese.submission.folder import holds_records
from bese.submission.pack import try_record
from bese.submission.shipped_code import repack_script


@click.group("record")
def command() -> None:
    """Pack runs into a challenge submission, or check anyone's."""


@command.command("pack")
@click.argument("run_dirs", metavar="RUN_DIR...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The new folder: records/TRACK/DATE_Name.")
@corpus_option("The source text, to prove the byte accounting. Repeat it for several, in their order.")
@val_corpus_option
@click.option("--data", "data_path", type=PATH, help="The runs' shards, if they have moved.")
@click.option("--author", help="The author's name. Default: git's user.name.")
@click.option("--github-id", help="The author's GitHub name, for submission.json.")
@click.option("--name", help="The record's title. Default: the folder's name.")
@click.option("--blurb", help="A one-line summary. Default: the model's shape.")
@click.option("--dry-run", is_flag=True, help="Check the runs against the caps. Verify and write nothing.")
def pack(run_dirs: tuple[Path, ...], output: Path, dry_run: bool, **options: Any) -> None:
    """Make a record folder from runs, and check it.

    The runs must differ only in their seed.
    """
    if dry_run:
        if any([options.pop("corpus"), options.pop("val_corpus")]):
            raise click.UsageError("--dry-run reads no corpus. Leave out --corpus and --val-corpus.")
        report = try_record(run_dirs, output, **options)
    else:
        try:
            pack_record(run_dirs, output, **options)
        except AccountingError as error:
            click.echo(f"error: {visible(error)}", err=True)
            raise SystemExit(1) from None
        click.echo(f"Wrote {visible(output)}\n")
        report = check_record(output)
    click.echo(report.to_text())
    raise SystemExit(0 if report.ok else 1)


@command.command("repack")
@click.argument("folder", metavar="DIR", type=PATH)
def repack(folder: Path) -> None:
    """Pack an edited train_gpt_source.py again.

    DIR is the folder that holds it. The train_gpt.py in DIR is replaced.
    """
    script = repack_script(folder)
    click.echo(f"Wrote {visible(script)}: {script.stat().st_size:,} bytes")


@command.command("check")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option("--against", metavar="DIR|BPB", help="The record to beat: its folder, or its val_bpb.")
@click.option(
    "--val-bytes",
    type=click.IntRange(1),
    metavar="N",
    help="The validation text's size, if not the official one.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--markdown", "as_markdown", is_flag=True, help="Print a table for a pull request.")
def check(paths: tuple[Path, ...], as_json: bool, as_markdown: bool, **options: Any) -> None:
    """Check the files, size, times, claims, bytes and leaks of records. Their code is never run.

    Each PATH is a record's folder or a folder of records. Several records give one table, sorted by score.
    """
    if as_json and as_markdown:
        raise click.UsageError("--json and --markdown are two forms of the report. Choose one.")
    if len(paths) == 1 and not holds_records(paths[0]):
        report = check_record(paths[0], **options)
        board = Leaderboard({paths[0]: report})
        output = json.dumps(report.to_dict(), indent=2) if as_json else report.to_text()
    else:
        board = check_records(paths, **options)
        output = json.dumps(board.to_list(), indent=2) if as_json else board.to_text()
    click.echo(board.to_markdown() if as_markdown else output)
    raise SystemExit(0 if board.ok else 1)
