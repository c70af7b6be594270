from pathlib import Path

import click

import bese
from bese.cli import options
from bese.errors import AccountingError, visible
from bese.extras import require
from bese.formats.files import lock_folder


@click.command("experiment")
@options.corpus_argument
@click.option(
    "--tokenizer", "files", multiple=True, required=True, type=options.PATH, help="Repeat it for each."
)
@options.output_option("The experiment's folder. Use it again to go on, or to add tokenizers and seeds.")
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
    "--set", "overrides", metavar="NAME=VALUE", multiple=True, help="Change a setting of train_gpt.py."
)
@click.option(
    "--jobs", type=click.IntRange(1), help="Runs at a time. Default: one for each core, or with h100 one."
)
@click.option(
    "--gpus", type=click.IntRange(1), default=1, show_default=True, help="For each run, under torchrun."
)
@options.val_docs_option
@options.reader_options
def command(
    corpus: list[bese.Location],
    files: tuple[Path, ...],
    output: Path,
    seeds: list[int],
    preset: str,
    gpt_presets: tuple[str, ...],
    seconds: float | None,
    overrides: tuple[str, ...],
    jobs: int | None,
    gpus: int,
    val_docs: int | None,
    read: bese.ReadOptions,
) -> None:
    """Train a GPT on the same text for each tokenizer, preset and seed, at equal compute or equal time."""
    tokenizers = {file.stem: bese.load(file) for file in files}
    if len(tokenizers) < len(files):
        raise bese.InputError(
            "two tokenizer files have the same name, which also names their results. Rename one."
        )
    if any(location.name == "-" for location in corpus):
        raise bese.InputError(
            "an experiment reads its corpus several times, so it cannot take stdin. Give a file."
        )
    require("torch", extra="gpt")
    require("matplotlib", extra="plots")
    from bese.workflows.experiment import Experiment
    from bese.workflows.experiment_results import write_results
    from bpe_fast.threads import thread_count

    settings = {name.lower(): value for name, _, value in (override.partition("=") for override in overrides)}
    with lock_folder(output):
        experiment = Experiment(output, preset, settings, seconds)
        runs = [
            experiment.plan_run(name, tokenizer.vocab_size, seed, gpt_preset)
            for seed in dict.fromkeys(seeds)
            for name, tokenizer in tokenizers.items()
            for gpt_preset in dict.fromkeys(gpt_presets or [None])
        ]
        try:
            for name, tokenizer in tokenizers.items():
                experiment.prepare(name, tokenizer, corpus, val_docs, read)
        except AccountingError as failure:
            click.echo(f"error: {failure}", err=True)
            raise SystemExit(1) from None
        experiment.train(runs, jobs or (thread_count(None) if preset == "cpu" else 1), gpus)
        click.echo(f"{write_results(output)}\n\nThe picture is {visible(output / 'results.png')}.")
