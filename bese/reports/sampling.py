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
    special_text: str | None = None,
) -> str:
    """Return the prompt as the tokenizer keeps it, and its continuation up to any EOS.

    Blank lines separate documents. By default, special text is read as it was in the training text.
    """
    tokenizer = bese.load(run.tokenizer_path, transform=run.tokenizer_transform)
    special_text = special_text or ("token" if run.summary.special_text == "token" else "text")
    ids = [tokenizer.bos_id, *tokenizer.encode(prompt, special_text=special_text)]
    written = run.generate(
        ids, tokens, temperature=temperature, top_k=top_k, seed=seed, stop=tokenizer.eos_id
    )
    ids += [token for token in written if token != tokenizer.eos_id]
    stretches = groupby(ids, key=lambda token: token == tokenizer.bos_id)
    return "\n\n".join(tokenizer.decode(list(stretch)) for is_bos, stretch in stretches if not is_bos)
