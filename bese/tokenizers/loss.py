"""What a tokenizer may fail to keep of a text. Each stage states its own loss, and they add up."""

import enum


class Loss(enum.Flag):
    NONE = 0
    REPLACES_BYTES = enum.auto()  # some bytes decode as others, one for one
    NORMALIZES = enum.auto()  # the text is rewritten, and its length may change
    UNKNOWN_BYTES = enum.auto()  # each byte outside the vocabulary becomes an <unk> that counts one byte
    DROPS_UNKNOWNS = enum.auto()  # text outside the vocabulary becomes an <unk> that counts nothing
    MISCOUNTS_SPACES = enum.auto()  # a lone space has no token
    MISSING_BYTES = enum.auto()  # the vocabulary lacks some bytes, which are dropped and leave no token

    @property
    def keeps_positions(self) -> bool:
        """Return whether each byte of the text is kept, or replaced by one byte."""
        return self in Loss.REPLACES_BYTES | Loss.UNKNOWN_BYTES

    @property
    def defect(self) -> str:
        """Return why the byte counts are wrong, or nothing."""
        if Loss.MISCOUNTS_SPACES not in self:
            return ""
        return (
            "the model has no piece for a lone space (U+2581), so such a space falls back to that sign's "
            "three bytes or to <unk>, and is not counted as one byte"
        )
