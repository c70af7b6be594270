"""Several commands share these arguments."""

import codecs
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from bese.corpus.options import (
    FORMATS,
    NEWLINES,
    ON_ERROR,
    OPTION_FORMATS,
    TXT_DOCUMENTS,
    Location,
    ReadOptions,
)
from bese.corpus.suffixes import format_by_suffix

Command = Callable[..., Any]

PATH = click.Path(path_type=Path, readable=False)  # The library reports a bad path itself.
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class AmountType(click.ParamType):
    """This type parses a whole number, which may be written 500MB or 1.5G."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(
            r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmg]i?|t)b?)?", str(value).lower().replace("_", "")
        )
        if not found or (amount := int(Decimal(found[1]) * MULTIPLES[found[2] or ""])) < 1:
            self.fail(f"{value!r} is not a size. Give one such as 250000, 500M or 8G.", param, ctx)
        return amount


class NumberListType(click.ParamType):
    name = "n,n,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        if not re.fullmatch(r" *\d+ *(, *\d+ *)*", value):
            self.fail(f"{value!r} is not a list of numbers. Give one such as 512,1024.", param, ctx)
        return [int(item) for item in value.split(",")]


class WeightsType(click.ParamType):
    name = "w,w,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[float]:
        try:
            return [float(item.strip().removesuffix("%")) for item in value.split(",")]
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers. Give one such as 3,1 or 0.7,0.3.", param, ctx)


def as_locations(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> list[Location]:
    return [Location(name) for name in names]


corpus_argument = click.argument("corpus", nargs=-1, required=True, callback=as_locations)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threads_option = click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="Use this many threads. Default: one for each core.",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")
val_docs_option = click.option(
    "--val-docs",
    type=click.IntRange(0),
    metavar="N",
    help="The first N documents are validation. Default: the corpus's own split, or 5% up to 1 MB.",
)
val_corpus_option = click.option(
    "--val-corpus",
    multiple=True,
    metavar="CORPUS",
    callback=lambda *arguments: as_locations(*arguments) or None,
    help="This text is the validation set. Repeat it for several.",
)


def weights_option(unit: str) -> Callable[[Command], Command]:
    return click.option(
        "--weights", type=WeightsType(), help=f"Each source's share of the {unit}, in any scale."
    )


def corpus_option(purpose: str, required: bool = False) -> Callable[[Command], Command]:
    return click.option(
        "--corpus", multiple=True, required=required, metavar="CORPUS", callback=as_locations, help=purpose
    )


def output_option(purpose: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", required=True, type=PATH, help=purpose)


def reader_options(command: Command) -> Command:
    """Add the flags that say how to read a corpus. The command gets them as `read`."""

    @functools.wraps(command)
    def with_read_options(**arguments: Any) -> Any:
        given = {field.name: arguments.pop(field.name, None) for field in dataclasses.fields(ReadOptions)}
        if given["separator"]:
            given["separator"] = re.sub(
                r"\\[nrt\\]", lambda escape: codecs.decode(escape[0], "unicode_escape"), given["separator"]
            )
        read = ReadOptions(**{name: value for name, value in given.items() if value is not None})
        places = [*arguments["corpus"], *(arguments.get("val_corpus") or arguments.get("more_text", ()))]
        _refuse_unused_flags(read, places)
        return command(**arguments, read=read)

    return add_options(
        with_read_options,
        click.option(
            "--format",
            type=click.Choice(FORMATS, case_sensitive=False),
            help="Read the corpus in this format. By default its suffix or content decides.",
        ),
        click.option("--text-field", metavar="NAME", help="Read this field or column. Default: text."),
        click.option(
            "--on-error", type=click.Choice(ON_ERROR), help="Stop at a bad record (the default), or skip it."
        ),
        click.option(
            "--encoding",
            metavar="NAME",
            help="Decode files that have no BOM with this. Default: UTF-8; binary takes any bytes.",
        ),
        click.option(
            "--newlines",
            type=click.Choice(NEWLINES),
            help="Keep CRLF in text and CSV files (the default), or turn it into LF.",
        ),
        click.option(
            "--txt-documents",
            type=click.Choice(TXT_DOCUMENTS),
            help="Cut text files into these units. Default: file.",
        ),
        click.option("--separator", metavar="TEXT", help="Cut text files at this text; \\n is a newline."),
        click.option(
            "--source-tokenizer",
            metavar="FILE",
            help="Decode a corpus of shards that has no manifest with this tokenizer.",
        ),
    )


def _refuse_unused_flags(read: ReadOptions, corpus: list[Location]) -> None:
    if not corpus and read != ReadOptions():
        raise click.UsageError("there is no text to read in this way. Name it with --corpus.")
    kinds = [format_by_suffix(location.name) or "" for location in corpus]
    if not (kinds and all(kinds)) or any(os.path.isdir(place.name) for place in corpus):  # noqa: PTH112
        return  # Only the listing or the content shows the format.
    kinds = kinds if read.format == "auto" else [read.format]
    for name, formats in OPTION_FORMATS.items():
        is_given = getattr(read, name) != getattr(ReadOptions, name)
        if is_given and not any(kind.startswith(formats) for kind in kinds):
            raise click.UsageError(
                f"--{name.replace('_', '-')} does not apply to {kinds[0]} files. Leave it out."
            )


def add_options(command: Command, *options: Callable[[Command], Command]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command
