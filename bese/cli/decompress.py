from pathlib import Path

import click

from bese.cli.compress import needed_files
from bese.cli.evaluate import run_code_option
from bese.cli.options import PATH, output_option, overwrite_option
from bese.errors import visible
from bese.extras import require
from bese.formats.files import check_replaceable, check_writable, read_file, write_atomically


@click.command("decompress")
@click.argument("run_dir", type=PATH)
@click.argument("file", type=PATH)
@output_option("The restored file to write.")
@overwrite_option
@run_code_option
def command(run_dir: Path, file: Path, output: Path, overwrite: bool, run_code: bool) -> None:
    """Restore a file that `bese compress` wrote with the same run. The file knows its mode and stride."""
    check_writable(output, inputs=[file, *needed_files(run_dir)])
    content = read_file(file, "compressed file")
    require("torch", extra="gpt")
    from bese.compression.coding import decompress
    from bese.compression.container import short_digest, split_file
    from bese.gpt import load_run
    from bese.legacy.compressed_file import decompress_version_1

    header, words = split_file(content, str(file))
    if not overwrite and output.is_file() and short_digest(read_file(output, "output")) != header.text_digest:
        check_replaceable(output)
    if header.version == 1:  # Such a file must open even if `load_run` now refuses the run's edited script.
        text = decompress_version_1(run_dir, header, words, str(file))
    else:
        text = decompress(load_run(run_dir, device="cpu", run_code=run_code), content, str(file))
    write_atomically(output, text)
    click.echo(f"{visible(output)}: {len(text):,} bytes", err=True)
