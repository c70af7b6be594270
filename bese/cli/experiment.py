from pathlib import Path

import click

import bese
from bese.cli import options
from bese.corpus.listing import refuse_pipes
from bese.errors import AccountingError, visible
from bese.extras import require
from bese.formats.files import lock_folder
from bese.workflows.arms import parse_arms, parse_settings


@click.command("experiment")
@options.corpus_argument
@click.option(
    "--tokenizer",
    "files",
    multiple=True,
    required=True,
    type=options.PATH,
    help="Repeat it for each. The first is the baseline.",
)
@options.output_option(
    "The experiment's folder. Use it again to go on, or to add tokenizers, arms and seeds."
)
@click.option(
    "--arm",
    "arms",
    multiple=True,
    metavar="NAME:SETTING=VALUE,...",
    help="Compare this change with the base.",
)
@click.option("--grid", "grids", multiple=True, metavar="SETTING=V,V,...", help="Add an arm for each value.")
@click.option("--seeds", type=options.NumberListType(), default="1,2,3", show_default=True)
@click.option("--preset", type=click.Choice(["cpu", "h100"]), default="cpu", show_default=True)
@click.option(
    "--gpt-preset",
    "gpt_presets",
    multiple=True,
    type=click.Choice(["small", "record-small", "baseline", "record"]),
    help="A PRESET of train_gpt.py. Repeat it to compare them. Default: small, or with h100 baseline.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    help="Train each run for this long, not for equal steps.",
)
@click.option(
    "--set", "overrides", metavar="NAME=VALUE", multiple=True, help="Change a setting for every arm."
)
@click.option(
    "--jobs", type=click.IntRange(1), help="Runs at a time. Default: one for each core, or with h100 one."
)
@click.option(
    "--gpus", type=click.IntRange(1), default=1, show_default=True, help="For each run, under torchrun."
)
@options.val_docs_option
@options.val_corpus_option
@options.reader_options
def command(
    corpus: list[bese.Location],
    files: tuple[Path, ...],
    output: Path,
    arms: tuple[str, ...],
    grids: tuple[str, ...],
    seeds: list[int],
    preset: str,
    gpt_presets: tuple[str, ...],
    seconds: float | None,
    overrides: tuple[str, ...],
    jobs: int | None,
    gpus: int,
    val_docs: int | None,
    val_corpus: list[bese.Location] | None,
    read: bese.ReadOptions,
) -> None:
    """Tell whether an idea works: train a GPT for each tokenizer, arm and seed, and compare the scores."""
    settings, changes = parse_settings(overrides, "--set"), parse_arms(arms, grids)
    tokenizers = {file.stem: bese.load(file) for file in files}
    if len(tokenizers) < len(files):
        raise bese.InputError(
            "two tokenizer files have the same name, which also names their results. Rename one."
        )
    refuse_pipes([*corpus, *(val_corpus or ())], "an experiment")
    require("torch", extra="gpt")
    require("matplotlib", extra="plots")
    from bese.workflows.experiment import Experiment
    from bese.workflows.experiment_results import write_results
    from bpe_fast.threads import thread_count

    with lock_folder(output):
        experiment = Experiment(output, preset, settings, seconds, changes, gpt_presets)
        runs = experiment.plan_runs(
            {name: tokenizer.vocab_size for name, tokenizer in tokenizers.items()}, seeds
        )
        try:
            for name, tokenizer in tokenizers.items():
                experiment.prepare(name, tokenizer, corpus, val_docs, val_corpus, read)
        except AccountingError as failure:
            click.echo(f"error: {failure}", err=True)
            raise SystemExit(1) from None
        experiment.rehearse(runs)
        failures = experiment.train(runs, jobs or (thread_count(None) if preset == "cpu" else 1), gpus)
        if tables := write_results(output):
            click.echo(f"{tables}\n\nThe picture is {visible(output / 'results.png')}.")
        if failures:
            raise bese.InputError(" ".join(failures))
