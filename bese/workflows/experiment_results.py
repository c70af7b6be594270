"""Compare every finished run in an experiment's folder with the baseline, as a table and a picture."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

from bese.display import Table
from bese.formats.files import write_atomically
from bese.formats.run import RUN_NAME, load_run_summary
from bese.gpt.data import STARVATION_EPOCHS
from bese.reports.pictures import ScoreRow, plot_scores
from bese.t_test import CONFIDENCE, paired_t_test
from bese.workflows.arms import BASE
from bese.workflows.experiment import ACCOUNTING_NAME, Plan, Variant

NOT_SHOWN = "not shown"
LOSSY_PROBLEMS = ("lossy_tokenizer", "lossy_source")


@dataclass(frozen=True)
class MeanResult:
    tokenizer: str
    arm: str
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
    failed_runs: int
    validation_in_tokenizer: int | None


@dataclass(frozen=True)
class Comparison:
    """This compares a row with the baseline, over the seeds that both have."""

    paired_seeds: list[int]
    difference: float | None
    interval: tuple[float, float] | None
    p_value: float | None
    verdict: str
    reason: str  # why a difference is not shown, if the interval alone does not say so


def compare(result: MeanResult, baseline: MeanResult | None) -> Comparison:
    seeds = sorted(result.val_bpb.keys() & baseline.val_bpb.keys()) if baseline else []
    if not (baseline and seeds):
        return Comparison([], None, None, None, NOT_SHOWN, "no seed in common")
    test = paired_t_test([result.val_bpb[seed] - baseline.val_bpb[seed] for seed in seeds])
    lower = result if test.difference < 0 else baseline
    verdict, reason, tokenizers_differ = NOT_SHOWN, "", result.tokenizer != baseline.tokenizer
    if result.failed_runs or baseline.failed_runs:  # The seeds that are left may be the lucky ones.
        reason = "a run failed"
    elif tokenizers_differ and not lower.lossless:
        reason = "the lower score is lossy"
    elif tokenizers_differ and lower.validation_in_tokenizer:
        reason = "the lower score's tokenizer learned validation text"
    elif tokenizers_differ and max(result.epochs, baseline.epochs) > STARVATION_EPOCHS:
        reason = "too little text"  # The tokenizer with longer tokens repeats it more, and memorizes it.
    elif test.p_value is None:
        reason = "one seed"
    elif test.p_value < 1 - CONFIDENCE:
        verdict = "better" if lower is result else "worse"
    return Comparison(seeds, *test, verdict, reason)


def write_results(folder: Path) -> str:
    """Write results.json, results.md and results.png, and return the tables as text."""
    plan = Plan.load(folder)
    by_variant = {
        variant: result for variant in plan.variants(folder) if (result := _summarize(folder, variant))
    }
    if not by_variant:
        return ""
    baseline = by_variant.get(plan.baseline) if plan.baseline else None
    results = sorted(by_variant.values(), key=lambda result: result.mean)
    rows = [(result, None if result is baseline else compare(result, baseline)) for result in results]
    records = [asdict(result) | (asdict(comparison) if comparison else {}) for result, comparison in rows]
    write_atomically(folder / "results.json", json.dumps({"tokenizers": records}, indent=2).encode())

    several_presets = len({variant.preset for variant in by_variant}) > 1
    named = [(_name(result, several_presets), result, comparison) for result, comparison in rows]
    plot_scores([_picture_row(*row) for row in named], folder / "results.png")
    tables = {}
    for title, lossless in ("Lossless:", True), ("LOSSY, so not comparable with those:", False):
        if group := [(name, result) for name, result, _ in named if result.lossless == lossless]:
            tables[title] = _table_of_scores(group)
    if baseline and len(rows) > 1:
        tables["Against the baseline, paired by seed (lower is better):"] = _table_of_differences(named)
    write_atomically(
        folder / "results.md",
        "\n".join(f"{title}\n\n{table.to_markdown()}\n" for title, table in tables.items()).encode(),
    )
    return "\n\n".join(f"{title}\n{table.to_text()}" for title, table in tables.items())


def _summarize(folder: Path, variant: Variant) -> MeanResult | None:
    runs = [load_run_summary(path.parent) for path in variant.find(folder, f"/{RUN_NAME}")]
    if not runs:
        return None
    accounting = json.loads((folder / variant.tokenizer / ACCOUNTING_NAME).read_bytes())
    scores = {run.settings["seed"]: run.score.val_bpb for run in runs}
    first, train = runs[0], accounting["splits"]["train"]
    steps = round(fmean(run.steps for run in runs))
    tokens = steps * first.settings["train_batch_tokens"]
    is_lossy = any(problem["code"] in LOSSY_PROBLEMS for problem in accounting["problems"])
    return MeanResult(
        tokenizer=variant.tokenizer,
        arm=variant.arm,
        lossless=bool(accounting["lossless"]) and not is_lossy,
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
        failed_runs=len(variant.find(folder, ".stderr")),
        validation_in_tokenizer=accounting.get("validation_in_tokenizer"),
    )


def _name(result: MeanResult, several_presets: bool) -> str:
    name = f"{result.tokenizer} ({result.preset})" if several_presets else result.tokenizer
    return name if result.arm == BASE else f"{name}, {result.arm}"


def _picture_row(name: str, result: MeanResult, comparison: Comparison | None) -> ScoreRow:
    scores = list(result.val_bpb.values())
    if not comparison:
        return ScoreRow(name, result.lossless, scores, None, None, "baseline")
    verdict = f"{comparison.verdict}: {comparison.reason or f'p = {comparison.p_value:.2g}'}"
    return ScoreRow(name, result.lossless, scores, comparison.difference, comparison.interval, verdict)


def _table_of_scores(results: list[tuple[str, MeanResult]]) -> Table:
    header = ["tokenizer", "ids", "MLP width", "parameters", "bytes seen", "epochs", "seeds"]
    header += ["as floats", "val_bpb", "spread"]
    if not results[0][1].lossless:
        header.append("omitted (estimate)")
    rows = []
    for name, result in results:
        counts = result.vocab_size, result.mlp_width, result.parameters, result.bytes_seen
        figures = [result.unquantized_mean, result.mean, result.spread]
        if not result.lossless:
            figures.append(result.omitted_bits_per_byte)
        row = [name, *(f"{count:,}" if count else "-" for count in counts)]
        row += [f"{result.epochs:.2f}", str(len(result.val_bpb))]
        rows.append([*row, *("-" if figure is None else f"{figure:.4f}" for figure in figures)])
    return Table(header, rows)


def _table_of_differences(results: list[tuple[str, MeanResult, Comparison | None]]) -> Table:
    rows: list[list[str]] = []
    for name, result, test in results:
        name += "" if result.lossless else " (LOSSY)"
        if not test:
            rows.insert(0, [name, "-", "-", "-", "-", "baseline"])
            continue
        difference = "-" if test.difference is None else f"{test.difference:+.4f}"
        interval = "{:+.4f} to {:+.4f}".format(*test.interval) if test.interval else "-"
        p_value = "-" if test.p_value is None else f"{test.p_value:.4f}"
        verdict = f"{test.verdict}: {test.reason}" if test.reason else test.verdict
        rows.append([name, str(len(test.paired_seeds)), difference, interval, p_value, verdict])
    return Table(["tokenizer", "pairs", "difference", "95% interval", "p-value", "verdict"], rows)
