"""A corpus becomes a tokenizer of any kind."""

from bese.training.api import train

__all__ = ["train"]
