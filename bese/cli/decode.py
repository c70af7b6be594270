import re
import sys
from pathlib import Path

import click

import bese
from bese.cli.options import PATH
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.formats.files import text_encoding


@click.command(
    "decode", context_settings={"ignore_unknown_options": True}
)  # so that -1 is a bad id, not a flag
@click.argument("tokenizer_file", metavar="TOKENIZER", type=PATH)
@click.argument("ids", metavar="[ID]...", nargs=-1)
@file_split_option
@file_transform_option
def command(tokenizer_file: Path, ids: tuple[str, ...], split: str | None, transform: str | None) -> None:
    """Write the bytes of the ids, or of those on stdin, and nothing else."""
    tokenizer = bese.load(tokenizer_file, split=split, transform=transform)
    typed = b"" if ids else sys.stdin.buffer.read()
    text = " ".join(ids) or typed.decode(text_encoding(typed), "replace")
    words = re.findall(r"[^\s,\[\]]+", text)
    if wrong := next((word for word in words if not re.fullmatch(r"-?[0-9]{1,18}", word)), None):
        raise bese.InputError(f"{wrong[:40]!r} is no id. Give whole numbers, parted by spaces.")
    sys.stdout.buffer.write(tokenizer.decode_bytes([int(word) for word in words]))
    sys.stdout.buffer.flush()
