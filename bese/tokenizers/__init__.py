"""One protocol, `Tokenizer`, and each kind of tokenizer and file behind it."""

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.loading import load

__all__ = ["Tokenizer", "load"]
