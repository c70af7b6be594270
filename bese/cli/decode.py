import re
import sys
from pathlib import Path

import click

import bese
from bese.cli.options import PATH
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.formats.files import text_encoding


# With unknown options ignored, -1 is reported as a bad id instead of a bad flag.
@click.command("decode", context_settings={"ignore_unknown_options": True})
@click.argument("tokenizer_file", metavar="TOKENIZER", type=PATH)
@click.argument("ids", metavar="[ID]...", nargs=-1)
@file_split_option
@file_transform_option
def command(tokenizer_file: Path, ids: tuple[str, ...], split: str | None, transform: str | None) -> None:
    """Write the bytes that the ids stand for, with no added newline. Without ids, read them from stdin."""
    tokenizer = bese.load(tokenizer_file, split=split, transform=transform)
    if ids:
        text = " ".join(ids)
    else:
        content = sys.stdin.buffer.read()
        text = content.decode(text_encoding(content), "replace")
    words = re.findall(r"[^\s,\[\]]+", text)  # A list that Python printed is accepted too.
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise bese.InputError(f"{word[:40]!r} is no id. Give whole numbers, separated by spaces.")
    tokens = [int(word) for word in words]
    decoded = tokenizer.decode_bytes(tokens)
    # A published vocabulary may skip some ids. The byte counts go first, because `vocab` is slow to build.
    lengths = tokenizer.byte_table().base_bytes
    if skipped := [token for token in tokens if lengths[token] == 0 and not tokenizer.vocab[token]]:
        raise bese.InputError(f"this tokenizer has no token with id {skipped[0]}. Give ids that it made.")
    sys.stdout.buffer.write(decoded)
    sys.stdout.buffer.flush()
