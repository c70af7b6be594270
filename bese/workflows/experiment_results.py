"""Write the table and the picture of every finished run in an experiment's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

from bese.display import Table
from bese.formats.files import write_atomically
from bese.formats.run import RUN_NAME, RunSummary, load_run_summary
from bese.reports.pictures import plot_scores
from bese.workflows.experiment import ACCOUNTING_NAME


@dataclass(frozen=True)
class MeanResult:
    tokenizer: str
    lossless: bool
    vocab_size: int
    mlp_width: int
    parameters: int
    tokens_seen: int
    bytes_seen: int  # This is the tokens seen, times the training split's bytes per token.
    epochs: float
    val_bpb: dict[int, float]  # The keys are the seeds.
    mean: float
    spread: float | None  # This is the seeds' standard deviation.
    omitted_bits_per_byte: float | None  # `verify` estimates what a lossy tokenizer leaves out.
    preset: str
    steps: int  # This and the other counts are means, since a time limit gives each seed its own.
    train_seconds: float
    unquantized_mean: float  # This is from the float weights, with plain windows.


def write_results(folder: Path) -> str:
    """Write results.json, results.md and results.png, and return the tables as text."""
    tokenizer_folders = [path.parent for path in sorted(folder.glob(f"*/{ACCOUNTING_NAME}"))]
    results = [result for tokenizer_folder in tokenizer_folders for result in _collect(tokenizer_folder)]
    results.sort(key=lambda result: result.mean)
    several_presets = len({result.preset for result in results}) > 1
    lossless = [result for result in results if result.lossless]
    lossy = [result for result in results if not result.lossless]
    write_atomically(
        folder / "results.json", json.dumps({"tokenizers": list(map(asdict, results))}, indent=2).encode()
    )
    lossless_scores, lossy_scores = (
        {_name(result, several_presets): list(result.val_bpb.values()) for result in group}
        for group in (lossless, lossy)
    )
    plot_scores(lossless_scores, lossy_scores, folder / "results.png")
    groups = {"Lossless:": lossless, "LOSSY, so not comparable with those:": lossy}
    tables = {title: _as_table(group, several_presets) for title, group in groups.items() if group}
    write_atomically(
        folder / "results.md",
        "\n".join(f"{title}\n\n{table.to_markdown()}\n" for title, table in tables.items()).encode(),
    )
    return "\n\n".join(f"{title}\n{table.to_text()}" for title, table in tables.items())


def _name(result: MeanResult, several_presets: bool) -> str:
    return f"{result.tokenizer} ({result.preset})" if several_presets else result.tokenizer


def _collect(folder: Path) -> list[MeanResult]:
    """Return one result for each preset that has finished runs with this tokenizer."""
    accounting = json.loads((folder / ACCOUNTING_NAME).read_bytes())
    by_preset: dict[str, list[RunSummary]] = {}
    for path in sorted(folder.glob(f"*/{RUN_NAME}")):
        run = load_run_summary(path.parent)
        by_preset.setdefault(run.settings["preset"], []).append(run)
    return [_summarize(folder.name, accounting, runs) for runs in by_preset.values()]


def _summarize(tokenizer: str, accounting: dict, runs: list[RunSummary]) -> MeanResult:
    scores = {run.settings["seed"]: run.score.val_bpb for run in runs}
    first, train = runs[0], accounting["splits"]["train"]
    steps = round(fmean(run.steps for run in runs))
    tokens = steps * first.settings["train_batch_tokens"]
    return MeanResult(
        tokenizer=tokenizer,
        lossless=bool(accounting["lossless"]) and "LOSSY" not in first.label,
        vocab_size=first.settings["vocab_size"],
        mlp_width=first.settings["mlp_hidden"],
        parameters=first.parameters,
        tokens_seen=tokens,
        bytes_seen=round(tokens / train["tokens"] * train["source_bytes"]),
        epochs=tokens / train["tokens"],
        val_bpb=scores,
        mean=fmean(scores.values()),
        spread=stdev(scores.values()) if len(scores) > 1 else None,
        omitted_bits_per_byte=accounting["loss"] and accounting["loss"]["estimated_bits_per_byte"],
        preset=first.settings["preset"],
        steps=steps,
        train_seconds=fmean(run.train_seconds for run in runs),
        unquantized_mean=fmean(run.unquantized_score.val_bpb for run in runs),
    )


def _as_table(results: list[MeanResult], several_presets: bool) -> Table:
    header = ["tokenizer", "ids", "MLP width", "parameters", "bytes seen", "epochs", "seeds"]
    header += ["as floats", "val_bpb", "spread"]
    if not results[0].lossless:
        header.append("omitted (estimate)")
    rows = []
    for result in results:
        counts = result.vocab_size, result.mlp_width, result.parameters, result.bytes_seen
        figures = [result.unquantized_mean, result.mean, result.spread]
        if not result.lossless:
            figures.append(result.omitted_bits_per_byte)
        row = [_name(result, several_presets), *(f"{count:,}" for count in counts)]
        rows.append([*row, f"{result.epochs:.2f}", str(len(result.val_bpb)), *map(_figure, figures)])
    return Table(header, rows)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
