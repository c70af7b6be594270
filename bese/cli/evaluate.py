import json
from dataclasses import asdict
from pathlib import Path

import click

from bese.extras import require


@click.command("evaluate")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.option("--data", type=click.Path(path_type=Path), help="Shards to score. Default: the run's own.")
@click.option("--stride", type=int, help="Sliding-window step; 0 for plain windows. Default: the run's own.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the score as JSON.")
def command(run_dir: Path, data: Path | None, stride: int | None, device: str, as_json: bool) -> None:
    """Score a saved run's quantized model on validation shards, without training."""
    require("torch", extra="gpt")
    from bese.gpt import load_run

    run = load_run(run_dir, device=device)
    stride = run.config.eval_stride if stride is None else stride
    score, label = run.evaluate(data, stride=stride)
    if as_json:
        click.echo(json.dumps(asdict(score) | {"eval_stride": stride, "label": label}, indent=2))
    else:
        click.echo(f"score_label: {label}")
        click.echo(
            f"val_loss:{score.val_loss:.8f} val_bpb:{score.val_bpb:.8f} "
            f"tokens:{score.tokens} bytes:{score.bytes} eval_stride:{stride}"
        )
