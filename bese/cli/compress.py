from pathlib import Path

import click

from bese.cli.evaluate import mode_option, run_code_option, stride_option
from bese.cli.options import PATH, output_option, overwrite_option
from bese.errors import visible
from bese.extras import require
from bese.formats.files import check_replaceable, check_writable, read_file, write_atomically
from bese.formats.run import RUN_NAME, RUN_TABLE_NAME, TOKEN_TREE_NAME, load_run_summary


def needed_files(run_dir: Path) -> list[Path]:
    """Return the run's files without which nothing decodes. No output may replace them."""
    summary = load_run_summary(run_dir)
    names = (
        RUN_NAME,
        RUN_TABLE_NAME,
        summary.artifact_file,
        summary.tokenizer_file,
        summary.model_file,
        TOKEN_TREE_NAME,
    )
    return [run_dir / name for name in names if name]


@click.command("compress")
@click.argument("run_dir", type=PATH)
@click.argument("file", type=PATH)
@output_option("The compressed file to write.")
@overwrite_option
@mode_option
@stride_option
@run_code_option
def command(
    run_dir: Path,
    file: Path,
    output: Path,
    overwrite: bool,
    mode: str | None,
    stride: int | None,
    run_code: bool,
) -> None:
    """Range-code a file with a run's quantized model, and compare its size with the evaluator's score."""
    check_writable(output, inputs=[file, *needed_files(run_dir)])
    text = read_file(file, "file")
    require("torch", extra="gpt")
    from bese.compression.coding import compress, encode_exactly
    from bese.compression.container import MAGIC, OVERHEAD_BYTES
    from bese.gpt import load_run

    if not overwrite and output.is_file() and not read_file(output, "output").startswith(MAGIC):
        check_replaceable(output)  # It cannot be this command's own result, so the refusal need not wait.
    run = load_run(run_dir, device="cpu", run_code=run_code)
    content = compress(run, text, stride, mode)
    if not overwrite:
        check_replaceable(output, content)
    write_atomically(output, content)
    click.echo(f"{visible(output)}: {len(content):,} bytes for {len(text):,}")
    if text:
        scored = run.score(encode_exactly(run, text), stride=stride, mode=mode, text_bytes=len(text)).val_bpb
        bits = 8 * len(content) / len(text)
        click.echo(
            f"bits per byte: {bits:.4f} in the file, {scored:.4f} by the evaluator ({bits / scored - 1:+.2%})"
        )
        click.echo(
            f"without the {OVERHEAD_BYTES} bytes of header and checksum: "
            f"{bits - 8 * OVERHEAD_BYTES / len(text):.4f}; mode: {run.mode_and_stride(mode, stride)[0]}"
        )
