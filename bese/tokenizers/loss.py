"""`Loss` lists the ways in which a tokenizer can lose text. A tokenizer has the losses of all its stages."""

import enum


class Loss(enum.Flag):
    NONE = 0
    REPLACES_BYTES = enum.auto()  # Some bytes decode as others, one for one.
    NORMALIZES = enum.auto()  # The text is rewritten, and its length may change.
    UNKNOWN_BYTES = enum.auto()  # Each byte outside the vocabulary becomes an <unk> that counts one byte.
    DROPS_UNKNOWNS = enum.auto()  # Text outside the vocabulary becomes an <unk> that counts nothing.
    MISCOUNTS_SPACES = enum.auto()  # A lone space has no token.
    MISSING_BYTES = enum.auto()  # The vocabulary lacks some bytes, which are dropped and leave no token.

    @property
    def keeps_positions(self) -> bool:
        """Return whether each byte of the text is kept, or replaced by one byte."""
        return self in Loss.REPLACES_BYTES | Loss.UNKNOWN_BYTES

    @property
    def defect(self) -> str:
        """Return why no byte table can count this tokenizer correctly, or "" if one can."""
        if Loss.MISCOUNTS_SPACES not in self:
            return ""
        return (
            "the model has no piece for a lone space (U+2581), so such a space falls back to that sign's "
            "three bytes or to <unk>, and is not counted as one byte"
        )
