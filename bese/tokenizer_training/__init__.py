"""This package trains a tokenizer of any kind on a corpus. Read api.py first.

settings.py checks the arguments, and text.py reads the corpus. merges.py trains BPE and WordPiece with the
kernels of `bpe_fast`. characters.py and sentence_piece.py train the other kinds.
"""

from bese.tokenizer_training.api import train

__all__ = ["train"]
