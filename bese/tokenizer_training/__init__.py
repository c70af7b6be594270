"""A corpus becomes a tokenizer of any kind. Read api.py first; each kind of model has a module beside it."""

from bese.tokenizer_training.api import train

__all__ = ["train"]
