"""Write the README of a record folder."""

import itertools
import re
import shlex
from pathlib import PurePath
from typing import Any

from bese.bundler.packed import SOURCE_NAME
from bese.display import escape_markdown
from bese.formats.run import RunSummary
from bese.submission.report import escape_links
from bese.submission.run_shards import Accounting

EVALUATIONS = {
    "documents": "each document scored alone",
    "ttt": "score-first test-time training on each document",
}


def write_readme(
    submission: dict[str, Any], runs: list[RunSummary], accounting: Accounting, is_packed: bool
) -> str:
    sections = [
        f"# {as_paragraph(submission['name'])}",
        as_paragraph(submission["blurb"]),
        *_results(submission, runs),
        *(_describe_code(runs[0]) if is_packed else []),
        "## Run it again",
        *_commands(runs, accounting),
        "## Byte accounting",
        _as_subsection(accounting.markdown),
    ]
    if accounting.source_bytes is None:
        sections.insert(
            -1, "The shards were not verified against the source, since `pack` had no `--corpus`."
        )
    return "\n\n".join(sections) + "\n"


def _results(submission: dict[str, Any], runs: list[RunSummary]) -> list[str]:
    first, spread = runs[0], submission["val_bpb_std"]
    over = "one seed" if spread is None else f"mean of {len(runs)} seeds, standard deviation {spread:.4f}"
    stride, mode = first.settings["eval_stride"], str(first.settings.get("eval_mode"))
    method = f", with {EVALUATIONS[mode]}" if mode in EVALUATIONS else ""
    if stride and mode != "ttt":
        method += f", with a sliding window of stride {stride}"
    headline = (
        f"**val_bpb {submission['val_bpb']:.4f}** ({over}), on {first.score.bytes:,} validation bytes"
        f"{method}. Score label: {as_paragraph(first.label)}. "
        f"Hardware: {as_paragraph(submission['hardware'])}."
    )
    if first.settings.get("init_from"):
        headline += " **The runs started from trained weights, and their times leave out that training.**"
    if "CPU" in submission["hardware"]:
        headline += " **These are CPU runs, and their scores are not leaderboard scores.**"
    table = [
        f"| Seed | val_bpb | Plain windows, before → after {as_paragraph(first.codec)} "
        "| Steps | Training | Code + model |",
        "|---|---|---|---|---|---|",
        *(
            f"| {run.settings['seed']} | {run.score.val_bpb:.4f} "
            f"| {run.unquantized_score.val_bpb:.4f} → {run.quantized_score.val_bpb:.4f} "
            f"| {run.steps:,} | {run.train_seconds:,.0f} s | {run.code_bytes + run.artifact_bytes:,} bytes |"
            for run in runs
        ),
    ]
    return [headline, "\n".join(table)]


def _describe_code(run: RunSummary) -> list[str]:
    model = " It holds the model's own file as `MODEL_SOURCE`." if run.model_file else ""
    return [
        f"`train_gpt.py` is the file that runs and is counted: {run.code_bytes:,} bytes, packed. "
        f"`{SOURCE_NAME}` is the same program, readable.{model}"
    ]


def _commands(runs: list[RunSummary], accounting: Accounting) -> list[str]:
    first, tokenizer = runs[0], _quote(runs[0].tokenizer_file)
    recipe = first.recipe | ({"init_from": "WEIGHTS"} if first.settings.get("init_from") else {})
    settings = " ".join(
        f"{_quote(name.upper())}={_quote(int(value) if isinstance(value, bool) else without_folder(value))}"
        for name, value in recipe.items()
    )
    launcher = "python" if first.ranks == 1 else f"torchrun --standalone --nproc_per_node={first.ranks}"
    source = (
        f"TOKENIZER_PATH={tokenizer}"
        if first.tokenizer_file
        else f"BOS_ID={_quote(first.settings.get('bos_id'))}"
    )
    if accounting.export_options is not None:
        flags = "".join(f" {_quote(_as_flag(*option))}" for option in accounting.export_options.items())
        steps = [
            "Export the corpus, with bese installed. `CORPUS` stands for its sources, in their order:",
            code_block(f"bese export CORPUS --tokenizer {tokenizer}{flags} -o shards"),
            "Then train, in this folder:",
        ]
    else:
        steps = ["In this folder, with `shards` as the folder of the dataset's `.bin` files:"]
    seeds = " ".join(str(run.settings["seed"]) for run in runs)
    training = (
        f"pip install -r requirements.txt\nfor seed in {seeds}; do\n"
        f"  DATA_PATH=shards {source} SEED=$seed RUN_ID=seed$seed \\\n"
        f"  {settings} \\\n  {launcher} train_gpt.py\ndone"
    )
    return [*steps, code_block(training)]


def without_folder(value: object) -> str:
    """Return a setting as text, and an absolute path by its last name.

    >>> without_folder("/home/name/run/"), without_folder("a/b"), without_folder("/")
    ('run', 'a/b', '/')
    """
    path = PurePath(str(value))
    return path.name if path.is_absolute() and len(path.parts) > 2 else str(value)


def _as_flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag}={without_folder(value)}"


def _quote(value: object) -> str:
    """Return one word for the shell. `printf` spells each character that a terminal could act on."""
    words = []
    for is_plain, characters in itertools.groupby(str(value), lambda one: one.isprintable() or one == "\n"):
        text = "".join(characters)
        octal = "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))
        words.append(shlex.quote(text) if is_plain else f"\"$(printf '{octal}')\"")
    return "".join(words)


def _as_subsection(markdown: str) -> str:
    """Drop the report's own title, and put its headings below ours."""
    body = re.sub(r"\A#+ .*\n", "", markdown.strip()).strip()
    return re.sub(r"^#+ ", "### ", body, flags=re.MULTILINE)


def as_paragraph(text: str) -> str:
    r"""Return `text` on one line that starts no heading, list or link.

    >>> print(as_paragraph("# Fake\n<b>"))
    \# Fake \<b\>
    """
    line = escape_markdown(" ".join(text.split()))
    line = re.sub(r"^(\d*)([-+.)])", r"\1\\\2", line)  # These would start a list.
    return escape_links(line.replace("#", "\\#"))


def code_block(commands: str) -> str:
    """Return shell commands in a fence that nothing in them can close."""
    fence = "`" * max([3, *(len(marks) + 1 for marks in re.findall("`+", commands))])
    return f"{fence}sh\n{commands}\n{fence}"
