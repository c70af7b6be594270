"""This module draws the pictures of `bese sweep` and `bese experiment`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from bese.extras import require
from bese.formats.files import atomic_writer
from bese.formats.run import SIZE_CAP_BYTES
from bese.reports.comparison import Measurement

BLUE, ORANGE = "#1f6fb2", "#d9730d"


def new_figure(height: float, width: float = 9) -> Any:
    return require("matplotlib.figure", extra="plots").Figure(figsize=(width, height), layout="constrained")


def plot_sweep(rows: Sequence[Measurement], title: str, picture: Path) -> None:
    """Draw the bytes per token and the size of the embedding against the vocabulary size."""
    figure, sizes = new_figure(4), [row.vocab_size for row in rows]
    gain, cost = figure.subplots(1, 2, sharex=True)
    gain.plot(sizes, [row.bytes_per_token for row in rows], "o-", color=BLUE)
    gain.set(title="What a larger vocabulary gains", ylabel="bytes per token, on held-out text")
    cost.plot(sizes, [100 * row.embedding_parameters / SIZE_CAP_BYTES for row in rows], "o-", color=ORANGE)
    width = rows[0].embedding_parameters // rows[0].vocab_size
    cost.set(title="What it costs", ylabel=f"int8 embedding of width {width}, % of 16 MB", ylim=0)
    for axes in gain, cost:
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes], rotation=45 if len(sizes) > 5 else 0)
        axes.set_xlabel("vocabulary size")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.suptitle(title if all(row.lossless for row in rows) else f"{title} (LOSSY)")
    _save(figure, picture)


class ScoreRow(NamedTuple):
    name: str
    lossless: bool
    scores: list[float]  # one for each seed
    difference: float | None  # from the baseline
    interval: tuple[float, float] | None
    verdict: str


def plot_scores(rows: Sequence[ScoreRow], picture: Path) -> None:
    """Draw each seed's score, and beside it the difference from the baseline. Lossy rows come last."""
    rows = sorted(rows, key=lambda row: not row.lossless)
    figure = new_figure(1.4 + 0.42 * len(rows), width=11)
    scores, differences = figure.subplots(1, 2, sharey=True)
    for y, row in enumerate(rows):
        colour, mean = BLUE if row.lossless else ORANGE, fmean(row.scores)
        scores.plot(row.scores, [y] * len(row.scores), "o", color=colour, alpha=0.55)
        scores.plot(mean, y, "|", color="black", markersize=16)
        scores.annotate(f"{mean:.3f}", (max(row.scores), y), (9, -3), textcoords="offset points")
        if row.interval:
            differences.plot(row.interval, [y, y], "|-", color=colour)
        if row.difference is not None:
            differences.plot(row.difference, y, "o", color=colour)
        differences.annotate(row.verdict, (1.03, y), xycoords=("axes fraction", "data"), va="center")
    names = [row.name.replace("$", r"\$") + ("" if row.lossless else " (LOSSY)") for row in rows]
    scores.set_yticks(range(len(rows)), names)
    scores.set(ylim=(len(rows) - 0.5, -0.5), xmargin=0.2, xlabel="a dot for each seed, a bar for their mean")
    scores.set_title("Validation bits per byte (lower is better)", loc="left", fontsize=11)
    differences.axvline(0, color="black", linewidth=1)
    differences.set_xlabel("mean and 95% interval, paired by seed")
    differences.set_title("Difference from the baseline", loc="left", fontsize=11)
    for axes in scores, differences:
        axes.grid(axis="x", alpha=0.3)
        axes.locator_params(axis="x", nbins=5)
    _save(figure, picture)


def _save(figure: Any, picture: Path) -> None:
    with atomic_writer(picture) as stream:
        figure.savefig(stream, format="png", dpi=110)
