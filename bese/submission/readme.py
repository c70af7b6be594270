"""The README of a record folder."""

import re
import shlex
from typing import Any, NamedTuple

from bese.formats.run import RunSummary


class Accounting(NamedTuple):
    markdown: str
    export_options: dict[str, Any]  # of `bese export`, to write the same tokens again
    source_bytes: int | None  # of the validation text; known only with the corpus


def write_readme(submission: dict[str, Any], runs: list[RunSummary], accounting: Accounting | None) -> str:
    sections = [
        f"# {submission['name']}",
        submission["blurb"],
        *_results(submission, runs),
        "## Run it again",
        *_commands(runs, accounting),
        "## Byte accounting",
        _as_subsection(accounting.markdown)
        if accounting
        else "Not verified against the source: the shards have no manifest. The score divides by "
        f"{runs[0].score.bytes:,} bytes, which have not been compared with the text.",
    ]
    return "\n\n".join(sections) + "\n"


def _results(submission: dict[str, Any], runs: list[RunSummary]) -> list[str]:
    first, spread = runs[0], submission["val_bpb_std"]
    over = "one seed" if spread is None else f"mean of {len(runs)} seeds, standard deviation {spread:.4f}"
    stride = first.settings["eval_stride"]
    headline = (
        f"**val_bpb {submission['val_bpb']:.4f}** ({over}), on {first.score.bytes:,} validation bytes"
        f"{f', with a sliding window of stride {stride}' if stride else ''}. Score label: {first.label}. "
        f"Hardware: {submission['hardware']}."
    )
    if "CPU" in submission["hardware"]:
        headline += " **These are CPU runs, and their scores are not leaderboard scores.**"
    table = [
        f"| Seed | val_bpb | Plain windows, before → after {first.codec} | Steps | Training | Code + model |",
        "|---|---|---|---|---|---|",
        *(
            f"| {run.settings['seed']} | {run.score.val_bpb:.4f} "
            f"| {run.unquantized_score.val_bpb:.4f} → {run.quantized_score.val_bpb:.4f} "
            f"| {run.steps:,} | {run.train_seconds:,.0f} s | {run.code_bytes + run.artifact_bytes:,} bytes |"
            for run in runs
        ),
    ]
    return [headline, "\n".join(table)]


def _commands(runs: list[RunSummary], accounting: Accounting | None) -> list[str]:
    first = runs[0]
    settings = " ".join(
        f"{name.upper()}={int(value) if isinstance(value, bool) else value}"
        for name, value in first.recipe.items()
    )
    launcher = "python" if first.ranks == 1 else f"torchrun --standalone --nproc_per_node={first.ranks}"
    if accounting:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in accounting.export_options.items()]
        steps = [
            "Export the corpus, with bese installed:",
            f"```sh\nbese export CORPUS --tokenizer {first.tokenizer_file} "
            f"{shlex.join(flags)} -o shards\n```",
            "Then train, in this folder:",
        ]
    else:
        steps = ["In this folder, with `shards` as the folder of the dataset's `.bin` files:"]
    seeds = " ".join(str(run.settings["seed"]) for run in runs)
    return [
        *steps,
        f"```sh\npip install -r requirements.txt\nfor seed in {seeds}; do\n"
        f"  DATA_PATH=shards TOKENIZER_PATH={first.tokenizer_file} SEED=$seed RUN_ID=seed$seed \\\n"
        f"  {settings} \\\n  {launcher} train_gpt.py\ndone\n```",
    ]


def _as_subsection(markdown: str) -> str:
    """Drop the report's own title, and put its headings below ours."""
    body = re.sub(r"\A#+ .*\n", "", markdown.strip()).strip()
    return re.sub(r"^#+ ", "### ", body, flags=re.MULTILINE)
