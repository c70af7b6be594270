"""Draw loss curves from the metrics that runs write."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bese.errors import InputError
from bese.extras import require
from bese.formats.files import check_replaceable, write_atomically
from bese.formats.run import METRICS_NAME, load_metrics

__all__ = ["plot_curves", "sketch_curve"]

PICTURE_FORMATS = ("png", "svg", "pdf")
PLOTTED_POINTS = 200
BARS = " ▁▂▃▄▅▆▇█"


def plot_curves(
    runs: Sequence[str | os.PathLike], picture: str | os.PathLike, *, overwrite: bool = False
) -> None:
    """Draw the runs' training loss and validation bits per byte in one .png, .svg or .pdf."""
    picture = Path(picture)
    picture_format = picture.suffix.removeprefix(".").lower()
    if picture_format not in PICTURE_FORMATS:
        raise InputError(f"{picture}: unknown kind of picture. End its name in .png, .svg or .pdf.")
    figure, content = draw_curves([Path(run) for run in runs]), io.BytesIO()
    # With no date and no random ids in it, the same curves give the same file.
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(picture_format)
    with require("matplotlib", extra="plots").rc_context({"svg.hashsalt": "bese"}):
        figure.savefig(content, format=picture_format, dpi=130, metadata=undated)
    if not overwrite:
        check_replaceable(picture, content.getvalue())
    write_atomically(picture, content.getvalue())


def draw_curves(runs: list[Path]) -> Any:
    figure = require("matplotlib.figure", extra="plots").Figure(figsize=(10, 4.2), layout="constrained")
    training, validation = figure.subplots(1, 2, sharex=True)
    names = [run.resolve().name for run in runs]
    lines, labels = [], []
    for run, name in zip(runs, names, strict=True):
        rows = load_metrics(run)
        (line,) = training.plot(*_averaged(_training_curve(run, rows), PLOTTED_POINTS))
        final = _curve(run, rows, "final", "val_bpb")
        validation.plot(*_curve(run, rows, "val", "val_bpb"), marker=".", color=line.get_color())
        validation.plot(*final, "*", markersize=11, color=line.get_color())
        score = f"{final[1, -1]:.4f} bits per byte" if final.size else "unfinished"
        if any("LOSSY" in str(row.get("label")) for row in rows):
            score += " (LOSSY tokenizer)"
        if any("leaks kept" in str(row.get("label")) for row in rows):
            score += " (leaks kept)"
        lines.append(line)
        labels.append(f"{name if names.count(name) == 1 else run}: {score}".replace("$", r"\$"))
    training.set(title="Training loss", ylabel="nats per token")
    validation.set(title="Validation (★ final, quantized)", ylabel="bits per byte")
    for axes in training, validation:
        axes.set_xlabel("training tokens (millions)")
        axes.grid(alpha=0.3)
    figure.legend(lines, labels, loc="outside lower center", ncols=min(2, len(runs)), frameon=False)
    return figure


def sketch_curve(run: str | os.PathLike, width: int = 60, height: int = 6) -> str:
    """Draw a run's training loss as text."""
    curve = _training_curve(Path(run), load_metrics(Path(run)))
    losses = _averaged(curve, width)[1]
    low, high, eighths = losses.min(), losses.max(), len(BARS) - 1
    levels = 1 + np.round((losses - low) / (high - low or 1) * (height * eighths - 1)).astype(int)
    lines = []
    for row in reversed(range(height)):
        tick = {height - 1: f"{high:.2f}", 0: f"{low:.2f}"}.get(row, "")
        bars = "".join(BARS[level] for level in (levels - row * eighths).clip(0, eighths))
        lines.append(f"{tick:>6} │{bars}".rstrip())
    return "\n".join(
        [*lines, f"{'':8}training loss in nats per token, over {curve[0, -1] * 1e6:,.0f} tokens"]
    )


def _curve(run: Path, rows: list[dict[str, Any]], event: str, key: str) -> np.ndarray:
    """Return two rows: millions of tokens, and `key`."""
    try:
        points = [(row["tokens"] / 1e6, float(row[key])) for row in rows if row["event"] == event]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f'{run / METRICS_NAME}: a "{event}" row lacks a number for "tokens" or "{key}". Remove that row.'
        ) from None
    return np.array(points).reshape(-1, 2).T


def _training_curve(run: Path, rows: list[dict[str, Any]]) -> np.ndarray:
    curve = _curve(run, rows, "train", "train_loss")
    if not curve.size:
        raise InputError(f"{run}: the run has made no step, so there is no curve to draw.")
    return curve


def _averaged(curve: np.ndarray, points: int) -> np.ndarray:
    groups = np.array_split(curve, min(points, curve.shape[1]), axis=1)
    return np.stack([group.mean(axis=1) for group in groups], axis=1)
