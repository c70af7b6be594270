"""Alphabets: how each byte is written in the base symbols that BPE merges."""

from bese.alphabets.alphabet import Alphabet
from bese.alphabets.tables import ALPHABETS, folding_alphabet

__all__ = ["ALPHABETS", "Alphabet", "folding_alphabet"]
