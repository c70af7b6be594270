"""Every tokenizer is three stages: transforms, a splitter and a model.

Read stages.py first, then pipeline.py, which runs them. `transforms` and `models` hold our own stages, and
`bpe_fast.split` the splitters. loading.py opens a file; each reader of a foreign file only builds stages.
"""

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.loading import load

__all__ = ["Tokenizer", "load"]
