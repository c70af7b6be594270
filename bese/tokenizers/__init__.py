"""This package runs every kind of tokenizer as three stages: transforms, a splitter and a model.

Read stages.py first, then pipeline.py, which runs the stages. `transforms` and `models` hold our own stages,
and `bpe_fast.split` holds the splitters. loading.py opens a file. The readers in `published` and
`sentence_piece` translate other programs' files into the same stages.
"""

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.loading import load

__all__ = ["Tokenizer", "load"]
