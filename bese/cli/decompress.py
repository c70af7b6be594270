from pathlib import Path

import click

from bese.cli.options import PATH, output_option
from bese.extras import require
from bese.formats.files import check_writable, read_file, write_atomically


@click.command("decompress")
@click.argument("run_dir", type=PATH)
@click.argument("file", type=PATH)
@output_option("The restored file to write.")
def command(run_dir: Path, file: Path, output: Path) -> None:
    """Restore a file that `bese compress` wrote with the same run."""
    check_writable(output, inputs=[file])
    content = read_file(file, "compressed file")
    require("torch", extra="gpt")
    from bese.compression.coding import decompress
    from bese.gpt import load_run

    text = decompress(load_run(run_dir, device="cpu"), content, str(file))
    write_atomically(output, text)
    click.echo(f"{output}: {len(text):,} bytes", err=True)
