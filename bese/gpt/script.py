"""Build the train_gpt.py that a record ships. Every run keeps a copy, because its size counts."""

import functools

from bese.bundler.packed import pack_script
from bese.bundler.source import build_source


@functools.lru_cache(maxsize=8)
def build_script(model_source: str = "") -> bytes:
    """Return the packed trainer. `model_source` is the text of a user's MODEL_FILE, which it then holds."""
    return pack_script(build_source(model_source))
