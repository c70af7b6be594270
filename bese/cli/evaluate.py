"""`bese evaluate`, and the options that it shares with `compress` and `decompress`."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import click

from bese.cli.options import PATH, as_locations, corpus_option, reader_options
from bese.corpus.options import Location, ReadOptions
from bese.errors import visible
from bese.extras import require
from bese.formats.run import RUN_NAME
from bese.tokenizers.hub import hub_name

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
@click.argument("model", type=PATH)
@click.argument("more_text", metavar="", nargs=-1, callback=as_locations)
@corpus_option("Score each document of this text alone. Repeat it for several.")
@click.option(
    "--context", type=click.IntRange(1), metavar="N", help="With --corpus. Default: the model's own."
)
@click.option("--data", type=PATH, help="Shards to score. Default: the run's own.")
@mode_option
@stride_option
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
@run_code_option
@click.option("--json", "as_json", is_flag=True, help="Print the score as JSON.")
@reader_options
def command(
    model: Path,
    more_text: list[Location],
    corpus: list[Location],
    context: int | None,
    read: ReadOptions,
    data: Path | None,
    mode: str | None,
    stride: int | None,
    device: str,
    run_code: bool,
    as_json: bool,
) -> None:
    """Score a model in bits per byte.

    MODEL is a run's folder, which is scored on validation shards; under torchrun, the ranks share the work.
    With --corpus, it may also be a Hugging Face model's folder, or hf://ORG/NAME.
    """
    if corpus and (data or mode not in (None, "documents")):
        raise click.UsageError("--corpus scores each of its documents alone. Leave out --data and --mode.")
    if corpus and os.environ.get("WORLD_SIZE", "1") != "1":
        raise click.UsageError("--corpus runs in one process. Start it without torchrun.")
    is_foreign = hub_name(model) or ((model / "config.json").exists() and not (model / RUN_NAME).exists())
    if not corpus and (context or more_text or is_foreign):
        raise click.UsageError("there is no text to score in this way. Name it with --corpus.")
    require("torch", extra="transformers" if is_foreign else "gpt")
    if corpus:
        from bese.reports.corpus_score import score_corpus

        text = [*corpus, *more_text]  # A shell's pattern gives --corpus several paths.
        found = score_corpus(
            model, text, context=context, stride=stride, device=device, run_code=run_code, read=read
        )
        figures = (
            f"score_label: {visible(found.label)}\nval_loss:{found.val_loss:.8f} val_bpb:{found.val_bpb:.8f} "
            f"text_bpb:{found.text_bpb:.8f} tokens:{found.tokens} bytes:{found.bytes} "
            f"context:{found.context} eval_stride:{found.eval_stride}"
        )
        click.echo(json.dumps(asdict(found), indent=2) if as_json else figures)
        return
    from bese.gpt.saved_run import load_run_on_ranks

    with load_run_on_ranks(model, device, run_code) as (run, rank):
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
