import re
import sys
from pathlib import Path

import click

from bese.cli.evaluate import run_code_option
from bese.extras import require

TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command("sample", context_settings={"show_default": True})
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("prompt", default="")
@click.option("--tokens", type=click.IntRange(0), default=200, help="How many tokens to write.")
@click.option("--temperature", type=click.FloatRange(0), default=0.8, help="0 always takes the likeliest.")
@click.option("--top-k", type=click.IntRange(0), default=0, help="Draw among the K likeliest; 0 for all.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0)
@click.option(
    "--special-text",
    type=click.Choice(["text", "token", "error"]),
    help="Read a special token's text as text, as that token, or as an error. Default: as in training.",
)
@run_code_option
def command(
    run_dir: Path,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    special_text: str | None,
    run_code: bool,
) -> None:
    """Write text with a saved run's quantized model, from PROMPT up to any EOS."""
    require("torch", extra="gpt")
    from bese.gpt import load_run
    from bese.reports.sampling import sample_text

    run = load_run(run_dir, run_code=run_code)
    text = sample_text(
        run, prompt, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed, special_text=special_text
    )
    if sys.stdout.isatty():  # A young model writes any byte, escape codes included.
        text = TERMINAL_CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
    print(text)
