"""Write text with a saved run."""

from itertools import groupby

import bese
from bese.gpt import SavedRun

__all__ = ["sample_text"]


def sample_text(
    run: SavedRun,
    prompt: str = "",
    *,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 0,
    seed: int = 0,
) -> str:
    """Return the prompt as the tokenizer keeps it, and its continuation. Blank lines separate documents."""
    tokenizer = bese.load(run.tokenizer_path, transform=run.tokenizer_transform)
    ids = [tokenizer.bos_id, *tokenizer.encode(prompt)]
    ids += run.generate(ids, tokens, temperature=temperature, top_k=top_k, seed=seed)
    stretches = groupby(ids, key=lambda token: token == tokenizer.bos_id)
    return "\n\n".join(tokenizer.decode(list(stretch)) for is_bos, stretch in stretches if not is_bos)
