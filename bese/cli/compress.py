from pathlib import Path

import click

from bese.cli.options import PATH, output_option
from bese.extras import require
from bese.formats.files import check_writable, read_file, write_atomically


@click.command("compress")
@click.argument("run_dir", type=PATH)
@click.argument("file", type=PATH)
@output_option("The compressed file to write.")
@click.option(
    "--stride",
    type=click.IntRange(0),
    help="Sliding-window step; 0 for plain windows. Default: the run's own.",
)
def command(run_dir: Path, file: Path, output: Path, stride: int | None) -> None:
    """Range-code a file with a run's quantized model, and hold its size against the evaluator's score."""
    check_writable(output, inputs=[file])
    text = read_file(file, "file")
    require("torch", extra="gpt")
    import bese
    from bese.compression.coding import compress
    from bese.gpt import load_run

    run = load_run(run_dir, device="cpu")
    content = compress(run, text, stride)
    write_atomically(output, content)
    click.echo(f"{output}: {len(content):,} bytes for {len(text):,}")
    if text:
        tokenizer, bits = bese.load(run.tokenizer_path), 8 * len(content) / len(text)
        scored = run.score([tokenizer.bos_id, *tokenizer.encode(text)], stride=stride).val_bpb
        click.echo(
            f"bits per byte: {bits:.4f} in the file, {scored:.4f} by the evaluator ({bits / scored - 1:+.2%})"
        )
