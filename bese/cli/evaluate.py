"""`bese evaluate`, and the options that it shares with `compress` and `decompress`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from bese.cli.options import PATH
from bese.errors import visible
from bese.extras import require

mode_option = click.option(
    "--mode",
    type=click.Choice(["stream", "documents", "ttt"], case_sensitive=False),
    help="Score one stream, each document alone, or with test-time training. Default: the run's own.",
)
stride_option = click.option(
    "--stride", type=int, help="Sliding-window step; 0 for plain windows. Default: the run's own."
)
run_code_option = click.option("--run-code", is_flag=True, help="Run the MODEL_FILE in the run's folder.")


@click.command("evaluate")
@click.argument("run_dir", type=PATH)
@click.option("--data", type=PATH, help="Shards to score. Default: the run's own.")
@mode_option
@stride_option
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@run_code_option
@click.option("--json", "as_json", is_flag=True, help="Print the score as JSON.")
def command(
    run_dir: Path,
    data: Path | None,
    mode: str | None,
    stride: int | None,
    device: str,
    run_code: bool,
    as_json: bool,
) -> None:
    """Score a saved run's quantized model on validation shards. Under torchrun, the ranks share the work."""
    require("torch", extra="gpt")
    from bese.gpt.saved_run import load_run_on_ranks

    with load_run_on_ranks(run_dir, device, run_code) as (run, rank):
        score, label = run.evaluate(data, stride=stride, mode=mode)
    if rank > 0:
        return
    mode, stride = run.mode_and_stride(mode, stride)
    if as_json:
        how = {"eval_stride": stride, "eval_mode": mode, "label": label}
        click.echo(json.dumps(asdict(score) | how, indent=2))
    else:
        click.echo(f"score_label: {visible(label)}")
        click.echo(
            f"val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f} tokens:{score.tokens} "
            f"bytes:{score.bytes} eval_stride:{stride}" + (f" eval_mode:{mode}" if mode != "stream" else "")
        )
