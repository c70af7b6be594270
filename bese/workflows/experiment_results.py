"""The table and the picture of every finished run in an experiment's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

from bese.display import Table
from bese.formats.files import write_atomically
from bese.formats.run import RUN_NAME, load_run_summary
from bese.reports.pictures import plot_scores
from bese.workflows.experiment import ACCOUNTING_NAME


@dataclass(frozen=True)
class Result:
    tokenizer: str
    lossless: bool
    vocab_size: int
    mlp_width: int
    parameters: int
    tokens_seen: int
    bytes_seen: int  # tokens seen, times the training split's bytes per token
    epochs: float
    val_bpb: dict[int, float]  # by seed
    mean: float
    spread: float | None  # the seeds' standard deviation
    omitted_bits_per_byte: float | None  # verify's estimate of what a lossy tokenizer leaves out


def write_results(folder: Path) -> str:
    """Write results.json, results.md and results.png. Returns the tables as text."""
    arms = [
        path.parent
        for path in sorted(folder.glob(f"*/{ACCOUNTING_NAME}"))
        if any(path.parent.glob(f"*/{RUN_NAME}"))
    ]
    results = sorted(map(_collect, arms), key=lambda result: result.mean)
    lossless, lossy = ([result for result in results if result.lossless == kind] for kind in (True, False))
    write_atomically(
        folder / "results.json", json.dumps({"tokenizers": list(map(asdict, results))}, indent=2).encode()
    )
    scores = (
        {result.tokenizer: list(result.val_bpb.values()) for result in group} for group in (lossless, lossy)
    )
    plot_scores(next(scores), next(scores), folder / "results.png")
    groups = {"Lossless:": lossless, "LOSSY, so not comparable with those:": lossy}
    tables = {title: _as_table(group) for title, group in groups.items() if group}
    write_atomically(
        folder / "results.md",
        "\n".join(f"{title}\n\n{table.to_markdown()}\n" for title, table in tables.items()).encode(),
    )
    return "\n\n".join(f"{title}\n{table.to_text()}" for title, table in tables.items())


def _collect(arm: Path) -> Result:
    accounting = json.loads((arm / ACCOUNTING_NAME).read_bytes())
    runs = [load_run_summary(path.parent) for path in sorted(arm.glob(f"*/{RUN_NAME}"))]
    scores = {run.settings["seed"]: run.score.val_bpb for run in runs}
    first = runs[0]
    train = accounting["splits"]["train"]
    tokens = first.steps * first.settings["train_batch_tokens"]
    return Result(
        tokenizer=arm.name,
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
    )


def _as_table(results: list[Result]) -> Table:
    header = [
        "tokenizer",
        "ids",
        "MLP width",
        "parameters",
        "bytes seen",
        "epochs",
        "seeds",
        "val_bpb",
        "spread",
    ]
    rows = [
        [
            result.tokenizer,
            *(
                f"{count:,}"
                for count in (result.vocab_size, result.mlp_width, result.parameters, result.bytes_seen)
            ),
            *(f"{result.epochs:.2f}", str(len(result.val_bpb)), _figure(result.mean), _figure(result.spread)),
            *[_figure(result.omitted_bits_per_byte)] * (not result.lossless),
        ]
        for result in results
    ]
    return Table(header + ["omitted (estimate)"] * (not results[0].lossless), rows)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
