"""The `bese` command starts here. It imports a subcommand only to run it, so that `--help` is instant."""

import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from bese import progress
from bese.errors import BeseWarning, InputError, visible, without_secrets

# Each name is a module of this package that defines `command`.
COMMANDS = {
    "demo": "Go from text to bits per byte on a small corpus.",
    "train": "Train a tokenizer on a corpus.",
    "encode": "Turn text into ids.",
    "decode": "Turn ids into text.",
    "inspect": "Describe a tokenizer or a shard folder.",
    "export": "Write a corpus as training shards.",
    "verify": "Check the byte accounting of a shard folder.",
    "convert": "Write a tokenizer for another program.",
    "compare": "Measure tokenizers on held-out text.",
    "sweep": "Measure one kind of tokenizer at several sizes.",
    "fetch": "Download the challenge's data.",
    "train-gpt": "Train a GPT on shards, and score it.",
    "evaluate": "Score a run or a Hugging Face model.",
    "sample": "Write text with a saved run.",
    "plot": "Draw the loss curves of runs.",
    "compress": "Compress a file with a saved run.",
    "decompress": "Restore a compressed file.",
    "experiment": "Compare tokenizers or settings, by training with each.",
    "record": "Pack runs into a submission, or check one.",
}
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141
SECONDS_TO_TIDY_UP = 0.6
FIRST_LINE_SECONDS, LINE_SECONDS = 2, 10


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = f"bese.cli.{cmd_name.replace('-', '_')}"
        return importlib.import_module(module).command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and turn each expected failure into one message and its exit status."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Without this, the flush at exit would fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(BROKEN_PIPE)
        except InputError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(BAD_INPUT)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            cause = visible(without_secrets(f"{place}{error.strerror or error}"))
            click.echo(f"error: {cause}. Mend that and run the command again.", err=True)
            ctx.exit(BAD_INPUT)
        except click.UsageError as error:
            if not isinstance(error, click.exceptions.NoArgsIsHelpError):  # Its message is the help page.
                error.message = visible(without_secrets(error.message))  # type: ignore[misc]
            raise
        except MemoryError:
            click.echo(
                "error: out of memory. Use smaller documents, fewer --threads or a lower --max-bytes.",
                err=True,
            )
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(INTERRUPTED)


class NoticeHandler(logging.Handler):
    """This handler looks `sys.stderr` up for each message, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(visible(without_secrets(record.getMessage())), file=sys.stderr, flush=True)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bese")
def cli() -> None:
    """Train tokenizers, export training shards, and verify bits per byte."""
    for package in ("bese", "bpe_fast"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [NoticeHandler()]
    warnings.showwarning = _show_warning
    warnings.simplefilter("always", BeseWarning)
    progress.display = show_progress


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {visible(message)}", file=sys.stderr, flush=True)


@contextmanager
def show_progress(label: str, total: int | None, unit: str) -> Iterator[progress.Advance]:
    """Show progress on stderr, as a bar on a terminal and as an occasional line in a log."""
    label = visible(without_secrets(label))
    if not sys.stderr.isatty():
        yield _log_lines(label, total, unit)
        return
    from rich import progress as bars
    from rich.console import Console

    amount = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    if unit != "bytes":
        amount = [bars.TextColumn(f"{{task.completed:,}} {unit}")] if total else []
    clock = bars.TimeRemainingColumn() if total else bars.TimeElapsedColumn()
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), *amount, clock
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)


def _log_lines(label: str, total: int | None, unit: str) -> progress.Advance:
    due = time.monotonic() + FIRST_LINE_SECONDS

    def advance(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_SECONDS
            share = f" of {total:,}" if total else ""
            print(f"{label}: {done:,}{share} {unit}", file=sys.stderr, flush=True)

    return advance


def _exit_soon_after_interrupt() -> None:
    """Exit shortly after Ctrl-C, even if the compiler or a blocked read delays the KeyboardInterrupt."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)

    def watch() -> None:
        while os.read(read_end, 1)[0] != signal.SIGINT:
            pass
        time.sleep(SECONDS_TO_TIDY_UP)
        os._exit(INTERRUPTED)

    def report_unraisable(event: Any) -> None:
        if event.exc_type is not KeyboardInterrupt:  # It may be raised inside a compiler's callback.
            sys.__unraisablehook__(event)

    sys.unraisablehook = report_unraisable
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    gc.set_threshold(100_000)  # Imports make many objects and no garbage.
    _exit_soon_after_interrupt()
    try:
        cli(prog_name="bese")
    finally:
        gc.freeze()  # Else the last collections would walk all of Numba's objects, for a fifth of a second.
