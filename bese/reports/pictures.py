"""This module draws the pictures of `bese sweep` and `bese experiment`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from bese.extras import require
from bese.formats.files import atomic_writer
from bese.formats.run import SIZE_CAP_BYTES
from bese.reports.comparison import Measurement

BLUE, ORANGE = "#1f6fb2", "#d9730d"


def new_figure(height: float) -> Any:
    return require("matplotlib.figure", extra="plots").Figure(figsize=(9, height), layout="constrained")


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


def plot_scores(lossless: dict[str, list[float]], lossy: dict[str, list[float]], picture: Path) -> None:
    """Draw each seed's score and their mean. Lossy tokenizers get a panel of their own."""
    panels = [
        ("Lossless", lossless, BLUE),
        ("LOSSY: an easier text, so not comparable with the lossless", lossy, ORANGE),
    ]
    panels = [(title, scores, colour) for title, scores, colour in panels if scores]
    figure = new_figure(1.4 + 0.42 * (len(lossless) + len(lossy)))
    heights = [len(scores) for _, scores, _ in panels]
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, scores, colour) in zip(column, panels, strict=True):
        for row, values in enumerate(scores.values()):
            axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.55)
            axes.plot(fmean(values), row, "|", color="black", markersize=16)
            axes.annotate(f"{fmean(values):.3f}", (max(values), row), (9, -3), textcoords="offset points")
        axes.set_yticks(range(len(scores)), [name.replace("$", r"\$") for name in scores])
        axes.set(ylim=(len(scores) - 0.5, -0.5), xmargin=0.12)
        axes.set_title(title, loc="left", fontsize=11)
        axes.grid(axis="x", alpha=0.3)
    column[-1].set_xlabel(
        "validation bits per byte (lower is better); a dot for each seed, a bar for their mean"
    )
    _save(figure, picture)


def _save(figure: Any, picture: Path) -> None:
    with atomic_writer(picture) as stream:
        figure.savefig(stream, format="png", dpi=110)
