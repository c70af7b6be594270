from pathlib import Path

import click

import bese
from bese.cli.options import PATH, output_option, overwrite_option
from bese.cli.tokenizer_options import file_split_option, file_transform_option
from bese.errors import visible
from bese.formats.files import check_replaceable, check_writable, write_atomically
from bese.tokenizers.conversion import convert, convert_to_folder
from bese.tokenizers.loading import check_tokenizer_output
from bese.tokenizers.published.model_folder import FOLDER_FILES, files_of


@click.command("convert")
@click.argument("tokenizer_file", metavar="TOKENIZER", type=PATH)
@click.option(
    "--to",
    "target",
    required=True,
    type=click.Choice(["hf", "transformers", "tiktoken", "lut", "sentencepiece"]),
    help="hf is a tokenizer.json, transformers a folder for AutoTokenizer, tiktoken a rank file, lut the "
    "challenge's byte table (.npz), and sentencepiece a .model.",
)
@output_option("The file or folder to write.")
@overwrite_option
@file_split_option
@file_transform_option
def command(
    tokenizer_file: Path, target: str, output: Path, overwrite: bool, split: str | None, transform: str | None
) -> None:
    """Write the tokenizer in another program's format, with the same ids."""
    tokenizer = bese.load(tokenizer_file, split=split, transform=transform)
    if target == "transformers":
        _write_folder(
            output, convert_to_folder(tokenizer, tokenizer_file.name), files_of(tokenizer_file), overwrite
        )
        click.echo(f"{visible(output)}: {tokenizer.description}")
        return
    check_writable(output, inputs=files_of(tokenizer_file))
    content = convert(tokenizer, target, tokenizer_file.name)
    if target != "lut":
        check_tokenizer_output(output, content, overwrite)
    elif not overwrite:
        check_replaceable(output, content)
    write_atomically(output, content)
    note = f"; the file does not name its split, which is {tokenizer.split}" if target == "tiktoken" else ""
    click.echo(f"{visible(output)}: {tokenizer.description}{note}")


def _write_folder(folder: Path, files: dict[str, bytes], inputs: list[Path], overwrite: bool) -> None:
    """Write the files, and remove those of an earlier tokenizer, which transformers would read too."""
    stale = [
        path
        for name in FOLDER_FILES
        for path in folder.glob(name)
        if path.name not in {*files, "config.json"}
    ]
    for path in [*(folder / name for name in files), *stale]:
        check_writable(path, inputs)
        if not overwrite:
            check_replaceable(path, files.get(path.name))
    for name, content in files.items():
        write_atomically(folder / name, content)
    for path in stale:
        path.unlink(missing_ok=True)
