"""An alphabet says how each byte is written in the symbols that BPE merges.

Read alphabet.py first. tables.py defines the four that exist.
"""

from bese.alphabets.alphabet import Alphabet
from bese.alphabets.tables import ALPHABETS, folding_alphabet

__all__ = ["ALPHABETS", "Alphabet", "folding_alphabet"]
